"""The CPU, as the shared lowering sees it, and the distinct functions of one program."""

from collections.abc import Callable, Iterable
from functools import partial

from stolon.backends.cpu.target import Target
from stolon.codegen.builder.llvm import LlvmDefinition, LlvmFunction
from stolon.codegen.cpu import lower_contractions, machine, ordered
from stolon.codegen.cpu.chains.joining import chained
from stolon.codegen.cpu.classical.coupling import couple_pairs
from stolon.codegen.cpu.classical.trees import tree_ensemble
from stolon.codegen.cpu.epilogue import RowEpilogue
from stolon.codegen.cpu.kernel import CpuKernel
from stolon.codegen.cpu.pointwise import pointwise
from stolon.codegen.cpu.reduction import reduction
from stolon.codegen.cpu.selection import lowering as selection
from stolon.codegen.expressions.assignment import Assignment
from stolon.codegen.expressions.terms import Buffer
from stolon.codegen.schedule.backend import AddLaunch, Backend
from stolon.codegen.schedule.schedule import Step
from stolon.core.dims import Dim
from stolon.program.program import CPU
from stolon.system.job_pool import JobPool

OBJECT_COST = 3000  # enough to spread LLVM's fixed cost, few enough to keep the cores evenly busy


class CpuBackend(Backend):
    """Its `spare_threads` turn kernels into machine code while the caller is still writing others."""

    epilogue = RowEpilogue

    def __init__(self, target: Target, spare_threads: int = 0) -> None:
        super().__init__(CPU)
        self.target, self.rules = target, lower_contractions.rules(target) | selection.RULES
        self.rules |= {"tree_ensemble": tree_ensemble, "couple_pairs": couple_pairs}
        self.pointwise, self.scatter, self.cumulate = pointwise, ordered.scatter, ordered.cumulate
        self._definitions: dict[str, LlvmDefinition] = {}
        self._batch: list[LlvmDefinition] = []
        self._jobs: JobPool[bytes] = JobPool(spare_threads)

    def over_result(
        self, work: Assignment, family: str, result: Buffer, rows: Dim, columns: Dim
    ) -> Assignment | None:
        """Columns can also be dealt out, to heads or to neighbouring pixels, if no vector then spans two."""
        if fused := work.over_matrix(result, rows, (columns,)):
            return fused
        axes = zip(work.shape, work.destination.strides, strict=True)
        inner = next((n for n, step in axes if step == 1), 1)
        if not isinstance(columns, int) or not isinstance(inner, int) or not inner or columns % inner:
            return None
        runs = (n for n in range(columns // 2 // inner * inner, 0, -inner) if columns % n == 0)
        whole = (n for n in runs if lower_contractions.holds_whole_vectors(n, self.target))
        return next(filter(None, (work.over_matrix(result, rows, (columns // n, n)) for n in whole)), None)

    def joined(self, steps: list[Step]) -> list[Step]:
        return chained(steps, self.target)

    def reduction(self, launch: AddLaunch, work: Assignment) -> None:
        launch("reduction", reduction, work)

    def new_kernel(self, family: str) -> CpuKernel:
        return CpuKernel(self.target, family)

    def listing(self, names: Iterable[str]) -> str:
        kernels = dict.fromkeys(names)
        called = {name: None for kernel in kernels for name in self._definitions[kernel].declarations}
        defined = [self._definitions[name] for name in kernels | called if name in self._definitions]
        return machine.assembly(defined, self.target)

    def objects(self, progress: Callable[[float], None]) -> tuple[bytes, ...]:
        self._submit_batch()
        return tuple(self._jobs.results(progress))

    def close(self) -> None:
        self._jobs.close()

    def _define(self, name: str, k: CpuKernel) -> None:
        self._take(k.finish(name))
        for helper, (arity, define) in k.helpers.items():
            if helper not in self._definitions:
                define(function := LlvmFunction(self.target, arity))
                self._take(function.finish(helper, is_helper=True))

    def _take(self, definition: LlvmDefinition) -> None:
        """The batches follow from the program alone, so its code is the same on any number of cores."""
        self._definitions[definition.name] = definition
        if sum(map(machine.cost, [*self._batch, definition])) > OBJECT_COST:
            self._submit_batch()
        self._batch.append(definition)

    def _submit_batch(self) -> None:
        if batch := self._batch:
            self._jobs.submit(partial(machine.object_code, batch, self.target), sum(map(machine.cost, batch)))
            self._batch = []

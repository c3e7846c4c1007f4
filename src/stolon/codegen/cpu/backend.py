"""The CPU, as the shared lowering sees it, and the distinct functions of one program."""

from collections.abc import Callable, Iterable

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

LINES_PER_OBJECT = 6000  # enough to spread LLVM's fixed cost, few enough to show progress


class CpuBackend(Backend):
    epilogue = RowEpilogue

    def __init__(self, target: Target) -> None:
        super().__init__(CPU)
        self.target, self.rules = target, lower_contractions.rules(target) | selection.RULES
        self.rules |= {"tree_ensemble": tree_ensemble, "couple_pairs": couple_pairs}
        self.pointwise, self.scatter, self.cumulate = pointwise, ordered.scatter, ordered.cumulate
        self._definitions: dict[str, LlvmDefinition] = {}

    def over_result(
        self, work: Assignment, family: str, result: Buffer, rows: Dim, columns: Dim
    ) -> Assignment | None:
        """Columns can also be dealt out, to heads or to neighbouring pixels, if no vector then spans two."""
        if fused := work.over_matrix(result, rows, (columns,)):
            return fused
        inner = next(
            (n for n, step in zip(work.shape, work.destination.strides, strict=True) if step == 1), 1
        )
        if not isinstance(columns, int) or not isinstance(inner, int) or not inner or columns % inner:
            return None
        runs = (n for n in range(columns // 2 // inner * inner, 0, -inner) if columns % n == 0)
        whole = (n for n in runs if lower_contractions.holds_whole_vectors(n, self.target))
        return next(filter(None, (work.over_matrix(result, rows, (columns // n, n)) for n in whole)), None)

    def joined(self, steps: list[Step]) -> list[Step]:
        return chained(steps)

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
        batches: list[list[LlvmDefinition]] = []
        room = 0
        for definition in self._definitions.values():
            if room <= 0:
                batches.append([])
                room = LINES_PER_OBJECT
            batches[-1].append(definition)
            room -= definition.text.count("\n")
        objects = []
        for batch in batches:
            objects.append(machine.object_code(batch, self.target))
            progress(len(objects) / len(batches))
        return tuple(objects)

    def _define(self, name: str, k: CpuKernel) -> None:
        self._definitions[name] = k.finish(name)
        for helper, (arity, define) in k.helpers.items():
            if helper not in self._definitions:
                define(function := LlvmFunction(self.target, arity))
                self._definitions[helper] = function.finish(helper)

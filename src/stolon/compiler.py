"""The compile half, end to end: from a model's file to a program."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from stolon.backends.cpu.target import Target
from stolon.backends.gpu.target import Placement
from stolon.codegen.cpu.backend import CpuBackend
from stolon.codegen.cpu.driver import driver_code
from stolon.codegen.gpu.backend import GpuBackend
from stolon.codegen.schedule.assemble import Assembler
from stolon.codegen.schedule.backend import Backend
from stolon.codegen.schedule.lowering import lower as schedule
from stolon.core.dtypes import ABSENT, BOX, Array
from stolon.core.errors import InputError
from stolon.core.ports import Port, Signature
from stolon.frontend.lowering import lower, lower_body
from stolon.frontend.model_file import ModelFile
from stolon.frontend.nodes import node_names
from stolon.frontend.subgraph import LoweringState
from stolon.ir.graph import Graph, Value
from stolon.passes.independence import independent_dimensions
from stolon.passes.pipeline import optimise
from stolon.passes.training import differentiate
from stolon.program.objective import Objective
from stolon.program.program import CPU, Program, Segment, Specialisation
from stolon.storage.scratch import Scratch
from stolon.storage.source import Source

Progress = Callable[[str, float], None]  # a stage, and the fraction of it that is done


class Compiler:
    """Holds the parsed model, so that a program and its bodies are compiled on one reading of it."""

    def __init__(
        self,
        source: Source,
        without: Collection[str] = (),
        scratch: Scratch | None = None,
        objective: Objective | None = None,
        placement: Placement | None = None,
    ) -> None:
        self.scratch = scratch or Scratch()
        self._model = ModelFile(source, self.scratch, objective.model if objective else None)
        self._lowering = LoweringState()
        self._without = without  # rewrites to leave out
        self._objective = objective  # makes the program a training step
        self._placement = placement or Placement()
        for glob, _ in self._placement.overrides:
            if not any(fnmatchcase(name, glob) for name in node_names(self._model.proto)):
                raise InputError(f"the placement {glob!r} matches no node of the model")

    def graph(self, specialisation: Specialisation) -> Graph:
        """The IR after all passes."""
        graph = self._lower(specialisation)
        if self._objective and not specialisation.body:
            graph = differentiate(graph, self._objective, self._without)
        return optimise(graph, self._without)

    def compile(
        self, specialisation: Specialisation, target: Target, keep: Callable[[Array], int], progress: Progress
    ) -> Program:
        """`keep` stores a packed weight and returns its number."""
        progress("reading", 0)
        graph, cpu, gpus = self.graph(specialisation), CpuBackend(target), self._gpus()
        assembler = Assembler(keep, graph.guards, lambda done: progress("packing weights", done))
        steps, outputs = assembler.assemble(schedule(graph, self._placement, {CPU: cpu, **gpus}))
        used = {step.device for step in steps if isinstance(step, Segment)}
        return Program(
            signature=self._signature(None if specialisation.body else graph.outputs),
            specialisation=specialisation,
            fallback_ops=tuple(sorted(self._lowering.fallback_ops)),
            guards=tuple(graph.guards[""]),
            slots=tuple(assembler.slots),
            steps=steps,
            outputs=None if graph.outputs is None else outputs,
            objects=cpu.objects(lambda done: progress("compiling kernels", done)),
            driver=driver_code(target),
            texts=assembler.texts,
            independent=() if specialisation.body or self._objective else independent_dimensions(graph),
            gpu_code={name: gpu.code() for name, gpu in gpus.items() if name in used},
        )

    def assembly(self, target: Target, pattern: str) -> str:
        """The code of the kernels whose ONNX nodes match a glob, and of what they call."""
        graph = self.graph(Specialisation({}))
        backends: dict[str, Backend] = {CPU: CpuBackend(target), **self._gpus()}
        assembler = Assembler(lambda _: 0, graph.guards, lambda _: None)
        steps, _ = assembler.assemble(schedule(graph, self._placement, backends))
        names: defaultdict[str, list[str]] = defaultdict(list)
        for segment in (step for step in steps if isinstance(step, Segment)):
            names[segment.device] += (
                x.kernel for x in segment.launches if fnmatchcase(x.origin.name, pattern)
            )
        return "\n".join(backends[device].listing(kernels) for device, kernels in names.items())

    def _gpus(self) -> dict[str, GpuBackend]:
        return {name: GpuBackend(name, target) for name, target in self._placement.gpus}

    def _signature(self, results: Sequence[Value] | None) -> Signature:
        declared = self._model.signature(counted=not self._objective)
        return self._objective.signature(declared) if self._objective else _completed(declared, results)

    def _lower(self, specialisation: Specialisation) -> Graph:
        if specialisation.parent is None:
            inputs = self._model.signature(counted=not self._objective).fed(specialisation.overridden)
            return lower(self._model, inputs, specialisation.bindings, self._lowering, self._objective)
        if specialisation.body not in self._lowering.closures:
            self._lower(specialisation.parent)
        return lower_body(self._model, specialisation.body, specialisation.bindings, self._lowering)


def _completed(signature: Signature, results: Sequence[Value] | None) -> Signature:
    """With the types of the tensors that the model declares none for."""
    if results is None:
        return signature
    outputs = (
        Port(port.name, result.dtype, None)
        if port.dtype == ABSENT and result.dtype not in (ABSENT, BOX)
        else port
        for port, result in zip(signature.outputs, results, strict=True)
    )
    return replace(signature, outputs=tuple(outputs))

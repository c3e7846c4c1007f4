"""From an ONNX model's file, through the frontend and the compiler, to a program."""

from collections.abc import Callable, Collection
from dataclasses import replace
from fnmatch import fnmatchcase

from stolon.backends.cpu.target import Target
from stolon.backends.gpu.target import Placement
from stolon.compiler import Progress, assembly, compile_graph
from stolon.core.dtypes import ABSENT, BOX, Array
from stolon.core.errors import InputError
from stolon.core.ports import Port, Signature
from stolon.frontend.lowering import lower, lower_body
from stolon.frontend.model_file import ModelFile
from stolon.frontend.nodes import node_names
from stolon.frontend.one_token import lower_one_token
from stolon.frontend.subgraph import LoweringState
from stolon.ir.graph import Graph
from stolon.passes.decoding.last_row import keep_last_row
from stolon.passes.decoding.paging import paged_decoder
from stolon.passes.decoding.stages import DecoderSteps
from stolon.passes.pipeline import optimise, simplified
from stolon.passes.training import with_objective
from stolon.program.decoding import LOGITS, Decoding, Unbatchable, paged_signature
from stolon.program.objective import Objective
from stolon.program.program import Program, Specialisation
from stolon.storage.scratch import Scratch
from stolon.storage.source import Source


class OnnxCompiler:
    """Holds the parsed model, so that a program and its bodies are compiled on one reading of it."""

    def __init__(
        self,
        source: Source,
        without: Collection[str] = (),
        scratch: Scratch | None = None,
        objective: Objective | None = None,
        placement: Placement | None = None,
        decoding: Decoding | None = None,
    ) -> None:
        self.scratch = scratch or Scratch()
        self._model = ModelFile(source, self.scratch, objective.model if objective else None)
        self._lowering = LoweringState()
        self._without = without  # rewrites to leave out
        self._objective = objective  # makes the program a trainer's
        self._decoding = decoding
        self._placement = placement or Placement()
        for glob, _ in self._placement.overrides:
            if not any(fnmatchcase(name, glob) for name in node_names(self._model.proto)):
                raise InputError(f"the placement {glob!r} matches no node of the model")

    def graph(self, specialisation: Specialisation) -> Graph:
        """The IR after all passes."""
        return optimise(self._unoptimised(specialisation), self._without)

    def compile(
        self, specialisation: Specialisation, target: Target, keep: Callable[[Array], int], progress: Progress
    ) -> Program:
        """`keep` stores a packed weight and returns its number."""
        progress("reading", 0)
        why_unpaged = ""
        if self._decoding and self._decoding.may_page and not specialisation.body:
            try:
                graph = simplified(lower_one_token(self._model, self._decoding), self._without)
                graph, page_bytes, vocabulary_size = paged_decoder(graph, may_scale=not self._placement.gpus)
            except Unbatchable as reason:
                why_unpaged = str(reason)
            else:
                ports = paged_signature(self._model.signature(), vocabulary_size)
                if self._decoding.span:
                    steps, span = DecoderSteps(graph), range(*self._decoding.span)
                    graph, ports = steps.part(span), steps.signature(span, ports)
                    _, page_bytes = steps.layers(span)
                placement = self._placement.batch_invariant()
                program = compile_graph(graph, ports, target, placement, keep, progress, self._without)
                return replace(program, page_bytes=page_bytes)
        declared, objective = self._model.signature(counted=not self._objective), self._objective
        program = compile_graph(
            self._unoptimised(specialisation),
            objective.signature(declared) if objective else declared,
            target,
            self._placement,
            keep,
            progress,
            self._without,
            sliceable=not (specialisation.body or objective),
        )
        return replace(
            program,
            signature=program.signature if specialisation.body else _completed(program),
            specialisation=specialisation,
            fallback_ops=tuple(sorted(self._lowering.fallback_ops)),
            why_unpaged=why_unpaged,
        )

    def assembly(self, target: Target, pattern: str) -> str:
        return assembly(self.graph(Specialisation({})), target, self._placement, pattern)

    def _unoptimised(self, specialisation: Specialisation) -> Graph:
        graph = self._lower(specialisation)
        if self._objective and not specialisation.body:
            return with_objective(graph, self._objective, self._without)
        if self._decoding and not specialisation.body and graph.outputs is not None:
            outputs = [output.name for output in self._model.proto.graph.output]
            return keep_last_row(graph, outputs.index(LOGITS)) if LOGITS in outputs else graph
        return graph

    def _lower(self, specialisation: Specialisation) -> Graph:
        if specialisation.parent is None:
            declared = self._model.signature(counted=True)
            inputs = self._objective.feeds if self._objective else declared.fed(specialisation.overridden)
            return lower(self._model, inputs, specialisation.bindings, self._lowering, self._objective)
        if specialisation.body not in self._lowering.closures:
            self._lower(specialisation.parent)
        return lower_body(self._model, specialisation.body, specialisation.bindings, self._lowering)


def _completed(program: Program) -> Signature:
    """With the types of the tensors that the model declares none for."""
    if program.outputs is None:
        return program.signature
    dtypes = (program.slots[output.slot].dtype for output in program.outputs)
    outputs = (
        Port(port.name, dtype, None) if port.dtype == ABSENT and dtype not in (ABSENT, BOX) else port
        for port, dtype in zip(program.signature.outputs, dtypes, strict=True)
    )
    return replace(program.signature, outputs=tuple(outputs))

"""Lowers a model once, to learn the type of each of its values and the work of each of its nodes."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import onnx

from stolon.core.dims import Dim, Expr, evaluate, product, symbol, symbols_in
from stolon.core.dtypes import ABSENT, BOX, F32, OBJECT, is_half
from stolon.core.memo import cached_property
from stolon.core.ports import TYPICAL_SIZE, Port, likely_shapes
from stolon.distributed.partition.costs import seconds_of
from stolon.frontend.containers import AnyValue, TypeHint, declared, hint_of
from stolon.frontend.lowering import declare
from stolon.frontend.model_file import ModelFile
from stolon.frontend.nodes import operators_in, opsets_of
from stolon.frontend.structure import reads_of
from stolon.frontend.subgraph import Frame, LoweringState
from stolon.frontend.walker import Walker
from stolon.ir.assumptions import Assumptions, Undecided
from stolon.ir.graph import Node, Value


@dataclass(frozen=True)
class Work:
    seconds: float = 0
    primitives: frozenset[str] = frozenset()


class Analysis:
    """Sizes rest on the guesses of the model's first variant, so only `port` can be relied on."""

    def __init__(self, model: ModelFile, shapes: Mapping[str, Sequence[int]]) -> None:
        self._model, self._inputs = model, model.signature().inputs
        likely = likely_shapes(self._inputs, shapes)
        self._sizes = {
            f"in{index}.{axis}": size
            for index, port in enumerate(self._inputs)
            for axis, size in enumerate(likely.get(port.name, ()))
        }
        self._certain: set[str] = set()
        self._seen: set[Node] = set()
        self.types: dict[str, TypeHint] = {}
        self.work: list[Work] = []  # for each node of the main graph
        self._walk(shapes)
        operators = operators_in(model.proto, model.proto.graph.node)
        if any(name == "Optional" for _, name, _ in operators):  # lowering sees through these
            optionals = (name for name, type_ in self._inferred.items() if type_.HasField("optional_type"))
            self.types |= dict.fromkeys(optionals, TypeHint())

    def can_cross(self, name: str) -> bool:
        dtype = self.types[name].dtype
        return dtype is not None and dtype not in (ABSENT, BOX, OBJECT)

    def port(self, name: str) -> Port:
        """What holds of a value that can cross, in every run."""
        hint = self.types[name]
        assert hint.dtype is not None
        if hint.shape is None or name not in self._certain:
            return Port(name, hint.dtype, None)
        return Port(name, hint.dtype, tuple(x if isinstance(x, int) else None for x in hint.shape))

    def likely_shape(self, name: str) -> tuple[int | str | None, ...] | None:
        """Sizes that are equal share a name, which is the model's own if it has one."""
        if (shape := self.types[name].shape) is None:
            return None
        return tuple(self._names.get(x, str(x)) if isinstance(x, Expr) else x for x in shape)

    def merges_sizes(self, name: str) -> bool:
        """As `batch * length` rows do. A stage that takes such a tensor cannot run in slices."""
        sizes = (size for size in self.types[name].shape or () if isinstance(size, Expr))
        return any(len(monomial) > 1 for size in sizes for monomial, _ in size.terms)

    def count(self, name: str) -> int:
        shape = self.types[name].shape
        sizes = (None, None) if shape is None else shape
        return self._measure(product(TYPICAL_SIZE if size is None else size for size in sizes))

    def nbytes(self, name: str) -> int:
        """As it would cross between stages."""
        dtype = self.types[name].dtype
        return 0 if dtype is None else self.count(name) * (F32 if is_half(dtype) else dtype).itemsize

    def _measure(self, size: Dim) -> int:
        return max(0, evaluate(size, {x: self._sizes.get(x, TYPICAL_SIZE) for x in symbols_in(size)}))

    def _walk(self, shapes: Mapping[str, Sequence[int]]) -> None:
        ranks = {
            f"in{index}.rank": len(shapes[port.name])
            for index, port in enumerate(self._inputs)
            if port.shape is None and port.name in shapes
        }
        proto, walker = self._model.proto, Walker(self._model, Assumptions(ranks), LoweringState())
        frame, assume = walker.enter(proto.graph, Frame(opsets_of(proto))), walker.builder.assume
        named: dict[str, Dim] = {}
        for index, port in enumerate(self._inputs):
            with suppress(Undecided):  # its rank is unknown
                frame.names[port.name] = declare(walker.builder, port, f"in{index}", named, {})
        self.types |= {info.name: declared(info.type) for info in proto.graph.input}
        self.types |= {name: hint_of(item) for name, item in frame.names.items()}
        for index, node in enumerate(proto.graph.node):
            outputs = [name for name in node.output if name]
            try:
                if not all(name in frame.names for name in reads_of(node)):
                    raise Undecided
                results = walker.nodes([node], outputs, frame, f"{index}.")
            except Undecided:
                assume.guesses += 1
                self._infer(outputs, walker, frame)
                self.work.append(Work())
                continue
            self.types.update(zip(outputs, map(hint_of, results), strict=True))
            if not assume.guesses and not ranks:
                self._certain.update(outputs)
            added = list(self._unseen(results))
            seconds = sum(seconds_of(primitive, self._measure) for primitive in added)
            self.work.append(Work(seconds, frozenset(primitive.op for primitive in added)))

    def _infer(self, names: Sequence[str], walker: Walker, frame: Frame) -> None:
        """Where only a run could tell, go on from what ONNX infers."""
        for name in names:
            hint = self.types[name] = declared(self._inferred.get(name, onnx.TypeProto()))
            if hint.dtype is not None and hint.shape is not None and self.can_cross(name):
                sizes = (symbol(f"{name}.{i}") if x is None else x for i, x in enumerate(hint.shape))
                frame.names[name] = walker.builder.input(hint.dtype, tuple(sizes))

    def _unseen(self, results: Sequence[AnyValue]) -> Iterator[Node]:
        pending = [result.node for result in results if isinstance(result, Value)]
        while pending:
            if (node := pending.pop()) not in self._seen:
                self._seen.add(node)
                pending += (value.node for value in node.inputs)
                yield node

    @cached_property
    def _inferred(self) -> dict[str, onnx.TypeProto]:
        try:
            graph = onnx.shape_inference.infer_shapes(self._model.proto).graph
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
            graph = self._model.proto.graph
        return {info.name: info.type for info in (*graph.value_info, *graph.output)}

    @cached_property
    def _names(self) -> dict[Dim | None, str]:
        return {
            size: name
            for port in reversed(self._inputs)
            for size, name in zip(self.types[port.name].shape or (), port.shape or (), strict=False)
            if isinstance(name, str)
        }

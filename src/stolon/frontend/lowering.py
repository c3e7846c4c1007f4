"""Walks an ONNX graph and builds its IR."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import onnx

import stolon.frontend.operators  # noqa: F401  (declares the operators)
from stolon.core.dims import Dim, symbol
from stolon.core.errors import InputError, ModelError
from stolon.core.ports import Port
from stolon.frontend import registry
from stolon.frontend.model_file import ModelFile
from stolon.ir.assumptions import Assumptions, Undecided
from stolon.ir.builder import Builder
from stolon.ir.graph import Graph, Origin, Value
from stolon.ir.primitive import Mismatch


def lower(model: ModelFile, inputs: Sequence[Port], facts: Mapping[str, int] | None = None) -> Graph:
    """The model's IR when it is fed `inputs`. `facts` come from a run that no earlier variant served."""
    first = _Lowering(model, Assumptions(facts), {})
    graph = first.run(inputs)
    # Sizes that proved equal on the way are one symbol from the start the second time round.
    aliases = {name: dim for name, dim in first.assume.aliases.items() if name not in first.aliases}
    return _Lowering(model, Assumptions(facts), aliases).run(inputs) if aliases else graph


class _Lowering:
    def __init__(self, model: ModelFile, assume: Assumptions, aliases: dict[str, Dim]) -> None:
        self.model, self.assume, self.aliases = model, assume, aliases
        self.builder = Builder(assume)
        self.opsets = {_domain(entry.domain): entry.version for entry in model.proto.opset_import}
        self.values: dict[str, Value] = {}

    def run(self, inputs: Sequence[Port]) -> Graph:
        graph = self.model.proto.graph
        self._refuse_unknown_operators(graph)
        for tensor in graph.initializer:
            self.values[tensor.name] = self.builder.constant(self.model.array(tensor))
        for sparse in graph.sparse_initializer:
            self.values[sparse.values.name] = self.builder.constant(self.model.dense_array(sparse))
        try:
            self._declare(inputs)
            self.assume.guesses = 0  # a model must at least make sense with the sizes that it declares
            for index, node in enumerate(graph.node):
                self._lower(node, str(index))
        except Undecided:
            return self.builder.finish(None)
        return self.builder.finish([self._value(output.name) for output in graph.output])

    def _refuse_unknown_operators(self, graph: onnx.GraphProto) -> None:
        unknown = {f"{node.domain}.{node.op_type}".lstrip(".") for node in graph.node if not self._find(node)}
        if unknown:
            raise ModelError(f"unsupported operators: {', '.join(sorted(unknown))}")

    def _declare(self, inputs: Sequence[Port]) -> None:
        named: dict[str, Dim] = {}
        for index, port in enumerate(inputs):
            declared = port.shape
            if declared is None:
                declared = (None,) * self.assume.concrete(symbol(f"in{index}.rank"))
            shape: list[Dim] = []
            for axis, size in enumerate(declared):
                name = f"in{index}.{axis}"
                own = symbol(name)
                twin = self.aliases.get(name, named.setdefault(size, own) if isinstance(size, str) else own)
                if isinstance(size, int):
                    shape.append(size)
                elif self.assume.equal(own, twin, likely=True) and twin != own:  # a name is only a hint
                    shape.append(twin)
                    self.aliases[name] = twin
                else:
                    shape.append(own)
            self.values[port.name] = self.builder.input(port.dtype, tuple(shape))

    def _lower(self, node: onnx.NodeProto, scope: str) -> None:
        origin = Origin(node.name or next(iter(node.output), ""), node.op_type)
        self.builder.enter(origin, scope)
        lowering = self._find(node)
        assert lowering is not None
        context = registry.Context(
            self.builder, node.op_type, self.opsets[_domain(node.domain)], tuple(map(bool, node.output))
        )
        inputs = [self._value(name) if name else None for name in node.input]
        attrs = {_snake_case(attribute.name): self._attribute(attribute) for attribute in node.attribute}
        try:
            results = lowering(context, *inputs, **attrs)
        except Mismatch as error:
            if self.assume.guesses:  # the fault may lie with one of them, so a run has to tell
                raise Undecided from error
            raise (InputError if self.assume.facts else ModelError)(f"{origin}: {error}") from error
        except (TypeError, AttributeError, ValueError):
            self._check_against_schema(node, origin)
            raise
        self.values.update(
            zip(node.output, [results] if isinstance(results, Value) else results, strict=False)
        )

    def _check_against_schema(self, node: onnx.NodeProto, origin: Origin) -> None:
        """Operators trust their signatures. When one trips, this finds out whether the node is to blame."""
        context = onnx.checker.C.CheckerContext()
        context.ir_version, context.opset_imports = onnx.IR_VERSION, self.opsets
        try:
            onnx.checker.check_node(node, context)
        except onnx.checker.ValidationError as error:
            raise ModelError(f"{origin} is invalid: {str(error).splitlines()[0]}") from None

    def _find(self, node: onnx.NodeProto) -> registry.Lowering | None:
        domain = _domain(node.domain)
        return registry.find(domain, node.op_type, self.opsets.get(domain, 0))

    def _value(self, name: str) -> Value:
        if name not in self.values:
            raise ModelError(f"{self.builder.origin} needs {name!r}, which nothing before it produces")
        return self.values[name]

    def _attribute(self, attribute: onnx.AttributeProto) -> Any:
        """Numbers, text and arrays; a list of them becomes a tuple."""

        def plain(value: Any) -> Any:
            if isinstance(value, list):
                return tuple(map(plain, value))
            if isinstance(value, onnx.TensorProto):
                return self.model.array(value)
            if isinstance(value, onnx.SparseTensorProto):
                return self.model.dense_array(value)
            return value.decode() if isinstance(value, bytes) else value

        return plain(onnx.helper.get_attribute_value(attribute))


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()

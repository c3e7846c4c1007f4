"""Lowers nodes one by one: by a function of the model, by an operator, by its body, or by the fallback."""

import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx

import stolon.frontend.operators  # noqa: F401  (declares the operators)
from stolon.core.errors import InputError, MemoryLimitError, ModelError
from stolon.frontend import fallback, functions, halves, registry, schemas
from stolon.frontend.containers import Datum
from stolon.frontend.model_file import ModelFile
from stolon.frontend.node_names import name_of
from stolon.frontend.signatures import Unsupported
from stolon.frontend.structure import has_graph
from stolon.frontend.subgraph import Closure, Frame, Subgraph
from stolon.ir.assumptions import Assumptions, Undecided
from stolon.ir.graph import Value
from stolon.ir.origin import Origin
from stolon.ir.primitive import Mismatch, expect

MOST_UNROLLED_TRIPS = 16
MOST_UNROLLED_NODES = 1024  # in one program
MOST_CONDITIONS = 4  # on inputs, in one program; each may double the number of its variants

# The net under the operators' own checks. `tests/stress/mutants.py` counts what falls into it as a fault.
_STUMBLES = (TypeError, AttributeError, ValueError, LookupError, ArithmeticError, StopIteration, RuntimeError)


@dataclass
class Findings:
    """What lowering yields beside the graph."""

    closures: dict[str, Closure] = field(default_factory=dict)  # the bodies that control flow names
    fallback_ops: set[str] = field(default_factory=set)


class Walker:
    def __init__(self, model: ModelFile, assume: Assumptions, findings: Findings) -> None:
        self.model, self.builder, self.findings = model, halves.CarryingBuilder(assume), findings
        self._functions = functions.local_functions(model.proto)
        self._unrolled = 0
        self._conditions: set[Value] = set()

    def understudy(self) -> "Walker":
        """A walker whose work is thrown away. It blames no mismatch on the model, and unrolls nothing."""
        walker = Walker(self.model, Assumptions(self.builder.assume.bindings), self.findings)
        walker.builder.assume.guesses, walker._unrolled = 1, MOST_UNROLLED_NODES + 1
        return walker

    def spend_on_unrolling(self, trips: int, nodes: int) -> bool:
        if not 0 < trips <= MOST_UNROLLED_TRIPS or self._unrolled + trips * nodes > MOST_UNROLLED_NODES:
            return False
        self._unrolled += trips * nodes
        return True

    def spend_on_condition(self, condition: Value) -> bool:
        if len(self._conditions) < MOST_CONDITIONS:
            self._conditions.add(condition)
        return condition in self._conditions

    def graph(
        self, graph: onnx.GraphProto, outer: Frame, arguments: Sequence[Datum], scope: str
    ) -> list[Datum]:
        """A subgraph's results. `scope` starts the names of its symbols."""
        frame = self.enter(graph, outer)
        parameters = [info.name for info in graph.input]
        if len(parameters) != len(arguments):  # old exporters list initializers among the inputs
            parameters = [name for name in parameters if name not in frame.names.maps[0]]
        if len(parameters) != len(arguments):
            raise ModelError(f"gives {len(arguments)} values to a graph of {len(parameters)} inputs")
        frame.names.update(zip(parameters, arguments, strict=True))
        return self.nodes(graph.node, [output.name for output in graph.output], frame, scope)

    def enter(self, graph: onnx.GraphProto, outer: Frame) -> Frame:
        """A frame inside `outer` that holds the graph's initializers."""
        names = outer.names.new_child()
        for tensor in graph.initializer:
            names[tensor.name] = self.builder.constant(self.model.array(tensor))
        for sparse in graph.sparse_initializer:
            names[sparse.values.name] = self.builder.constant(self.model.dense_array(sparse))
        return replace(outer, names=names)

    def nodes(
        self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str], frame: Frame, scope: str
    ) -> list[Datum]:
        rounding = halves.Rounding(nodes, outputs)
        for index, node in enumerate(nodes):
            name = frame.prefix + name_of(node)
            origin = frame.credit or Origin(name, node.op_type)
            self.builder.enter(origin, f"{scope}{index}")
            try:
                results = self._node(node, frame, origin, f"{scope}{index}")
                expect(not any(node.output[len(results) :]), f"has only {len(results)} outputs to give")
                if not frame.credit and (converted := rounding.asked_by(node, frame.names, results)):
                    results = [self.builder.rounded(converted)]
            except InputError:
                raise
            except Mismatch as error:
                self._doubt_guesses(error)
                blamed = InputError if self.builder.assume.bindings else ModelError
                raise blamed(f"{origin}: {error}") from error
            except MemoryError as error:
                raise MemoryLimitError(f"{origin} needs more memory than there is: {error}") from error
            except _STUMBLES as error:
                schemas.check_form(node, frame.opsets, origin)
                self._doubt_guesses(error)
                inputs = [frame.names.get(name) if name else None for name in node.input]
                fault = schemas.type_fault(node, frame.opsets.get(node.domain, 0), inputs)
                fault = fault or f"{type(error).__name__}: {error}"
                raise ModelError(f"{origin} is invalid: {fault}") from error
            frame.names.update(zip(node.output, results, strict=False))
        return [self.look_up(frame, name) for name in outputs]

    def look_up(self, frame: Frame, name: str) -> Datum:
        if name not in frame.names:  # a graph that is passed to a function cannot see its caller's values
            raise ModelError(f"{self.builder.origin} needs {name!r}, which is not in its scope")
        return frame.names[name]

    def _doubt_guesses(self, error: Exception) -> None:
        if self.builder.assume.guesses:  # the fault may lie with one of them, so a run has to tell
            raise Undecided from error

    def _node(self, node: onnx.NodeProto, frame: Frame, origin: Origin, scope: str) -> Sequence[Datum]:
        inputs = [self.look_up(frame, name) if name else None for name in node.input]
        domain, opset = node.domain, frame.opsets.get(node.domain, 0)
        if function := self._functions.get(functions.callee(node)):
            inner = Frame(functions.opsets_of(self.model.proto), prefix=f"{origin.name}/")
            # A call is known by its results' names, since its position changes from stage to stage.
            inner.names.update(frame.counted(zlib.crc32(" ".join(node.output).encode())))
            return self._call(function, node, inputs, inner, scope)

        reason = "has no implementation for these attributes and types"
        if lowering := registry.find(domain, node.op_type, opset):
            wanted = tuple(map(bool, node.output))
            context = registry.Context(self.builder, node.op_type, opset, wanted, frame.counter)
            try:
                attrs = {_snake_case(x.name): self._attribute(x, frame, scope) for x in node.attribute}
                results = lowering(context, *inputs, **attrs)
            except Unsupported as error:
                reason = str(error)
            except ModelError as error:
                raise ModelError(f"{origin}: {error}") from error
            else:
                return results if isinstance(results, list | tuple) else [results]

        schemas.check_form(node, frame.opsets, origin)
        if function := functions.standard_function(node, opset, inputs):
            inner = Frame(frame.opsets, credit=origin)
            inner.names.update(frame.counted())
            return self._call(function, node, inputs, inner, scope)
        if has_graph(node) or not fallback.can_evaluate(domain, node.op_type, opset):
            raise ModelError(f"{origin} is unsupported: {reason}")
        self.findings.fallback_ops.add(origin.op_type)
        return fallback.evaluate(self.builder, self.model, node, frame.opsets, inputs)

    def _call(
        self,
        function: onnx.FunctionProto,
        node: onnx.NodeProto,
        inputs: list[Datum],
        frame: Frame,
        scope: str,
    ) -> list[Datum]:
        expect(
            len(inputs) <= len(function.input) and len(node.output) <= len(function.output),
            f"the function has only {len(function.input)} inputs and {len(function.output)} outputs",
        )
        frame = replace(frame, opsets={**frame.opsets, **functions.opsets_of(function)})
        frame.names.update(dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False)))
        wanted = [name if wish else "" for name, wish in zip(function.output, node.output, strict=False)]
        frame.names[""] = None
        return self.nodes(functions.instantiate(function, node), wanted, frame, f"{scope}/")

    def _attribute(self, attribute: onnx.AttributeProto, frame: Frame, scope: str) -> Any:
        """Numbers, text, arrays and subgraphs; a list of them becomes a tuple."""

        def plain(value: Any) -> Any:
            if isinstance(value, list):
                return tuple(map(plain, value))
            if isinstance(value, onnx.TensorProto):
                return self.model.array(value)
            if isinstance(value, onnx.SparseTensorProto):
                return self.model.dense_array(value)
            if isinstance(value, onnx.GraphProto):
                return Subgraph(self, value, frame, f"{scope}/{attribute.name}")
            return value.decode() if isinstance(value, bytes) else value

        return plain(onnx.helper.get_attribute_value(attribute))


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()

"""Checks what every pass may rely on."""

from collections.abc import Set

from stolon.core.dims import symbols_in
from stolon.ir.graph import Graph, Value
from stolon.ir.primitive import Mismatch, expect


def verify(graph: Graph, enclosing: Set[str] = frozenset()) -> None:
    """Values and symbols are defined before they are used, and types follow the primitives' rules."""
    defined: set[Value] = set(graph.inputs)
    recorded = {f"in{index}" for index in range(len(graph.inputs))} | enclosing
    for position, node in enumerate(graph.nodes):
        try:
            expect(defined.issuperset(node.inputs), "an operand is not defined yet")
            if node.primitive.infer is not None:
                inferred = node.primitive.infer(*node.inputs, **node.attrs)
                expect(inferred == (node.output.dtype, node.output.shape), f"the result should be {inferred}")
            if node.op == "recur":
                verify(node.attrs["body"], recorded)
            if node.label is not None:
                expect(node.label in graph.guards, "its guards are missing")
                recorded |= {node.label, *(f"{node.label}/{index}" for index in range(len(node.outputs)))}
            for name in symbols_in(*(size for value in node.outputs for size in value.shape)):
                source = name.rpartition("[" if name.endswith("]") else ".")[0]
                expect(source in recorded, f"the symbol {name} is not bound yet")
        except Mismatch as error:
            raise AssertionError(f"node {position}, {node.op} from {node.origin}: {error}") from error
        defined.update(node.outputs)
    assert defined.issuperset(graph.outputs or ()), "an output is not defined"

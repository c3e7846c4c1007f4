"""Checks what every pass may rely on."""

from stolon.core.dims import symbols_in
from stolon.ir.graph import Graph, Value
from stolon.ir.primitive import Mismatch, expect


def verify(graph: Graph, enclosing: tuple[str, ...] = ()) -> None:
    """Values and symbols are defined before they are used, and types follow the primitives' rules."""
    defined: set[Value] = set(graph.inputs)
    bound = (*enclosing, *(f"in{index}." for index in range(len(graph.inputs))))  # how symbols may begin
    for position, node in enumerate(graph.nodes):
        try:
            expect(defined.issuperset(node.inputs), "an operand is not defined yet")
            if node.primitive.infer is not None:
                inferred = node.primitive.infer(*node.inputs, **node.attrs)
                expect(inferred == (node.output.dtype, node.output.shape), f"the result should be {inferred}")
            if node.op == "recur":
                verify(node.attrs["body"], bound)
            if node.label is not None:
                expect(node.label in graph.guards, "its guards are missing")
                bound += (f"{node.label}[", *(f"{node.label}/{index}." for index in range(len(node.outputs))))
            for name in symbols_in(*(size for value in node.outputs for size in value.shape)):
                expect(name.startswith(bound), f"the symbol {name} is not bound yet")
        except Mismatch as error:
            raise AssertionError(f"node {position}, {node.op} from {node.origin}: {error}") from error
        defined.update(node.outputs)
    assert defined.issuperset(graph.outputs or ()), "an output is not defined"

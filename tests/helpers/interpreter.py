"""Runs a graph in NumPy, one primitive at a time. It is the oracle for every pass and kernel."""

from collections.abc import Sequence

from stolon.core.dims import evaluate
from stolon.core.dtypes import Array
from stolon.core.guards import Bindings, GuardFailed, check, observe_type
from stolon.ir.graph import Graph, Value
from stolon.ir.primitive import Call, run_primitive


def interpret(graph: Graph, inputs: Sequence[Array], call: Call | None = None) -> list[Array]:
    """The graph's outputs. Raises `GuardFailed` if it was built for other inputs.

    `call` runs the bodies of its branches and loops.
    """
    bindings: Bindings = {}
    for index, array in enumerate(inputs):
        observe_type(bindings, f"in{index}", array)
    check(graph.guards[""], bindings)
    arrays: dict[Value, Array] = dict(zip(graph.inputs, inputs, strict=False))
    for node in graph.nodes:
        operands = [arrays[value] for value in node.inputs]
        results = run_primitive(node.primitive, operands, node.attrs, node.origin, node.label, bindings, call)
        if node.label is not None:
            check(graph.guards[node.label], bindings)
        for value, result in zip(node.outputs, results, strict=False):
            shape = tuple(evaluate(size, bindings) for size in value.shape)
            assert (result.dtype, result.shape) == (value.dtype, shape), f"{node.op} broke its type rule"
            arrays[value] = result
    if graph.outputs is None:
        raise GuardFailed(bindings)
    return [arrays[value] for value in graph.outputs]

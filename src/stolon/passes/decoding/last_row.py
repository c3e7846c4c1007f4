"""Cuts an output down to its last row, as a language model needs of its logits."""

from dataclasses import replace

from stolon.ir import ops
from stolon.ir.graph import Graph, Node, Value
from stolon.ir.primitive import Kind
from stolon.passes.rewrite import Rewriter, rebuild

DEEPEST = 16  # how many operations back the cut is moved


def keep_last_row(graph: Graph, position: int) -> Graph:
    """That output keeps its last axis, and the last index of each other. What only it needs is cut too."""
    if graph.outputs is None:
        return graph
    new = rebuild(graph, {})
    outputs = [new[value] for value in graph.outputs]
    value = graph.outputs[position]
    outputs[position] = _last_row(new, value, 0 if new.readers[value] else DEEPEST)
    return replace(new.builder.finish(outputs), donations=graph.donations)


def _last_row(new: Rewriter, value: Value, depth: int) -> Value:
    node, whole = value.node, new[value]
    if set(value.shape[:-1]) <= {1}:
        return whole

    def operand(x: Value) -> Value:
        """One that something else reads has to be computed whole in any case."""
        return _last_row(new, x, depth - 1 if new.is_private(x) else 0)

    operands, attrs = None, node.attrs
    if depth and node.primitive.kind is Kind.ELEMENTWISE:
        operands = [*map(operand, node.inputs)]
    elif depth and multiplies_rows(node):
        operands = [operand(node.inputs[0]), *(new[x] for x in node.inputs[1:])]
    elif depth and node.op == "reshape" and node.inputs[0].shape[-1:] == value.shape[-1:]:
        operands, attrs = [operand(node.inputs[0])], {"shape": (1,) * (value.rank - 1) + value.shape[-1:]}
    new.builder.enter(node.origin, "")
    if operands is not None:
        return new.builder.emit(node.op, *operands, **attrs)
    for axis, size in enumerate(value.shape[:-1]):
        whole = ops.narrow(whole, axis, size - 1, 1)
    return whole


def multiplies_rows(node: Node) -> bool:
    """Whether each row of the first operand meets the same matrix."""
    return node.op == "packed_dot" or (node.op == "dot" and set(node.inputs[1].shape[:-2]) <= {1})

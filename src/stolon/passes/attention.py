"""Recognises attention in primitives, however the exporter spelled it."""

from stolon.core.dims import Shape
from stolon.core.dtypes import F32
from stolon.ir import ops
from stolon.ir.graph import Node, Value
from stolon.ir.primitive import Kind
from stolon.passes.rewrite import Rewriter, scalar
from stolon.passes.simplify import is_matrix_transpose

MOST_STEPS = 8

# An elementwise primitive, the position of the scores among its operands, and the other operands.
_Step = tuple[str, int, list[Value]]


def fuse_attention(new: Rewriter, node: Node) -> Value | None:
    if node.op != "dot" or node.output.dtype != F32 or not new.is_private(node.inputs[0]):
        return None
    weights = _without_nan_guard(new, node.inputs[0])
    if weights.op != "softmax" or weights.node.attrs["axis"] != weights.rank - 1:
        return None
    found = _scores(new, weights.node.inputs[0], MOST_STEPS)
    if found is None:
        return None
    product, steps = found
    (queries, keys), values = new.operands(product), new[node.inputs[1]]
    if keys.op == "mul" and (factor := scalar(keys.node.inputs[1])) is not None and 1e-4 < factor <= 1:
        keys, steps = (
            keys.node.inputs[0],
            [("mul", 0, [keys.node.inputs[1]]), *steps],
        )  # spares a copy of the keys
    operands = [queries, keys, values, *(x for _, _, others in steps for x in others)]
    result = new.builder.emit(
        "attention",
        *(_share_heads(operands) or operands),
        steps=tuple((op, position, len(others)) for op, position, others in steps),
        nan_to_zero=weights is not node.inputs[0],
    )
    return ops.reshape(result, node.output.shape)


def _without_nan_guard(new: Rewriter, value: Value) -> Value:
    """`x` from `where(x != x, 0, x)`, which is how PyTorch exports rows that are masked entirely."""
    if value.op != "where":
        return value
    test, zero, x = value.node.inputs
    is_nan = test.op == "not" and (same := test.node.inputs[0]).op == "eq" and same.node.inputs == (x, x)
    private = is_nan and new.is_private(test) and new.is_private(same) and new.is_private(x, 3)
    return x if private and scalar(zero) == 0 else value


def _scores(new: Rewriter, value: Value, depth: int) -> tuple[Node, list[_Step]] | None:
    """The product behind `value`, and the steps from one to the other."""
    node = value.node
    if not new.is_private(value) or value.dtype != F32:
        return None
    if node.op == "dot":
        return node, []
    if depth and node.primitive.kind is Kind.ELEMENTWISE and not node.attrs:
        for position, operand in enumerate(node.inputs):
            if operand.shape == value.shape and (found := _scores(new, operand, depth - 1)):
                op, others = node.op, [new[x] for x in node.inputs if x is not operand]
                if op == "div" and position == 0 and (divisor := scalar(others[0])) and 1 <= divisor < 1e4:
                    op, others = "mul", [1 / others[0]]
                return found[0], [*found[1], (op, position, others)]
    return None


def _share_heads(operands: list[Value]) -> list[Value] | None:
    """Keys and values that were repeated for groups of heads, as a broadcast along an axis of their own."""
    queries, keys, values, *others = operands
    if not is_matrix_transpose(keys) or queries.shape[-3:-2] != keys.shape[-3:-2]:
        return None
    shared_keys, shared_values = _unrepeated(keys.node.inputs[0]), _unrepeated(values)
    if shared_keys is None or shared_values is None or shared_keys[1] != shared_values[1]:
        return None

    def split(x: Value) -> Value:
        return ops.reshape(
            x, (*x.shape[:-3], *((1, 1) if x.shape[-3] == 1 else shared_keys[1]), *x.shape[-2:])
        )

    return [split(queries), ops.move_axis(shared_keys[0], -1, -2), shared_values[0], *map(split, others)]


def _unrepeated(x: Value) -> tuple[Value, Shape] | None:
    """If `x` is [..., groups, 1, rows, columns] broadcast and merged: that, and how its heads split."""
    if x.op != "reshape" or (wide := x.node.inputs[0]).op != "broadcast" or x.rank < 3:
        return None
    (narrow,) = wide.node.inputs
    merged = (*wide.shape[:-4], wide.shape[-4] * wide.shape[-3], *wide.shape[-2:]) if wide.rank > 3 else None
    return (
        (narrow, wide.shape[-4:-2])
        if merged == x.shape and narrow.shape[-2:] == x.shape[-2:] and narrow.shape[:-4] == x.shape[:-3]
        else None
    )

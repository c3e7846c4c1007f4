"""Recognises attention in primitives, however the exporter spelled it."""

from typing import NamedTuple

from stolon.core.dims import Shape
from stolon.core.dtypes import F32, is_half
from stolon.ir import ops
from stolon.ir.graph import Node, Value
from stolon.ir.primitive import Kind
from stolon.passes.rewrite import Rewriter, scalar
from stolon.passes.simplify import is_matrix_transpose, reshaped

MOST_STEPS = 12


class _Step(NamedTuple):
    """An elementwise primitive on the scores."""

    op: str
    position: int  # of the scores among its operands
    others: list[Value]
    shape: Shape  # of the scores here


def fuse_attention(new: Rewriter, node: Node, _: Value, values: Value) -> Value | None:
    if node.output.dtype != F32 or not new.is_private(node.inputs[0]):
        return None
    guarded = _before_reshapes(new, node.inputs[0])
    unguarded = _without_nan_guard(new, guarded)
    weights = _before_reshapes(new, unguarded)
    if weights.op != "softmax" or weights.node.attrs["axis"] != weights.rank - 1:
        return None
    found = _scores(new, weights.node.inputs[0], MOST_STEPS)
    if found is None:
        return None
    matmul, steps = found
    queries, keys = (new[x] for x in matmul.inputs)
    if keys.op == "mul":
        unscaled, factor = keys.node.inputs
        if (number := scalar(factor)) is not None and 1e-4 < number <= 1:  # spares a copy
            queries, keys = queries * number, unscaled

    # Each operand, with the shape that the scores have where it meets them.
    placed = [(queries, matmul.output.shape), (keys, matmul.output.shape), (values, node.inputs[0].shape)]
    placed += [(x, step.shape) for step in steps for x in step.others]
    operands = _on_one_grid([(_widened(x), shape) for x, shape in placed])
    if operands is None:
        return None
    result = new.builder.emit(
        "attention",
        *(_share_heads(operands) or operands),
        steps=tuple((step.op, step.position, len(step.others)) for step in steps),
        nan_to_zero=unguarded is not guarded,
    )
    return ops.reshape(result, node.output.shape)


def _before_reshapes(new: Rewriter, value: Value) -> Value:
    """What `value` was before reshapes that changed only its batch axes."""
    same = new.builder.assume.surely_equal
    while value.op == "reshape" and new.is_private(value.node.inputs[0]):
        (source,) = value.node.inputs
        if min(value.rank, source.rank) < 2 or not all(map(same, value.shape[-2:], source.shape[-2:])):
            break
        value = source
    return value


def _without_nan_guard(new: Rewriter, value: Value) -> Value:
    """`x` from `where(x != x, 0, x)`, which is how PyTorch exports rows that are masked entirely."""
    if value.op != "where":
        return value
    test, zero, x = value.node.inputs
    is_nan = test.op == "not" and (same := test.node.inputs[0]).op == "eq" and same.node.inputs == (x, x)
    private = is_nan and new.is_private(test) and new.is_private(same) and new.is_private(x, 3)
    return x if private and scalar(new[zero]) == 0 else value


def _scores(new: Rewriter, value: Value, depth: int) -> tuple[Node, list[_Step]] | None:
    """The matmul behind `value`, and the steps from one to the other."""
    if not new.is_private(value) or value.dtype != F32:
        return None
    value = _before_reshapes(new, value)
    node = value.node
    if node.op == "dot":
        return node, []
    if depth and node.primitive.kind is Kind.ELEMENTWISE and not node.attrs:
        for position, operand in enumerate(node.inputs):
            if operand.shape == value.shape and (found := _scores(new, operand, depth - 1)):
                op, others = node.op, [new[x] for x in node.inputs if x is not operand]
                if op == "div" and position == 0 and (divisor := scalar(others[0])) and 1 <= divisor < 1e4:
                    op, others = "mul", [1 / others[0]]
                return found[0], [*found[1], _Step(op, position, others, value.shape)]
    return None


def _widened(x: Value) -> Value:
    """Half floats are converted before any views instead, so that those stay in sight and copy nothing."""
    if x.op != "cast" or x.dtype != F32 or not is_half(x.node.inputs[0].dtype):
        return x
    (x,), views = x.node.inputs, []
    while x.node.primitive.kind is Kind.VIEW:
        views.append(x.node)
        (x,) = x.node.inputs
    x = ops.widen(x)
    for view in reversed(views):
        x = x.builder.emit(view.op, x, **view.attrs)
    return x


def _on_one_grid(placed: list[tuple[Value, Shape]]) -> list[Value] | None:
    """The operands with the same batch axes, where the model has merged and split those on the way."""
    batch = max((shape[:-2] for _, shape in placed), key=len)
    (queries, _), (keys, _), (values, _), *others = placed
    grid = queries.shape[-2], keys.shape[-1]
    matrices = [queries.shape[-2:], keys.shape[-2:], (grid[1], values.shape[-1])]
    for x, _ in others:
        matrices.append(tuple(1 if own == 1 else size for own, size in zip(x.shape[-2:], grid, strict=True)))
    operands = []
    for (x, shape), matrix in zip(placed, matrices, strict=True):
        if shape[:-2] == batch:
            outer = x.shape[:-2]
        elif all(size == 1 for size in x.shape[:-2]) and x not in (queries, keys):
            outer = (1,) * len(batch)
        elif x.shape[:-2] == shape[:-2]:
            outer = batch
        else:
            return None
        operands.append(x if x.shape == (*outer, *matrix) else reshaped(x, (*outer, *matrix)))
    return operands


def _share_heads(operands: list[Value]) -> list[Value] | None:
    """Keys and values that were repeated for groups of heads, as a broadcast along an axis of their own."""
    queries, keys, values, *others = operands
    if not is_matrix_transpose(keys) or queries.shape[-3:-2] != keys.shape[-3:-2]:
        return None
    shared_keys, shared_values = _unrepeated(keys.node.inputs[0]), _unrepeated(values)
    if shared_keys is None or shared_values is None or shared_keys[1] != shared_values[1]:
        return None

    def split(x: Value) -> Value:
        heads = (1, 1) if x.shape[-3] == 1 else shared_keys[1]
        return ops.reshape(x, (*x.shape[:-3], *heads, *x.shape[-2:]))

    return [split(queries), ops.move_axis(shared_keys[0], -1, -2), shared_values[0], *map(split, others)]


def _unrepeated(x: Value) -> tuple[Value, Shape] | None:
    """If `x` is [..., groups, 1, rows, columns] broadcast and merged: that, and how its heads split."""
    if x.op != "reshape" or (wide := x.node.inputs[0]).op != "broadcast" or wide.rank < 4:
        return None
    (narrow,) = wide.node.inputs
    *batch, groups, repeats, rows, columns = wide.shape
    merges_heads = x.shape == (*batch, groups * repeats, rows, columns)
    repeats_only_heads = narrow.shape[:-4] + narrow.shape[-2:] == (*batch, rows, columns)
    return (narrow, (groups, repeats)) if merges_heads and repeats_only_heads else None

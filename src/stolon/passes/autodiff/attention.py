"""The gradient of ordinary attention as one primitive, whose memory does not grow with the scores."""

from collections.abc import Sequence

from stolon.core.dims import Dim, product
from stolon.core.dtypes import F32
from stolon.ir import ops
from stolon.ir.graph import Node, Value
from stolon.ir.primitives.contractions import Steps, heads_inside
from stolon.passes.autodiff.rule import summed_to
from stolon.passes.simplify import permuted, reshaped

WHOLE_ROWS = range(16, 1025, 16)  # the lengths that fill vectors of every width


def fused_gradients(node: Node, g: Value, wanted: Sequence[bool]) -> list[Value] | None:
    """Of the queries, the keys and the values; or None for an attention that the primitive does not cover."""
    queries, keys, values, *others = node.inputs
    is_ordinary = (
        g.dtype == F32
        and not any(wanted[3:])
        and queries.shape[:-2] == g.shape[:-2]
        and all(isinstance(x.shape[-1], int) and x.shape[-1] in WHOLE_ROWS for x in (queries, values))
    )
    if not is_ordinary or (undone := _backwards(node.attrs["steps"], others)) is None:
        return None
    back, more = undone
    attrs = node.attrs | {"back": back, "nan_to_zero": True}  # as `nan_as_zero` does, and for its reason
    shared = keys.shape, values.shape  # several heads of queries may have one of these
    keys, values = (ops.broadcast_to(x, (*g.shape[:-2], *x.shape[-2:])) for x in (keys, values))
    whole = g.builder.emit("attention_gradient", queries, keys, values, g, *others, *more, **attrs)
    order, swap = heads_inside(g.rank), [*range(g.rank - 2), g.rank - 1, g.rank - 2]
    found: list[Value] = []
    start: Dim = 0
    for shape in (queries.shape, tuple(keys.shape[axis] for axis in swap), values.shape):
        part = reshaped(ops.sliced(whole, 0, start, product(shape)), tuple(shape[axis] for axis in order))
        found.append(permuted(part, [order.index(axis) for axis in range(g.rank)]))
        start = start + product(shape)
    return [found[0], *map(summed_to, (permuted(found[1], swap), found[2]), shared)]


def _backwards(steps: Steps, others: Sequence[Value]) -> tuple[Steps, list[Value]] | None:
    """The steps that take a gradient back, with their operands, if every slope is the same for any score."""
    back: Steps = ()
    more: list[Value] = []
    for step in steps:
        op, position, count = step
        operands, others = others[:count], others[count:]
        if op == "add" or step == ("sub", 0, 1):
            continue
        if op == "where" and position > 0:
            zero = reshaped(operands[0].builder.value(0, F32), (1,) * operands[0].rank)
            operands = [operands[0], zero]
        elif op != "mul" and step != ("div", 0, 1):
            return None
        back, more = (step, *back), [*operands, *more]
    return back, more

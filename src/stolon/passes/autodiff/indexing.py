"""Gradients of views, and of the primitives that move elements."""

from collections.abc import Sequence
from itertools import accumulate

from stolon.core.dims import Dim, Shape
from stolon.core.dtypes import I64
from stolon.ir import ops
from stolon.ir.graph import Node, Value
from stolon.passes.autodiff.reductions import product_of_others, without_zeros
from stolon.passes.autodiff.rule import (
    Gradient,
    Part,
    Rule,
    Scattered,
    by_operand,
    padded,
    summed_to,
    zeros_like,
)
from stolon.passes.autodiff.sums import total
from stolon.passes.simplify import permuted, reshaped


def _slice(g: Value, _: Value, x: Value, *, starts: Shape, sizes: Shape, steps: tuple[int, ...]) -> Gradient:
    found: Gradient = g
    shape = sizes
    for axis, (start, size, step) in enumerate(zip(starts, sizes, steps, strict=True)):
        if (start, size, step) == (0, x.shape[axis], 1):
            continue
        inner, shape = total([found], shape), ops.resized(shape, axis, x.shape[axis])
        if size == 0:
            return zeros_like(g, x.shape)
        if step == 1:
            found = Part(inner, axis, start)
        elif step == -1:
            found = Part(ops.flip(inner, axis), axis, start - size + 1)
        else:
            found = Scattered(inner, axis, (ops.iota(g.builder, size) * step + start,))
    return found


def _concat(node: Node, g: Value, _: Sequence[bool]) -> list[Value]:
    axis = node.attrs["axis"]
    sizes = [part.shape[axis] for part in node.inputs]
    starts = accumulate(sizes, initial=0)
    return [ops.sliced(g, axis, start, size) for start, size in zip(starts, sizes, strict=False)]


def _pad_by_inside(g: Value, _: Value, x: Value, fill: Value, *, pads: Sequence[tuple[Dim, Dim]]) -> Value:
    for axis, (low, _high) in enumerate(pads):
        g = ops.sliced(g, axis, low, x.shape[axis])
    return g


def _pad_by_fill(g: Value, _: Value, x: Value, fill: Value, *, pads: Sequence[tuple[Dim, Dim]]) -> Value:
    is_border = padded(zeros_like(x), pads, 1) > 0
    return ops.reduce(ops.where(is_border, g, 0), "add", range(g.rank), keepdims=False)


def _gather(g: Value, _: Value, x: Value, *indices: Value, axis: int) -> Gradient:
    known, extent = indices[0].array, x.shape[axis]
    if len(indices) == 1 and known is not None and known.size == 1 and isinstance(extent, int):
        position = known.item()
        if -extent <= position < extent:  # x[0], x[1]... then join like the parts of a split
            return Part(reshaped(g, ops.resized(x.shape, axis, 1)), axis, position % extent)
    return Scattered(g, axis, indices)


def _scatter(node: Node, g: Value, _: Sequence[bool]) -> list[Value]:
    y, x, updates, *indices = map(ops.widen, (node.output, *node.inputs))
    axis, combine = node.attrs["axis"], node.attrs["combine"]

    def picked(whole: Value) -> Value:
        return g.builder.emit("gather", whole, *indices, axis=axis)

    def merged(whole: Value, parts: Value, how: str | None) -> Value:
        return g.builder.emit("scatter", whole, parts, *indices, axis=axis, combine=how)

    if combine is None:
        return [merged(g, zeros_like(updates), None), picked(g)]
    if combine == "add":
        return [g, picked(g)]
    if combine == "mul":
        rest = merged(without_zeros(x), without_zeros(updates), "mul")
        zeros = merged(ops.cast(ops.equal(x, 0), I64), ops.cast(ops.equal(updates, 0), I64), "add")
        return [
            g * product_of_others(x, rest, zeros),
            picked(g) * product_of_others(updates, picked(rest), picked(zeros)),
        ]
    # The winners of a max or a min share evenly.
    stays, wins = (ops.cast(ops.equal(*pair), g.dtype) for pair in ((x, y), (updates, picked(y))))
    share = g / merged(stays, wins, "add")
    return [stays * share, wins * picked(share)]


RULES: dict[str, Rule] = {
    "reshape": by_operand(lambda g, y, x, shape: reshaped(g, x.shape)),
    "transpose": by_operand(lambda g, y, x, order: permuted(g, [order.index(i) for i in range(x.rank)])),
    "broadcast": by_operand(lambda g, y, x, shape: summed_to(g, x.shape)),
    "slice": by_operand(_slice),
    "concat": _concat,
    "pad": by_operand(_pad_by_inside, _pad_by_fill),
    "gather": by_operand(_gather),
    "scatter": _scatter,
}

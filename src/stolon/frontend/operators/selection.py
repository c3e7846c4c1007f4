"""Operators that sort, search or pivot. They run on the host, and most have sizes that depend on data."""

import math

from stolon.core.dims import product
from stolon.core.dtypes import F32, I64, is_float
from stolon.frontend.registry import operator
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.ir.primitive import expect
from stolon.ir.reading import read_dims


@operator("NonZero")
def nonzero(x: Value) -> Value:
    return x.builder.host("nonzero", [ops.widen(x)], [(I64, (x.rank, None))])[0]


@operator("Compress")
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    expect(condition.rank == 1, f"the condition must be a vector, got {condition}")
    if axis is None:
        x, axis = ops.reshape(x, [product(x.shape)]), 0
    return ops.gather(x, ops.squeeze(nonzero(condition), 0), axis=axis)


@operator("Unique")
def unique(x: Value, *, axis: int | None = None, sorted: int = 1) -> list[Value]:
    if axis is None:
        x, axis = ops.reshape(x, [product(x.shape)]), 0
    slices = ops.move_axis(ops.widen(x), axis, 0)
    types = [(I64, [None]), (I64, slices.shape[:1]), (I64, [None])]
    first, group, count = x.builder.host("unique", [slices], types, ascending=sorted)
    return [ops.gather(x, first, axis=axis), first, group, ops.reshape(count, first.shape)]


@operator("TopK")
def top_k(
    x: Value, k_input: Value | None = None, *, k: int = -1, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[Value]:
    """K is an attribute before opset 10. Any order will do if `sorted` is 0, so the result always is."""
    count = k if k_input is None else read_dims(ops.reshape(k_input, ()))[0]
    axis = ops.axis_of(axis, x.rank)
    x.builder.assume.require_at_most(0, count, "K is negative")
    x.builder.assume.require_at_most(count, x.shape[axis], "K is larger than the axis")
    wide, shape = ops.widen(x), (*x.shape[:axis], count, *x.shape[axis + 1 :])
    types = [(wide.dtype, shape), (I64, shape)]
    values, positions = x.builder.host("top_k", [wide], types, k=count, axis=axis, largest=largest)
    return [ops.cast(values, x.dtype), positions]


@operator("NonMaxSuppression")
def non_max_suppression(
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    overlap: Value | None = None,
    least_score: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    expect(scores.rank == 3, f"the scores must be [images, classes, boxes], got {scores}")
    boxes = ops.with_shape(boxes, (scores.shape[0], scores.shape[2], 4), "the boxes do not match the scores")
    a, b = ops.split(boxes, -1, (2, 2))
    low, high = (a - b * 0.5, a + b * 0.5) if center_point_box else (ops.minimum(a, b), ops.maximum(a, b))
    limits = [
        boxes.builder.constant(default, dtype) if given is None else ops.reshape(given, ())
        for given, default, dtype in ((most, 0, I64), (overlap, 0, F32), (least_score, math.nan, F32))
    ]  # no score is at or below NaN, not even minus infinity
    return boxes.builder.host("suppress_boxes", [low, high, scores, *limits], [(I64, (None, 3))])[0]


@operator("Det")
def determinant(x: Value) -> Value:
    expect(x.rank >= 2 and is_float(x.dtype), f"needs matrices of floats, got {x}")
    x.builder.assume.require_equal(x.shape[-2], x.shape[-1], "the matrices must be square")
    wide = ops.widen(x)
    return ops.cast(x.builder.host("determinant", [wide], [(wide.dtype, x.shape[:-2])])[0], x.dtype)

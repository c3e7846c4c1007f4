"""Operators that sort, search or pivot. Most have sizes that depend on data."""

import numpy as np

from stolon.core.dims import Dim, minimum, product
from stolon.core.dtypes import BOOL, I32, I64, is_float, is_native
from stolon.frontend.operators.indexing import gather_elements
from stolon.frontend.registry import operator
from stolon.ir import ops
from stolon.ir.graph import Operand, Value
from stolon.ir.primitive import expect
from stolon.ir.reading import read_count, read_dims

LONGEST_NARROW = 2**31 - 64  # along a longer axis, positions need 64 bits


@operator("NonZero")
def nonzero(x: Value) -> Value:
    """Counts first, so that the result is made at its exact size."""
    builder, size = x.builder, product(x.shape)
    mask = x if x.dtype == BOOL else ~ops.equal(x, 0)
    words = builder.emit("pack_bits", ops.reshape(mask, [size]))
    count = read_count(builder.emit("count_bits", words), size)
    if not x.rank:
        return ops.full(builder, (0, count), 0, I64)
    return builder.emit("locate_bits", words, count=count, shape=x.shape)


@operator("Compress")
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    expect(condition.rank == 1, f"the condition must be a vector, got {condition}")
    if axis is None:
        x, axis = ops.reshape(x, [product(x.shape)]), 0
    return ops.gather(x, _positions(condition), axis=axis)


@operator("Unique")
def unique(x: Value, *, axis: int | None = None, sorted: int = 1) -> list[Value]:
    """Sorts the slices, so that each group of equal ones is a run. All NaNs are one value, the largest."""
    if axis is None:
        x, axis = ops.reshape(x, [product(x.shape)]), 0
    builder, keys = x.builder, _keys(ops.move_axis(x, axis, 0), nan_above_infinity=True)
    length, width = keys.shape[0], product(keys.shape[1:])
    rows = ops.reshape(keys, (length, width))
    twins = builder.emit("earlier_equal", rows)  # spares the sort most repeats
    order = _positions(ops.equal(twins, ops.iota(builder, length)))
    left, places = ops.gather(rows, order), ops.iota(builder, order.shape[0])
    ranked = (
        _smallest(ops.squeeze(left, 1), order.shape[0]) if width == 1 else builder.emit("sort_rows", left)
    )
    order = ops.gather(order, ranked)
    rows = ops.gather(rows, order)
    differs = ~ops.equal(rows, ops.gather(rows, places - 1))
    is_first = ops.equal(places, 0) | ops.reduce(differs, "max", [1], keepdims=False)
    first = ops.gather(order, _positions(is_first))
    groups = ops.cumulate(ops.cast(is_first, I64), "add", 0) - 1
    (count,) = first.shape
    if not sorted:
        by_first = _smallest(first, count)
        first = ops.gather(first, by_first)
        groups = ops.gather(_summed(ops.iota(builder, count), by_first, count), groups)
    groups = ops.gather(_summed(groups, order, length), twins)
    return [ops.gather(x, first, axis=axis), first, groups, _summed(1, groups, count)]


@operator("TopK")
def top_k(
    x: Value, k_input: Value | None = None, *, k: int = -1, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[Value]:
    """K is an attribute before opset 10. Any order will do if `sorted` is 0, so the result always is."""
    count = k if k_input is None else read_dims(ops.reshape(k_input, ()))[0]
    axis = ops.axis_of(axis, x.rank)
    x.builder.assume.require_at_most(0, count, "K is negative")
    x.builder.assume.require_at_most(count, x.shape[axis], "K is larger than the axis")
    positions = _smallest(~_keys(x) if largest else _keys(x), count, axis)
    return [gather_elements(x, positions, axis=axis), positions]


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
    expect(is_float(boxes.dtype) and is_float(scores.dtype), f"needs floats, got {boxes} and {scores}")
    builder, (images, _, room) = boxes.builder, scores.shape
    builder.assume.require_at_most(room, LONGEST_NARROW, "there are too many boxes")
    boxes = ops.with_shape(ops.widen(boxes), (images, room, 4), "the boxes do not match the scores")
    a, b = ops.split(boxes, -1, (2, 2))
    low, high = (a - b * 0.5, a + b * 0.5) if center_point_box else (ops.minimum(a, b), ops.maximum(a, b))
    most, overlap = (
        builder.constant(0, dtype) if given is None else ops.cast(ops.reshape(given, ()), dtype)
        for given, dtype in ((most, I64), (overlap, boxes.dtype))
    )
    if most.array is not None:
        room = minimum(room, max(int(most.array), 0))
    keys = _keys(-scores, nan_above_infinity=True)
    if least_score is not None:
        is_candidate = scores > ops.cast(ops.reshape(least_score, ()), scores.dtype)
        keys = ops.where(is_candidate, keys, np.iinfo(keys.dtype).max)
    kept = builder.emit("suppress_boxes", keys, low, high, most, overlap, room=room)
    total = ops.reduce(ops.cast(ops.select(kept, 2, 0), I64), "add", (0, 1), keepdims=False)
    return builder.emit("list_boxes", kept, count=read_count(total, product(scores.shape[:2]) * room))


def _positions(mask: Value) -> Value:
    return ops.squeeze(nonzero(mask), 0)


def _summed(values: Operand, places: Value, size: Dim) -> Value:
    zeros = ops.full(places.builder, [size], 0, I64)
    return ops.scatter(zeros, ops.full(places.builder, places.shape, values, I64), places, combine="add")


def _smallest(keys: Value, k: Dim, axis: int = 0) -> Value:
    builder, length = keys.builder, keys.shape[axis]
    if k == 1:  # two reductions are quicker, whatever order the keys are in
        is_least = ops.equal(keys, ops.reduce(keys, "min", [axis]))
        return ops.reduce(
            ops.where(is_least, ops.iota(builder, length, axis, keys.rank), length), "min", [axis]
        )
    if keys.dtype == I32 and not builder.assume.at_most(length, LONGEST_NARROW, likely=True):
        keys = ops.cast(keys, I64)
    return builder.emit("smallest", keys, k=k, axis=axis)


def _keys(x: Value, *, nan_above_infinity: bool = False) -> Value:
    """Signed integers in the order of `x`. The two zeros are equal, and NaN ranks with infinity."""
    if not is_native(x.dtype):
        return x.builder.host("ranks", [x], [(I64, x.shape)])[0]
    x = ops.widen(x)
    dtype = I64 if x.dtype.itemsize == 8 else I32
    lowest = np.iinfo(dtype).min
    if not is_float(x.dtype):
        return ops.cast(x, dtype) ^ lowest if x.dtype.kind == "u" else ops.cast(x, dtype)
    bits, infinity = x.builder.emit("bitcast", x, dtype=dtype), int(np.array(np.inf, x.dtype).view(dtype))
    return ops.where(ops.equal(x, x), ops.where(bits < 0, lowest - bits, bits), infinity + nan_above_infinity)


@operator("Det")
def determinant(x: Value) -> Value:
    expect(x.rank >= 2 and is_float(x.dtype), f"needs matrices of floats, got {x}")
    x.builder.assume.require_equal(x.shape[-2], x.shape[-1], "the matrices must be square")
    wide = ops.widen(x)
    return ops.cast(x.builder.host("determinant", [wide], [(wide.dtype, x.shape[:-2])])[0], x.dtype)

"""Reading and writing elements by index, and masks made from positions."""

from collections.abc import Callable

from stolon.core.dtypes import BOOL, I64, OBJECT, is_float, is_integer
from stolon.core.limits import MOST_AXES
from stolon.frontend.registry import Context, operator
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.ir.primitive import expect
from stolon.ir.reading import read_dims


@operator("Gather")
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = ops.axis_of(axis, x.rank)
    known = indices.array
    if known is None or known.size != 1 or not is_integer(known.dtype):
        return ops.gather(x, indices, axis=axis)
    # One known index is a view: it copies nothing, and is checked before any kernel runs.
    index = int(known.item())
    picked = ops.narrow(x, axis, index + x.shape[axis] if index < 0 else index, 1)
    return ops.reshape(picked, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@operator("GatherElements")
def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return ops.gather(x, *_along_axis(x, indices, axis))


@operator("GatherND")
@operator("GatherND", domain="com.microsoft")
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    expect(0 <= batch_dims < min(x.rank, indices.rank), f"{x} and {indices} lack {batch_dims} batch axes")
    for size, other in zip(x.shape[:batch_dims], indices.shape, strict=False):
        x.builder.assume.require_equal(size, other, "the batch axes of the data and the indices differ")
    batch = [ops.iota(x.builder, indices.shape[axis], axis, indices.rank - 1) for axis in range(batch_dims)]
    coordinates = _coordinates(indices)
    expect(bool(coordinates), "an index needs at least one coordinate")
    return ops.gather(x, *batch, *coordinates)


@operator("Scatter", "ScatterElements")
def scatter_elements(
    x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    return _scatter(x, updates, _along_axis(x, indices, axis), reduction)


@operator("ScatterND")
def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    if coordinates := _coordinates(indices):
        return _scatter(x, updates, coordinates, reduction)
    whole = ops.full(x.builder, indices.shape[:-1], 0, I64)  # no coordinates address all of `x`
    return ops.squeeze(_scatter(ops.unsqueeze(x, 0), updates, [whole], reduction), 0)


def _along_axis(x: Value, indices: Value, axis: int) -> list[Value]:
    """An index for each axis of `x`: the one given on `axis`, and an element's own position on the rest."""
    expect(indices.rank == x.rank, f"the indices {indices} must have the rank of {x}")
    axis = ops.axis_of(axis, x.rank)
    return [indices if i == axis else ops.iota(x.builder, n, i, x.rank) for i, n in enumerate(indices.shape)]


def _coordinates(indices: Value) -> list[Value]:
    """Index tuples, which lie along the last axis, as one tensor for each coordinate."""
    expect(indices.rank > 0, "the indices must not be a scalar")
    count = indices.builder.assume.concrete(indices.shape[-1])
    expect(count <= MOST_AXES, f"the indices {indices} have more coordinates than a tensor has axes")
    return [ops.select(indices, -1, i) for i in range(count)]


def _scatter(x: Value, updates: Value, indices: list[Value], reduction: str) -> Value:
    expect(reduction in ("none", "add", "mul", "max", "min", "mean"), f"{reduction!r} is not a reduction")
    if reduction == "none":
        return ops.scatter(x, updates, *indices)
    expect(x.dtype != OBJECT, "strings cannot be reduced")
    if reduction == "mean":
        return _scatter_mean(x, updates, indices)
    if x.dtype == BOOL:
        reduction = {"add": "max", "mul": "min"}.get(reduction, reduction)
    return ops.scatter(x, updates, *indices, combine=reduction)


def _scatter_mean(x: Value, updates: Value, indices: list[Value]) -> Value:
    expect(is_float(x.dtype) or is_integer(x.dtype), f"{x} has no mean")
    first, more = (ops.full(x.builder, value.shape, 1, I64) for value in (x, updates))
    count = ops.scatter(first, more, *indices, combine="add")
    if is_float(x.dtype):
        total = ops.scatter(ops.widen(x), ops.widen(updates), *indices, combine="add")
        return ops.cast(total / ops.cast(count, total.dtype), x.dtype)

    def total_of(part: Callable[[Value], Value]) -> Value:
        return ops.scatter(ops.cast(part(x), I64), ops.cast(part(updates), I64), *indices, combine="add")

    def floor_divided(total: Value) -> Value:
        return total / count - ops.cast(ops.apply("rem", total, count) < 0, I64)

    if x.dtype.itemsize < 8:
        return ops.cast(floor_divided(total_of(lambda value: value)), x.dtype)
    # A sum of 64-bit integers may overflow, so their halves are summed apart and divided the long way.
    high = total_of(lambda value: ops.apply("shr", value, 32))
    low = total_of(lambda value: value & (2**32 - 1))
    quotient = floor_divided(high)
    return ops.cast(quotient * 2**32 + ((high - quotient * count) * 2**32 + low) / count, x.dtype)


@operator("TensorScatter")
def tensor_scatter(
    cache: Value, update: Value, offsets: Value | None = None, *, axis: int = -2, mode: str = "linear"
) -> Value:
    axis = ops.axis_of(axis, cache.rank)
    expect(axis > 0 and update.rank == cache.rank, f"cannot write {update} along axis {axis} of {cache}")
    expect(mode in ("linear", "circular"), f"the mode is linear or circular, not {mode!r}")
    cache.builder.assume.require_at_most(
        update.shape[axis], cache.shape[axis], "the update is longer than the cache"
    )
    leading = [ops.iota(cache.builder, cache.shape[i], i, axis + 1) for i in range(axis)]
    position = ops.iota(cache.builder, update.shape[axis], axis, axis + 1)
    if offsets is not None:
        position = position + ops.reshape(offsets, leading[0].shape)
    if mode == "circular":
        position = ops.apply("rem", position, cache.shape[axis])
    return ops.scatter(cache, update, *leading, position)


@operator("ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    expect({batch_axis, time_axis} == {0, 1} and x.rank >= 2, "batch and time must be the first two axes")
    batch, time = (ops.iota(x.builder, x.shape[axis], axis, 2) for axis in (batch_axis, time_axis))
    lengths = ops.reshape(lengths, batch.shape)
    source = ops.where(time < lengths, lengths - 1 - time, time)
    return ops.gather(x, *((source, batch) if time_axis == 0 else (batch, source)))


@operator("Trilu")
@operator("Trilu", domain="com.microsoft")
def trilu(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    expect(x.rank >= 2, f"needs matrices, got {x}")
    row, column = (ops.iota(x.builder, x.shape[axis], axis, 2) for axis in (-2, -1))
    diagonal = 0 if k is None else ops.reshape(k, ())
    return ops.where(column - row >= diagonal if upper else column - row <= diagonal, x, 0)


@operator("OneHot")
def one_hot(context: Context, indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    (size,) = read_dims(ops.cast(ops.reshape(depth, ()), I64))
    off, on = ops.split(ops.reshape(values, (2,)), 0, (1, 1))
    hot = ops.unsqueeze(ops.cast(indices, I64), axis)
    if context.opset >= 11:  # until then, a negative index was merely out of range
        hot = ops.where(hot < 0, hot + size, hot)
    return ops.where(ops.equal(hot, ops.iota(context.builder, size, axis, hot.rank)), on, off)

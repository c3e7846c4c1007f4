"""Pools: over sliding windows, and over whole images."""

from collections.abc import Sequence
from typing import Any

from stolon.core import dims
from stolon.core.dims import product
from stolon.core.dtypes import I64, limits
from stolon.frontend.operators.reductions import lp_norm, lp_power, lp_root
from stolon.frontend.operators.sliding import read_window, tap_coordinates
from stolon.frontend.registry import Context, operator
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.ir.primitive import expect
from stolon.ir.reading import read_dims
from stolon.ir.window import Window


@operator("MaxPool")
def max_pool(
    context: Context, x: Value, *, ceil_mode: int = 0, storage_order: int = 0, **geometry: Any
) -> Sequence[Value]:
    window = _windows(x, ceil_mode, geometry)[1]
    y = ops.pool(x, "max", window)
    return [y] if context.output_count == 1 else [y, _where_found(x, y, window, bool(storage_order))]


@operator("AveragePool")
def average_pool(x: Value, *, ceil_mode: int = 0, count_include_pad: int = 0, **geometry: Any) -> Value:
    declared, window = _windows(x, ceil_mode, geometry)
    total = ops.pool(ops.widen(x), "add", window)
    count = x.builder.value(1, total.dtype)
    for axis, taps in enumerate(tap_coordinates(x.builder, window, total.shape[2:])):
        # What ceil_mode adds at the far end is never counted, even where the declared padding is.
        low, high = declared.pads[axis] if count_include_pad else (0, 0)
        if (low, high) == window.pads[axis]:
            count = count * window.sizes[axis]
        else:
            counted = ops.cast((taps >= -low) & (taps < x.shape[2 + axis] + high), total.dtype)
            count = count * ops.reduce(counted, "add", range(x.rank - 2), keepdims=False)
    return ops.cast(total / ops.maximum(count, 1), x.dtype)


@operator("LpPool")
def lp_pool(x: Value, *, ceil_mode: int = 0, p: float = 2, **geometry: Any) -> Value:
    window = _windows(x, ceil_mode, geometry)[1]
    return lp_root(ops.pool(lp_power(x, p), "add", window), p)


@operator("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return ops.mean(x, range(2, x.rank))


@operator("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return ops.reduce(x, "max", range(2, x.rank))


@operator("GlobalLpPool")
def global_lp_pool(x: Value, *, p: float = 2) -> Value:
    return lp_norm(x, p, range(2, x.rank))


@operator("MaxUnpool", since=9)
def max_unpool(x: Value, indices: Value, output_shape: Value | None = None, **geometry: Any) -> Value:
    window = read_window(x.shape[2:], **geometry)
    axes = zip(x.shape[2:], window.strides, window.sizes, window.pads, strict=True)
    extents = [(count - 1) * stride + size - low - high for count, stride, size, (low, high) in axes]
    shape = [*x.shape[:2], *extents] if output_shape is None else read_dims(output_shape)
    expect(len(shape) == x.rank, f"output_shape must have {x.rank} elements")
    return ops.reshape(ops.scatter(ops.full(x.builder, [product(shape)], 0, x.dtype), x, indices), shape)


def _windows(x: Value, ceil_mode: int, geometry: dict[str, Any]) -> tuple[Window, Window]:
    """The window as it is declared, and with the further padding that stands for `ceil_mode`."""
    window = read_window(x.shape[2:], **geometry)
    if not ceil_mode or geometry.get("auto_pad", "").startswith("SAME"):
        return window, window
    # A last window may hang over the end, provided that it starts before the padding does.
    axes = zip(window.pads, window.strides, window.spans, strict=True)
    pads = tuple((low, dims.minimum(high + stride - 1, span - 1)) for (low, high), stride, span in axes)
    return window, window._replace(pads=pads)


def _where_found(x: Value, y: Value, window: Window, column_major: bool) -> Value:
    """The flat index in `x` of each window's first maximum."""
    builder, extents = x.builder, x.shape[2:]
    coordinates, inside, flat = [], builder.constant(True), builder.constant(0, I64)
    for extent, taps in zip(extents, tap_coordinates(builder, window, y.shape[2:]), strict=True):
        coordinates.append(ops.clip(taps, 0, extent - 1))
        inside = inside & ops.equal(taps, coordinates[-1])
        flat = flat * extent + taps
    covered = ops.gather(x, *coordinates, axis=2)
    tap_axes = range(2, x.rank)
    is_maximum = ops.equal(covered, ops.unsqueeze(y, *tap_axes)) | ops.is_nan(covered)
    first = ops.reduce(ops.where(is_maximum & inside, flat, limits(I64)[1]), "min", tap_axes, keepdims=False)
    if column_major:
        rest, first = first, builder.constant(0, I64)
        for extent in reversed(extents):
            rest, first = rest / extent, first * extent + ops.apply("rem", rest, extent)
    image = ops.iota(builder, x.shape[0], 0, x.rank) * x.shape[1] + ops.iota(builder, x.shape[1], 1, x.rank)
    return image * product(extents) + first

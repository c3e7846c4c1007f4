"""Convolutions: plain, causal and deformable, and the fold of columns into an image."""

import math
from collections.abc import Sequence
from typing import Any

from stolon.frontend.operators.interpolation import interpolate
from stolon.frontend.operators.sliding import per_channel, read_window, tap_coordinates
from stolon.frontend.registry import checked, operator
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.ir.primitive import expect
from stolon.ir.reading import read_dims, read_ints
from stolon.ir.window import Window


@operator("Conv")
def conv(x: Value, weights: Value, bias: Value | None = None, *, group: int = 1, **geometry: Any) -> Value:
    window = conv_window(x, weights, **geometry)
    return ops.cast(biased(ops.conv(ops.widen(x), ops.widen(weights), window, group), bias), x.dtype)


@operator("CausalConvWithState", since=27)
def causal_conv_with_state(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    past: Value | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> Sequence[Value]:
    expect(x.rank == 3, f"the input must be [batch, channels, length], got {x}")
    expect(activation in ("none", "silu", "swish"), f"the activation cannot be {activation!r}")
    window = conv_window(x, weights, dilations=[dilation])
    channels, history = x.builder.assume.concrete(weights.shape[0]), window.spans[0] - 1
    if past is None:
        whole = ops.pad(x, [(0, 0), (0, 0), (history, 0)])
    else:
        whole = ops.concat([ops.with_shape(past, (*x.shape[:2], history), "the state does not fit"), x], 2)
    y = biased(ops.conv(ops.widen(whole), ops.widen(weights), window, channels), bias)
    if activation != "none":
        y = y * ops.apply("sigmoid", y)
    return ops.cast(y, x.dtype), ops.narrow(whole, 2, x.shape[2], history)


@operator("DeformConv", since=19)
def deform_conv(
    x: Value,
    weights: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    **geometry: Any,
) -> Value:
    """Samples every tap into a channel of its own, which leaves a pointwise convolution."""
    expect(offset_group > 0, f"offset_group must be positive, got {offset_group}")
    window = conv_window(x, weights, **geometry)
    builder, (batch, channels, *extents) = x.builder, x.shape
    rank, taps, positions = len(extents), math.prod(window.sizes), window.positions(x.shape[2:])
    samples = (batch, offset_group, *window.sizes, *positions)

    offsets = ops.with_shape(
        offsets, (batch, offset_group * taps * rank, *positions), "the offsets do not fit"
    )
    offsets = ops.reshape(ops.widen(offsets), (batch, offset_group * taps, rank, *positions))
    coordinates = [
        ops.reshape(ops.narrow(offsets, 2, axis, 1), samples) + ops.cast(undeformed, offsets.dtype)
        for axis, undeformed in enumerate(tap_coordinates(builder, window, positions))
    ]
    images = ops.reshape(ops.widen(x), (batch, offset_group, channels // offset_group, *extents))
    which = [ops.iota(builder, size, axis, len(samples)) for axis, size in enumerate(samples[:2])]
    columns = interpolate(ops.move_axis(images, 2, -1), which, coordinates, "linear", "zeros")
    if mask is not None:
        mask = ops.with_shape(mask, (batch, offset_group * taps, *positions), "the mask does not fit")
        columns = columns * ops.reshape(ops.widen(mask), (*samples, 1))

    columns = ops.reshape(ops.move_axis(columns, -1, 2), (batch, channels * taps, *positions))
    weights = ops.reshape(ops.widen(weights), (weights.shape[0], weights.shape[1] * taps, *(1,) * rank))
    y = ops.conv(columns, weights, read_window(positions, (1,) * rank), group)
    return ops.cast(biased(y, bias), x.dtype)


@operator("Col2Im", since=18)
def col2im(columns: Value, image_shape: Value, block_shape: Value, **geometry: Any) -> Value:
    expect(columns.rank == 3, f"the input must be [batch, channels * taps, blocks], got {columns}")
    extents = tuple(read_dims(image_shape))
    window = read_window(extents, read_ints(block_shape), **geometry)
    positions = window.positions(extents)
    leading = (columns.shape[0], columns.shape[1] // math.prod(window.sizes))
    blocks = ops.reshape(ops.widen(columns), (*leading, *window.sizes, *positions))
    # The padding catches the taps that fall outside the image, and is then cut away.
    padded = [low + extent + high for extent, (low, high) in zip(extents, window.pads, strict=True)]
    places = tap_coordinates(columns.builder, window._replace(pads=((0, 0),) * len(extents)), positions)
    image = ops.full(columns.builder, (*leading, *padded), 0, blocks.dtype)
    image = ops.scatter(image, blocks, *places, axis=2, combine="add")
    for axis, (extent, (low, _)) in enumerate(zip(extents, window.pads, strict=True), 2):
        image = ops.narrow(image, axis, low, extent)
    return ops.cast(image, columns.dtype)


@checked
def conv_window(x: Value, weights: Value, *, kernel_shape: tuple[int, ...] = (), **geometry: Any) -> Window:
    sizes = tuple(weights.builder.assume.concrete(size) for size in weights.shape[2:])
    expect(kernel_shape in ((), sizes), f"kernel_shape {list(kernel_shape)} does not fit {weights}")
    return read_window(x.shape[2:], sizes, **geometry)


def biased(y: Value, bias: Value | None) -> Value:
    return y if bias is None else y + per_channel(ops.widen(bias), y, "the bias")

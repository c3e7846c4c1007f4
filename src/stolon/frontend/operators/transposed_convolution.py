"""Transposed convolution, as an ordinary one.

Along an axis of stride s, the output at q * s + r depends only on the inputs up to q and on the taps
r, r + s, r + 2s... Each *phase* r is therefore a convolution of stride 1. One convolution computes all
phases as separate filters, and views interleave them.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from stolon.core import dims
from stolon.core.dims import Dim, ceil_div
from stolon.frontend.operators.convolution import biased, conv_window
from stolon.frontend.registry import operator
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.ir.primitive import expect
from stolon.ir.window import Window

MOST_GROWTH = 1 << 16  # of the weights, as they are split into phases


@operator("ConvTranspose")
def conv_transpose(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    group: int = 1,
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    **geometry: Any,
) -> Value:
    declared = conv_window(x, weights, auto_pad=auto_pad, **geometry)
    rank, strides = x.rank - 2, declared.strides
    weights = ops.reshape(weights, [x.builder.assume.concrete(size) for size in weights.shape])
    expect(group > 0 and weights.shape[0] % group == 0, f"cannot split {weights} into {group} groups")
    expect(len(output_padding) in (0, rank), f"output_padding must have {rank} elements")
    expect(len(output_shape) in (0, rank, x.rank), f"output_shape must have {rank} elements")
    _check_spread(declared)
    kept = _kept(x, declared, auto_pad, output_padding or (0,) * rank, output_shape[-rank:])

    filters = _phase_filters(ops.widen(weights), declared, group)
    dilations = [gap if stride == 1 else 1 for gap, stride in zip(declared.dilations, strides, strict=True)]
    window = conv_window(x, filters, dilations=dilations)
    # Pad just enough to reach the part that is kept.
    pads, starts = [], []
    for extent, span, stride, (start, size) in zip(x.shape[2:], window.spans, strides, kept, strict=True):
        skipped = dims.minimum(start // stride, span - 1)
        pads.append((span - 1 - skipped, dims.maximum(ceil_div(start + size, stride) - extent, 0)))
        starts.append(start - skipped * stride)

    if bias is not None:
        bias = ops.with_shape(
            bias, [group * weights.shape[1]], "the bias must have one element for each channel"
        )
        repeated = [ops.reshape(bias, (group, weights.shape[1]))] * math.prod(strides)
        bias = ops.reshape(ops.concat(repeated, 1), filters.shape[:1])
    phases = biased(ops.conv(ops.widen(x), filters, window._replace(pads=tuple(pads)), group), bias)
    y = _interleaved(ops.cast(phases, x.dtype), strides, group)
    for axis, (start, (_, size)) in enumerate(zip(starts, kept, strict=True), 2):
        y = ops.narrow(y, axis, start, size)
    return y


def _check_spread(window: Window) -> None:
    """Strides and dilations fill the weights with zeros, so absurd ones would take absurd memory."""
    axes = zip(window.sizes, window.strides, window.dilations, strict=True)
    growth = math.prod(gap + stride // size for size, stride, gap in axes if stride > 1)
    expect(
        growth <= MOST_GROWTH,
        f"the strides {list(window.strides)} or the dilations {list(window.dilations)} are too large",
    )


def _kept(
    x: Value, window: Window, auto_pad: str, output_padding: Sequence[int], output_shape: Sequence[int]
) -> list[tuple[Dim, Dim]]:
    """For each spatial axis, the start and the size of the output within the uncropped result."""
    kept: list[tuple[Dim, Dim]] = []
    for axis, extent in enumerate(x.shape[2:]):
        stride = window.strides[axis]
        whole = (extent - 1) * stride + window.spans[axis] + output_padding[axis]
        if output_shape or auto_pad.startswith("SAME"):
            size = output_shape[axis] if output_shape else extent * stride
            surplus = max(x.builder.assume.concrete(whole - size), 0)
            kept.append(((surplus + (auto_pad != "SAME_UPPER")) // 2, size))
        else:
            low, high = window.pads[axis]
            kept.append((low, whole - low - high))
    return kept


def _phase_filters(weights: Value, window: Window, groups: int) -> Value:
    """`[channels, filters, *taps]` as `[groups * phases * filters, channels / groups, *taps of a phase]`."""
    channels, filters = weights.shape[0] // groups, weights.shape[1]
    split: list[Dim] = []
    for axis, (stride, gap, span) in enumerate(
        zip(window.strides, window.dilations, window.spans, strict=True), 2
    ):
        if stride > 1:
            spread = _zero_filled(ops.unsqueeze(weights, axis + 1), axis + 1, gap)
            weights = ops.reshape(spread, ops.resized(weights.shape, axis, span + gap - 1))
            weights = _zero_filled(ops.narrow(weights, axis, 0, span), axis, ceil_div(span, stride) * stride)
        split += [weights.shape[axis] // stride, stride]
    weights = ops.reshape(weights, (groups, channels, filters, *split))
    tap_axes, phase_axes = range(3, weights.rank, 2), range(4, weights.rank, 2)
    for axis in tap_axes:
        weights = ops.flip(weights, axis)
    weights = ops.transpose(weights, (0, *phase_axes, 2, 1, *tap_axes))
    return ops.reshape(weights, (groups * math.prod(window.strides) * filters, channels, *split[::2]))


def _zero_filled(x: Value, axis: int, size: Dim) -> Value:
    """`x`, lengthened to `size`. Unlike a pad, a join of constants folds however large they are."""
    missing = ops.resized(x.shape, axis, size - x.shape[axis])
    zeros = np.zeros([x.builder.assume.concrete(extent) for extent in missing], x.dtype)
    return ops.concat([x, x.builder.constant(zeros)], axis)


def _interleaved(phases: Value, strides: Sequence[int], groups: int) -> Value:
    batch, channels, *extents = phases.shape
    rank, filters = len(strides), channels // (groups * math.prod(strides))
    y = ops.reshape(phases, (batch, groups, *strides, filters, *extents))
    y = ops.transpose(y, (0, 1, 2 + rank, *(i for axis in range(rank) for i in (3 + rank + axis, 2 + axis))))
    return ops.reshape(y, (batch, groups * filters, *(n * s for n, s in zip(extents, strides, strict=True))))

"""Keeps matmuls and convolutions off slow paths: subnormal numbers, and tiles with one lane in use."""

import numpy as np

from stolon.core.dtypes import F32, Array
from stolon.ir import ops
from stolon.ir.graph import Node, Value
from stolon.passes.rewrite import Rewriter

FEWEST_CHANNELS = 16
NEGLIGIBLE, ORDINARY = 2.0**-100, 2.0**-30


def sum_single_columns(new: Rewriter, node: Node, matrix: Value, column: Value) -> Value | None:
    """A matrix times a vector is a reduction, whose lanes run along the depth."""
    if node.output.dtype != F32 or node.output.shape[-1] != 1:
        return None
    return ops.reduce(matrix * ops.move_axis(column, -1, -2), "add", [-1])


def sum_single_filters(new: Rewriter, node: Node, x: Value, weights: Value) -> Value | None:
    """One filter is a depthwise convolution, summed over the channels."""
    if node.output.dtype != F32 or node.output.shape[1] != 1:
        return None
    if not isinstance(channels := weights.shape[1], int) or channels < FEWEST_CHANNELS:
        return None
    return ops.reduce(ops.conv(x, ops.move_axis(weights, 1, 0), node.attrs["window"], channels), "add", [1])


def zero_negligible_biases(new: Rewriter, node: Node, result: Value, bias: Value) -> Value | None:
    """A channel that weight decay killed keeps a tiny bias, and all that follows it runs very slowly."""
    if result.op not in ("dot", "conv") or bias.array is None or (tiny := _negligible(bias.array)) is None:
        return None
    return result + new.builder.constant(np.where(tiny, 0, bias.array), F32)


def lift_negligible_taps(new: Rewriter, node: Node, x: Value, weights: Value) -> Value | None:
    """Those of a depthwise convolution. Unlike zero, a small weight keeps an infinity infinite."""
    if weights.shape[1] != 1 or (taps := weights.array) is None or (tiny := _negligible(taps)) is None:
        return None
    lifted = new.builder.constant(np.where(tiny, np.copysign(NEGLIGIBLE, taps), taps), F32)
    return ops.conv(x, lifted, **node.attrs)


def _negligible(weights: Array) -> Array | None:
    """Those that an activation or a product makes subnormal, if there are any beside ordinary ones."""
    if weights.dtype != F32:
        return None
    tiny = (weights != 0) & (np.abs(weights) < NEGLIGIBLE)
    return tiny if tiny.any() and np.abs(weights).max() > ORDINARY else None

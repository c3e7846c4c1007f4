"""Keeps matmuls and convolutions off slow paths: subnormal numbers, and tiles with one lane in use."""

import numpy as np

from stolon.core.dtypes import F32
from stolon.ir import ops
from stolon.ir.graph import Node, Value
from stolon.passes.rewrite import Rewriter

FEWEST_CHANNELS = 16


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


def zero_subnormal_biases(new: Rewriter, node: Node, result: Value, bias: Value) -> Value | None:
    """A channel that weight decay killed keeps a subnormal bias, and all that follows it runs very slowly.

    Only a matmul's or a convolution's bias is touched, and only if others are of ordinary size. No sum
    moves by 2**-126.
    """
    if result.dtype != F32 or result.op not in ("dot", "conv") or bias.array is None:
        return None
    sizes = np.abs(bias.array)
    subnormal = (sizes > 0) & (sizes < 2.0**-126)
    if not subnormal.any() or not sizes.max() > 2.0**-30:
        return None
    return result + new.builder.constant(np.where(subnormal, 0, bias.array), F32)

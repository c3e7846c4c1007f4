"""Products with a single column, which would fill one lane of each vector in a register tile."""

from stolon.core.dtypes import F32
from stolon.ir import ops
from stolon.ir.graph import Node, Value
from stolon.passes.rewrite import Rewriter

FEWEST_CHANNELS = 16


def sum_single_columns(new: Rewriter, node: Node) -> Value | None:
    """A matrix times a vector is a reduction, whose lanes run along the depth."""
    if node.op != "dot" or node.output.dtype != F32 or node.output.shape[-1] != 1:
        return None
    matrix, column = new.operands(node)
    return ops.reduce(matrix * ops.move_axis(column, -1, -2), "add", [-1])


def sum_single_filters(new: Rewriter, node: Node) -> Value | None:
    """One filter is a depthwise convolution, summed over the channels."""
    if node.op != "conv" or node.output.dtype != F32 or node.output.shape[1] != 1:
        return None
    x, weights = new.operands(node)
    if not isinstance(channels := weights.shape[1], int) or channels < FEWEST_CHANNELS:
        return None
    return ops.reduce(ops.conv(x, ops.move_axis(weights, 1, 0), node.attrs["window"], channels), "add", [1])

"""Keeps dead channels out of the processor's slow path."""

import numpy as np

from stolon.core.dtypes import F32
from stolon.ir.graph import Node, Value
from stolon.passes.rewrite import Rewriter


def zero_subnormal_biases(new: Rewriter, node: Node) -> Value | None:
    """A channel that weight decay killed keeps a subnormal bias, and all that follows it runs very slowly.

    Only a product's bias is touched, and only if others are of ordinary size. No sum moves by 2**-126.
    """
    if node.op != "add" or node.output.dtype != F32:
        return None
    product, bias = new.operands(node)
    if product.op not in ("dot", "conv") or bias.array is None:
        return None
    sizes = np.abs(bias.array)
    subnormal = (sizes > 0) & (sizes < 2.0**-126)
    if not subnormal.any() or not sizes.max() > 2.0**-30:
        return None
    return product + new.builder.constant(np.where(subnormal, 0, bias.array), F32)

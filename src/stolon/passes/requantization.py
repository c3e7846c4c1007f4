"""From an integer matmul's sums to the next layer's bytes, in a few instructions.

The QDQ form spells that as a dequantisation, a bias, perhaps a residual that is quantised in its turn, and a
division. All of it is linear in integers, so the constants are multiplied out when compiling, in float64.
"""

from typing import NamedTuple

import numpy as np

from stolon.core.dtypes import F32, F64, I32, Array, limits
from stolon.ir import ops
from stolon.ir.graph import Node, Value
from stolon.ir.quantized import BYTES
from stolon.passes.rewrite import Rewriter, scalar

ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
LARGEST_FACTOR = 2.0**60  # times an int32, it is far from infinite
DEEPEST = 16


class _Linear(NamedTuple):
    """`offset` plus each term's whole numbers times their factor."""

    terms: list[tuple[Value, Array]]
    offset: Array
    has_sums: bool = False  # of a contraction. Without those, the model's own roundings are kept

    def times(self, factor: Array) -> "_Linear":
        return _Linear([(x, own * factor) for x, own in self.terms], self.offset * factor, self.has_sums)

    def plus(self, other: "_Linear") -> "_Linear":
        return _Linear(self.terms + other.terms, self.offset + other.offset, self.has_sums or other.has_sums)


def multiply_out_scales(new: Rewriter, node: Node, _: Value) -> Value | None:
    with np.errstate(all="ignore"):
        found = _quantized(new, node, DEEPEST)
    if found is None:
        return None
    steps, zero = found
    level = new.builder.emit("bitcast", steps + ROUNDER, dtype=I32)
    return ops.cast(level + zero if zero else level, node.output.dtype)


def _quantized(new: Rewriter, cast: Node, depth: int) -> tuple[Value, int] | None:
    """For a cast of `round(steps) + zero` to bytes: the steps, clipped to what fits, and the zero point."""
    (level,), zero = cast.inputs, 0.0
    if cast.output.dtype not in BYTES or level.dtype != F32:
        return None
    if level.op == "add" and (number := scalar(level.node.inputs[1])) is not None:
        level, zero = level.node.inputs[0], number
    low, high = (limit - zero for limit in limits(cast.output.dtype))
    if level.op != "round" or not (zero.is_integer() and low <= 0 <= high):
        return None
    (steps,), scale = level.node.inputs, 1.0
    if steps.op == "div" and (number := scalar(steps.node.inputs[1])) and number > 0:
        steps, scale = steps.node.inputs[0], number
    while steps.op in ("min", "max") and (number := scalar(steps.node.inputs[1])) is not None:
        if not np.isfinite(number / scale):
            return None
        bound = min(max(number / scale, low), high)
        low, high = (bound, high) if steps.op == "max" else (low, bound)
        steps = steps.node.inputs[0]
    linear = _linear(new, steps, depth)
    if linear is None or not linear.has_sums:
        return None
    terms, offset, _ = linear.times(np.array(1 / scale))
    if not all(np.all(abs(x) < LARGEST_FACTOR) for x in (offset, *(factor for _, factor in terms))):
        return None
    total, *others = (x * new.builder.constant(factor, F32) for x, factor in terms)
    total = sum(others, total + new.builder.constant(offset, F32) if offset.any() else total)
    return ops.broadcast_to(ops.clip(total, low, high), level.shape), int(zero)


def _linear(new: Rewriter, value: Value, depth: int) -> _Linear | None:
    if value.array is not None:
        return _Linear([], value.array.astype(F64))
    if value.op == "cast" and value.node.inputs[0].dtype == I32:
        return _whole_numbers(new, value.node.inputs[0], depth)
    if value.op not in ("add", "mul") or not depth:
        return None
    a, b = (_linear(new, x, depth - 1) for x in value.node.inputs)
    if a is None or b is None:
        return None
    return a.plus(b) if value.op == "add" else None if b.terms else a.times(b.offset)


def _whole_numbers(new: Rewriter, value: Value, depth: int) -> _Linear:
    """Bytes that nothing else reads are never made: their rounded steps stay floats."""
    wide, one, offset = value, np.array(1.0), np.array(0.0)
    if value.op == "sub" and (zero := scalar(value.node.inputs[1])) is not None:
        wide, offset = value.node.inputs[0], offset - zero
    if wide.op == "cast" and (narrow := wide.node.inputs[0]).dtype in BYTES:
        is_private = narrow.op == "cast" and new.is_private(narrow) and new.is_private(wide)
        if is_private and depth and (found := _quantized(new, narrow.node, depth - 1)):
            return _Linear([(ops.apply("round", found[0]), one)], offset + found[1], has_sums=True)
        return _Linear([(ops.cast(new[wide], F32), one)], offset)
    source = value
    while source.op in ("add", "sub"):
        source = source.node.inputs[0]
    return _Linear([(ops.cast(new[value], F32), one)], np.array(0.0), source.op in ("dot", "conv"))

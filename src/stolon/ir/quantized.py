"""Matmuls and convolutions of bytes that have zero points.

Subtracting a zero point first would leave nine bits. So the bytes are multiplied as they are, and the zero
points are taken out of the result, by elementwise work that fuses into the kernel. int32 wraps, so the
result is exact whenever it fits.
"""

import math

from stolon.core.dtypes import F32, I8, I32, U8
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.ir.primitive import expect
from stolon.ir.primitives import packed
from stolon.ir.window import Window
from stolon.storage.pieces import SMALL_BYTES

BYTES = (I8, U8)
SMALLEST_NORMAL = 2.0**-126


def is_zero(x: Value) -> bool:
    return x.array is not None and not x.array.any()


def centred(x: Value, zero: Value) -> Value:
    """`x - zero`, as int32."""
    return ops.cast(x, I32) if is_zero(zero) else ops.cast(x, I32) - ops.cast(zero, I32)


def dequantize(x: Value, scale: Value, zero: Value) -> Value:
    """`(x - zero) * scale` of bytes, as one node that is not folded."""
    return x.builder.emit("dequantize", x, *(x.builder.conform(p, x.shape) for p in (scale, zero)))


def matmul(a: Value, a_zero: Value, b: Value, b_zero: Value) -> Value:
    """`(a - a_zero) @ (b - b_zero)` of matrices. The zero points may vary, but not along the summed axis."""
    expect(a.dtype in BYTES and b.dtype in BYTES, f"needs 8-bit integers, got {a} and {b}")
    y = ops.matmul(a, b)
    if not is_zero(a_zero):
        y = y - ops.cast(a_zero, I32) * ops.reduce(centred(b, b_zero), "add", [-2])
    if not is_zero(b_zero):
        y = y - ops.cast(b_zero, I32) * ops.reduce(ops.cast(a, I32), "add", [-1])
    return y


def conv(x: Value, x_zero: Value, weights: Value, w_zero: Value, window: Window, groups: int) -> Value:
    """The convolution of `x - x_zero`, a scalar, with `weights - w_zero`, which may vary by filter."""
    expect(x.dtype in BYTES and weights.dtype in BYTES, f"needs 8-bit integers, got {x} and {weights}")
    if not is_zero(x_zero):
        x = ops.pad(x, [(0, 0), (0, 0), *window.pads], x_zero)
        window = window._replace(pads=((0, 0),) * len(window.pads))
    y = ops.conv(x, weights, window, groups)
    if not is_zero(x_zero):
        totals = ops.reduce(centred(weights, w_zero), "add", range(1, weights.rank))
        y = y - ops.cast(x_zero, I32) * ops.move_axis(totals, 0, 1)
    if not is_zero(w_zero):
        y = y - by_filter(ops.cast(w_zero, I32), weights) * _window_sums(x, weights, window, groups)
    return y


def packed_matmul(
    x: Value, levels: Value, scales: Value, zeros: Value, bits: int, may_round: bool
) -> Value | None:
    """The primitive `packed_dot`, if it takes these operands. The zero points may be bytes."""
    if any(constant.array is None for constant in (levels, scales, zeros)) or levels.dtype != U8:
        return None
    if bits not in packed.BITS or levels.shape[-1] * 8 // bits not in packed.BLOCKS or x.dtype != F32:
        return None
    if zeros.array is not None and (zeros.array == (first := zeros.array.flat[0])).all():
        zeros = x.builder.constant([[first]], F32)
    scales, zeros = ops.cast(scales, F32), ops.cast(zeros, F32)
    return x.builder.emit("packed_dot", x, levels, scales, zeros, bits=bits, may_round=may_round)


def unpack(x: Value, bits: int) -> Value:
    """The fields of each byte along the last axis, low bits first."""
    expect(x.dtype == U8 and x.rank > 0, f"packed values must be bytes, got {x}")
    expect(bits in packed.BITS, f"values of {bits} bits are not supported, only of 2, 4 or 8")
    if bits == 8:
        return x
    # Stacked rather than broadcast: a constant folds only if it is no larger than its operands together.
    fields = [ops.apply("shr", x, shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return ops.reshape(ops.stack(fields, -1), (*x.shape[:-1], x.shape[-1] * len(fields)))


def gather_levels(table: Value, index: Value, *, axis: int) -> Value:
    """A gather of bytes. A large constant is stored in the fewest bits that hold it."""
    array = table.array
    if array is not None and array.dtype in BYTES and array.nbytes >= SMALL_BYTES and axis < table.rank - 1:
        (low, bits), length = packed.fewest_bits(array), math.prod(array.shape[axis + 1 :])
        if bits < 8 and length * bits % 8 == 0:
            levels = packed.packed_levels(array.reshape(-1, 1, length), low, bits)
            stored = table.builder.constant(levels.reshape(*array.shape[: axis + 1], -1))
            rows = ops.cast(unpack(ops.gather(stored, index, axis=axis), bits), table.dtype) + low
            return ops.reshape(rows, (*rows.shape[:-1], *table.shape[axis + 1 :]))
    return ops.gather(table, index, axis=axis)


def scaled(total: Value, a_scale: Value, b_scale: Value) -> Value:
    """An int32 result as floats. The scales are joined first, unless that gives a subnormal number."""
    total, joint = ops.cast(total, F32), a_scale * b_scale
    loses_digits = abs(joint) < SMALLEST_NORMAL
    if is_zero(loses_digits):
        return total * joint
    first = ops.where(loses_digits, ops.minimum(a_scale, b_scale), joint)
    return total * first * ops.where(loses_digits, ops.maximum(a_scale, b_scale), 1)


def rescaling(a_scale: Value, b_scale: Value, y_scale: Value) -> Value:
    """`a_scale * b_scale / y_scale`, in that order unless the product is subnormal."""
    joint, smaller, larger = a_scale * b_scale, ops.minimum(a_scale, b_scale), ops.maximum(a_scale, b_scale)
    return ops.where(abs(joint) < SMALLEST_NORMAL, smaller / y_scale * larger, joint / y_scale)


def by_filter(parameter: Value, weights: Value) -> Value:
    """A parameter that broadcasts to a convolution's weights, shaped to broadcast to its result."""
    return ops.move_axis(parameter.builder.conform(parameter, weights.shape), 0, 1)


def _window_sums(x: Value, weights: Value, window: Window, groups: int) -> Value:
    """For each element of a convolution's result, the sum of the inputs that it covers."""
    filters, *taps = map(x.builder.assume.concrete, weights.shape)
    ones = ops.reshape(x.builder.constant([1] * (groups * math.prod(taps)), I8), (groups, *taps))
    sums = ops.conv(x, ones, window, groups)
    if groups in (1, filters):
        return sums
    return ops.gather(sums, ops.iota(x.builder, filters) / (filters // groups), axis=1)

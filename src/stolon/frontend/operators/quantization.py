"""Conversions between real numbers and their quantised forms."""

from stolon.core.dims import product
from stolon.core.dtypes import F32, F64, I8, I32, U8, is_float, is_half, is_native
from stolon.frontend.model_file import dtype_of, format_of
from stolon.frontend.operators.casts import convert
from stolon.frontend.registry import operator
from stolon.ir import ops, quantized
from stolon.ir.graph import Value
from stolon.ir.primitive import expect
from stolon.ir.quantized import is_zero


def quantize(x: Value, scale: Value, zero: Value, *, saturate: bool = True) -> Value:
    """`x / scale + zero` in the type of `zero`. The division is a true one, since rounding follows."""
    expect(zero.dtype.kind not in "bcO", f"cannot quantise to {zero.dtype}")
    steps, offset = ops.widen(x / scale), convert(zero, F32)
    if is_float(zero.dtype):
        shifted = steps if is_zero(zero) else steps + ops.cast(offset, steps.dtype)
        return convert(shifted, zero.dtype, saturate=saturate)
    level = ops.apply("round", steps)
    level = level if is_zero(zero) else level + ops.cast(offset, level.dtype)
    if is_native(zero.dtype):
        return ops.cast(level, zero.dtype)  # which saturates
    limits = format_of(zero.dtype)
    return convert(ops.clip(level, int(limits.min), int(limits.max)), zero.dtype)


def dequantize(x: Value, scale: Value, zero: Value) -> Value:
    """`(x - zero) * scale` as float32."""
    expect(x.dtype == zero.dtype, f"the zero point of {x} cannot be {zero.dtype}")
    scale = convert(scale, F32)
    if is_float(x.dtype):
        return (convert(x, F32) - convert(zero, F32)) * scale
    x, zero = as_bytes(x), as_bytes(zero)
    if x.dtype in quantized.BYTES and x.rank > 1:  # may be the operand of a matmul, or a table
        return quantized.dequantize(x, scale, zero)
    return ops.cast(quantized.centred(x, zero), F32) * scale


def as_bytes(x: Value) -> Value:
    """Integers of fewer bits, which kernels do not know. Any other type stays."""
    return x if is_native(x.dtype) or is_float(x.dtype) else ops.cast(x, I8)


def dequantize_blocks(x: Value, scale: Value, zero: Value, axis: int, block: int) -> Value:
    return ops.reshape(dequantize(*_aligned(x, scale, zero, axis, block)), x.shape)


@operator("DynamicQuantizeLinear", since=11)
def quantize_dynamically(x: Value) -> tuple[Value, Value, Value]:
    """`x` as uint8 over its own range, and the scale and the zero point of that."""
    expect(x.dtype == F32, f"needs float32, got {x}")

    def extreme(combine: str) -> Value:
        of_rows = ops.reduce(x, combine, range(x.rank)[-1:])  # rows first, since they run in parallel
        return ops.apply(combine, ops.reduce(of_rows, combine, range(x.rank), keepdims=False), 0)

    low, high = extreme("min"), extreme("max")
    scale = ops.where(ops.equal(low, high), 1, (high - low) / 255)
    zero = ops.cast(ops.apply("round", -low / scale), U8)
    return quantize(x, scale, zero), scale, zero


def zero_point(given: Value | None, x: Value) -> Value:
    return x.builder.constant(0, x.dtype) if given is None else given


def is_single(parameter: Value) -> bool:
    return product(parameter.shape) == 1


@operator("QuantizeLinear", since=10)
@operator("QuantizeLinear", domain="com.microsoft")
def quantize_linear(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = dtype_of(output_dtype) if output_dtype else U8 if zero is None else zero.dtype
    zero = zero or x.builder.constant(0, dtype)
    expect(zero.dtype == dtype, f"output_dtype is {dtype}, but the zero point is {zero.dtype}")
    if precision:
        working = dtype_of(precision)
    elif is_half(scale.dtype) and x.dtype == scale.dtype:
        working = scale.dtype
    else:
        working = F64 if I32 in (x.dtype, scale.dtype) else F32
    x, scale = convert(x, working), convert(scale, working)
    y = quantize(*_aligned(x, scale, zero, axis, block_size), saturate=bool(saturate))
    return ops.reshape(y, x.shape)


@operator("DequantizeLinear", since=10)
@operator("DequantizeLinear", domain="com.microsoft")
def dequantize_linear(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    dtype = dtype_of(output_dtype) if output_dtype else scale.dtype if is_native(scale.dtype) else F32
    y = dequantize_blocks(x, scale, zero_point(zero, x), axis, block_size)
    return ops.cast(y, dtype)


def along_axis(parameter: Value, x: Value, axis: int) -> Value:
    """A parameter for all of `x` or for each index of `axis`, shaped to broadcast against it."""
    if is_single(parameter):
        return ops.reshape(parameter, ())
    parameter = ops.with_shape(parameter, [x.shape[axis]], f"axis {axis} needs a parameter for each index")
    return ops.unsqueeze(parameter, *range(1, x.rank - axis))


def _aligned(x: Value, scale: Value, zero: Value, axis: int, block: int) -> tuple[Value, Value, Value]:
    """The three, shaped to broadcast. A parameter is for all of `x`, along `axis`, or for its blocks."""
    expect(block >= 0, f"block_size cannot be {block}")
    if is_single(scale) and is_single(zero):
        return x, ops.reshape(scale, ()), ops.reshape(zero, ())
    axis = ops.axis_of(axis, x.rank)
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    blocks = (size + block - 1) // block if block else 0
    divides = block > 0 and blocks * block == size

    def spread(parameter: Value) -> Value:
        if not block or is_single(parameter):
            return along_axis(parameter, x, axis)
        parameter = ops.with_shape(parameter, (*before, blocks, *after), "each block needs a parameter")
        if divides:
            return ops.unsqueeze(parameter, axis + 1)
        return ops.gather(parameter, ops.iota(x.builder, size) / block, axis=axis)

    return ops.reshape(x, (*before, blocks, block, *after)) if divides else x, spread(scale), spread(zero)

"""Conversions between element types."""

import ml_dtypes
import numpy as np

from stolon.core.dtypes import F32, F64, I32, I64, OBJECT, U8, DType, is_float, is_narrow, is_native
from stolon.frontend.model_file import bits_of, dtype_of, format_of
from stolon.frontend.registry import operator
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.ir.primitive import expect

_POWERS_OF_TWO: DType = np.dtype(ml_dtypes.float8_e8m0fnu)


@operator("Cast", since=6)
def cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return convert(x, dtype_of(to), saturate=bool(saturate), round_mode=round_mode)


@operator("CastLike")
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return convert(x, like.dtype, saturate=bool(saturate), round_mode=round_mode)


@operator("BitCast")
def bit_cast(x: Value, *, to: int) -> Value:
    dtype = dtype_of(to)
    expect(OBJECT not in (x.dtype, dtype), "strings have no bit pattern")
    expect(bits_of(x.dtype) == bits_of(dtype), f"{x.dtype} and {dtype} differ in width")
    return x if x.dtype == dtype else x.builder.emit("bitcast", x, dtype=dtype)


def convert(x: Value, dtype: DType, *, saturate: bool = True, round_mode: str = "up") -> Value:
    """ONNX's cast, which adds strings and the rules of the narrow formats to the IR's."""
    if x.dtype == dtype:
        return x
    if x.dtype == OBJECT:
        parsed = F64 if is_float(dtype) else dtype if is_native(dtype) else I64
        (x,) = x.builder.host("parse_numbers", [x], [(parsed, x.shape)], dtype=parsed)
    elif is_narrow(x.dtype):
        x = ops.cast(x, F32 if is_float(x.dtype) else I32)  # exact, and NumPy lacks some direct routes
    if dtype == OBJECT:
        return x.builder.host("format_numbers", [x], [(OBJECT, x.shape)])[0]
    if not is_narrow(dtype):
        return ops.cast(x, dtype)
    if not is_float(dtype):
        return ops.cast(ops.cast(x, F64 if is_float(x.dtype) else I64), dtype)
    x = x if x.dtype == F64 else ops.cast(x, F32)
    if dtype == _POWERS_OF_TWO:
        return _to_power_of_two(x, saturate, round_mode)
    if saturate:
        largest = float(format_of(dtype).max)
        x = ops.clip(x, -largest, largest)
    return ops.cast(x, dtype)


def _to_power_of_two(x: Value, saturate: bool, round_mode: str) -> Value:
    """The format is a bare exponent, so rounding is a carry out of the mantissa of a float64."""
    carries = {"up": 2**52 - 1, "nearest": 2**51, "down": 0}
    expect(round_mode in carries, f"the rounding is up, down or nearest, not {round_mode!r}")
    nan, largest, bias_change = 255, 254, 1023 - 127
    size = abs(ops.cast(x, F64))
    bits = x.builder.emit("bitcast", size, dtype=I64)
    exponent = ops.apply("shr", bits + carries[round_mode], 52) - bias_change
    valid = ~ops.is_nan(x) if saturate else (size >= 2.0**-127) & (size <= 2.0**127)
    code = ops.where(valid, ops.clip(exponent, 0, largest), nan)
    return x.builder.emit("bitcast", ops.cast(code, U8), dtype=_POWERS_OF_TWO)

"""The elementwise primitives, in C."""

import operator
from collections.abc import Callable
from functools import partial

from stolon.codegen.arithmetic import OPERATORS, divide, would_trap
from stolon.codegen.gpu.memory import narrow, widen
from stolon.codegen.gpu.values import Value, select
from stolon.core.dtypes import BOOL, F32, F64, U16, U32, U64, DType, is_half, is_integer, limits


def apply(op: str, *operands: Value) -> Value:
    if op in _OWN:
        return _OWN[op](*operands)
    return _from_library("rint" if op == "round" else op, *operands)


def cast(x: Value, dtype: DType) -> Value:
    if is_half(dtype):
        return widen(narrow(_rounded_to_odd(x), dtype), dtype)
    if dtype == BOOL:
        return ~x.equals(0)
    return _saturate(x, dtype) if x.is_float and is_integer(dtype) else x.to(dtype)


def to_bits(x: Value, dtype: DType) -> Value:
    """Of a 16-bit float."""
    return narrow(x, dtype)


def from_bits(x: Value, dtype: DType) -> Value:
    return widen(x.view(U16), dtype) if is_half(dtype) else x.view(dtype)


def _from_library(name: str, *operands: Value) -> Value:
    """Both dialects overload C's names for float32."""
    return operands[0].function.call(name, operands[0].dtype, *operands)


def _saturate(x: Value, dtype: DType) -> Value:
    """NaN gives 0."""
    low, high = limits(dtype)
    below, beyond = x <= float(low), x >= float(high + 1)
    inside = select(below | beyond | x.is_nan(), 0.0, x).to(dtype)
    return select(below, low, select(beyond, high, inside))


def _rounded_to_odd(x: Value) -> Value:
    """Any number as float32, whose last bit is set if any were lost. Rounding it again is then exact."""
    nearest = x.to(F32)
    if x.dtype == F32 or x.dtype.itemsize <= 2:
        return nearest
    if x.is_float:
        size, wanted = abs(nearest).to(F64), abs(x)
        is_over = size > wanted
    else:
        size, wanted = _saturate(abs(nearest), U64), select(x < 0, -x.to(U64), x.to(U64))
        is_over = (size > wanted) | (abs(nearest) >= 2.0**64)
    return ((nearest.view(U32) - is_over.to(U32)) | (is_over | (size < wanted)).to(U32)).view(F32)


def _extreme(beats: Callable[[Value, Value], Value], a: Value, b: Value) -> Value:
    return select(beats(b, a) | b.is_nan() if a.is_float else beats(b, a), b, a)


def _remainder(a: Value, b: Value) -> Value:
    if a.is_float:
        return _from_library("fmod", a, b)
    divisor = select(would_trap(b), 1, b)
    return a - a / divisor * divisor


def _power(base: Value, exponent: Value) -> Value:
    if base.is_float:
        return _from_library("pow", base, exponent)
    function, negative = base.function, exponent < 0
    result, square = function.variable(base.like(1)), function.variable(base)
    bits = function.variable(select(negative, exponent & 1, exponent))
    with function.loop(0, base.dtype.itemsize * 8, unroll=1):
        function.emit(f"if ({bits.get().equals(0)}) break;")
        result.set(select((bits.get() & 1).equals(1), result.get() * square.get(), result.get()))
        square.set(square.get() * square.get())
        bits.set(bits.get() >> 1)
    return select(negative & ~abs(base).equals(1), 0, result.get())


def _shift(direction: Callable[[Value, Value], Value], x: Value, amount: Value) -> Value:
    """C leaves a shift by the whole width undefined; here every bit is shifted out."""
    last = x.dtype.itemsize * 8 - 1
    fits = (amount >= 0) & (amount <= last)
    shifted = direction(x, select(fits, amount, last))
    return select(fits, shifted, direction(shifted, x.like(1)))


def _sigmoid(x: Value) -> Value:
    small = _from_library("exp", -abs(x))  # never overflows, so that the tail keeps its subnormal values
    return select(x < 0.0, small, 1.0) / (small + 1.0)


_OWN: dict[str, Callable[..., Value]] = {
    **OPERATORS,
    "where": select,
    "div": partial(divide, select),
    "rem": _remainder,
    "pow": _power,
    "max": partial(_extreme, operator.gt),
    "min": partial(_extreme, operator.lt),
    "shl": partial(_shift, operator.lshift),
    "shr": partial(_shift, operator.rshift),
    "sigmoid": _sigmoid,
}

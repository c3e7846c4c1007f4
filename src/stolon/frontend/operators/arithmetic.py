"""Elementwise arithmetic, comparison, logic and bit operations."""

import math
from functools import partial, reduce

import numpy as np

from stolon.core.dtypes import BOOL, F64, I64, Array, DType, is_float, is_half, is_integer, is_native
from stolon.frontend.model_file import format_of
from stolon.frontend.registry import Context, operator
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.ir.primitive import expect

_UNARY = (
    *("Abs", "Neg", "Not", "Floor", "Ceil", "Round", "Exp", "Expm1", "Log", "Log1p", "Sqrt", "Sigmoid"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
)
_BINARY = {name: name.lower() for name in ("Add", "Sub", "Mul", "Div", "And", "Or", "Xor")} | {
    "BitwiseAnd": "and",
    "BitwiseOr": "or",
    "BitwiseXor": "xor",
    "Equal": "eq",
    "Less": "lt",
    "LessOrEqual": "le",
}


operator("Where")(ops.where)
operator("IsNaN")(ops.is_nan)


@operator(*_UNARY, "BitwiseNot")
def unary(context: Context, x: Value) -> Value:
    return ops.apply(context.op_type.removeprefix("Bitwise").lower(), x)


@operator(*_BINARY)
def binary(context: Context, a: Value, b: Value) -> Value:
    return ops.apply(_BINARY[context.op_type], a, b)


@operator("Greater", "GreaterOrEqual")
def greater(context: Context, a: Value, b: Value) -> Value:
    return a > b if context.op_type == "Greater" else a >= b


@operator("Max", "Min")
def extreme(context: Context, first: Value, *others: Value) -> Value:
    return reduce(partial(ops.apply, context.op_type.lower()), others, first)


@operator("Sum", "Mean")
def sum_or_mean(context: Context, first: Value, *others: Value) -> Value:
    total = sum(map(ops.widen, others), ops.widen(first))
    return ops.cast(total if context.op_type == "Sum" else total / (1 + len(others)), first.dtype)


@operator("Reciprocal")
def reciprocal(x: Value) -> Value:
    return 1 / x


@operator("Sign")
def sign(x: Value) -> Value:
    """`x * 0` keeps a NaN and the sign of a zero, and unlike `x` has no slope."""
    return ops.where(x > 0, 1, ops.where(x < 0, -1, x * 0))


@operator("Erf")
def erf(x: Value) -> Value:
    return ops.cast(ops.apply("erf", ops.cast(x, F64) if is_integer(x.dtype) else x), x.dtype)


@operator("Pow")
def power(base: Value, exponent: Value) -> Value:
    known = exponent.array
    if known is not None and known.size == 1 and exponent.rank <= base.rank and known.item() in (1, 2, 3):
        return reduce(Value.__mul__, [base] * int(known.item()))
    dtype = _power_dtype(base, exponent)
    return ops.cast(ops.apply("pow", ops.cast(base, dtype), ops.cast(exponent, dtype)), base.dtype)


def _power_dtype(base: Value, exponent: Value) -> DType:
    """A type that holds both operands: rounding an exponent could change its parity, and so the sign."""
    if base.dtype == exponent.dtype:
        return base.dtype
    if is_integer(base.dtype):
        return I64 if is_integer(exponent.dtype) else F64
    dtype = ops.widen(base).dtype
    if exponent.array is not None:
        return dtype if _survives(exponent.array, dtype) else F64
    return dtype if exponent.dtype.itemsize < dtype.itemsize or exponent.dtype == dtype else F64


def _survives(array: Array, dtype: DType) -> bool:
    with np.errstate(all="ignore"):
        return np.array_equal(array.astype(dtype).astype(array.dtype), array)


@operator("Mod")
def modulo(a: Value, b: Value, *, fmod: int = 0) -> Value:
    if fmod or a.dtype.kind == "u":
        return ops.apply("rem", a, b)
    if a.op == "sizes" and b.array is not None and b.array.all():
        # The comparisons below would specialise on the remainder of a symbolic size.
        return a.builder.sizes(np.mod(*map(Value.as_dims, a.builder.align(a, b))), a.dtype)
    rest = ops.apply("rem", a, b)
    floored = ops.where((rest < 0) ^ (b < 0), rest + b, rest)
    zero = ops.where(b < 0, -0.0, a.builder.value(0, a.dtype)) if is_float(a.dtype) else rest
    return ops.where(ops.equal(rest, 0), zero, floored)


@operator("BitShift")
def bit_shift(x: Value, amount: Value, *, direction: str) -> Value:
    expect(direction in ("LEFT", "RIGHT"), f"the direction is LEFT or RIGHT, not {direction!r}")
    return ops.apply("shl" if direction == "LEFT" else "shr", x, amount)


@operator("IsInf")
def is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    if not (detect_negative or detect_positive):
        return ops.full(x.builder, x.shape, False, BOOL)
    x = x if is_native(x.dtype) else ops.cast(x, F64)  # some 8-bit formats have no infinity to compare with
    size = abs(x) if detect_negative and detect_positive else x if detect_positive else -x
    if not is_half(x.dtype):
        return ops.equal(size, np.inf)
    limits = format_of(x.dtype)  # carried as float32, it is infinite if it would round to infinity
    return size >= (float(limits.max) + math.ldexp(1, limits.maxexp)) / 2


@operator("Clip", since=11)
def clip(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    """A bound that is left out is the last finite value, so an infinity never passes.

    It stops nothing else, since a half float that is carried as float32 may lie beyond it.
    """
    largest = float(format_of(x.dtype).max)
    for combine, bound, sign in [("max", low, -1), ("min", high, 1)]:
        if bound is not None:
            x = ops.apply(combine, x, ops.reshape(bound, ()))
        elif is_float(x.dtype):
            x = ops.where(ops.equal(x, sign * np.inf), sign * largest, x)
    return x


@operator("Clip", since=6)
def clip_by_attributes(x: Value, *, min: float | None = None, max: float | None = None) -> Value:
    low, high = (None if bound is None else x.builder.value(bound, x.dtype) for bound in (min, max))
    return clip(x, low, high)

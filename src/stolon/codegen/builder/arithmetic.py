"""The elementwise primitives, on registers."""

import operator
from collections.abc import Callable
from functools import partial

from stolon.codegen.builder import halves, narrow
from stolon.codegen.builder.pointer import register_dtype
from stolon.codegen.builder.values import Function, Reg, larger, operation, select, smaller, unify
from stolon.core.dtypes import (
    BOOL,
    F32,
    F64,
    I32,
    U16,
    U32,
    U64,
    DType,
    is_float,
    is_half,
    is_integer,
    is_narrow,
    limits,
)
from stolon.ir.primitives.reductions import identity


def apply(op: str, *operands: Reg) -> Reg:
    if op == "where":
        return select(*operands)
    first, *_ = registers = unify(*operands)
    rule = first.function.approximations.get((op, first.dtype)) or _RULES.get(op) or partial(operation, op)
    return rule(*registers)


def cast(x: Reg, dtype: DType) -> Reg:
    if is_half(dtype):
        return halves.widen(halves.narrow(_rounded_to_odd(x), dtype), dtype)
    if is_narrow(dtype):
        return narrow.encode(_rounded_to_odd(x) if is_float(dtype) else x, dtype)
    return _saturate(x, dtype) if x.is_float and is_integer(dtype) else x.to(dtype)


def from_bits(x: Reg, dtype: DType) -> Reg:
    if BOOL in (x.dtype, dtype):
        return x.to(register_dtype(dtype))
    return halves.widen(x.view(U16), dtype) if is_half(dtype) else x.view(register_dtype(dtype))


def neutral(f: Function, combine: str, dtype: DType, lanes: int = 1) -> Reg:
    """What a reduction starts from."""
    return f.constant(identity(combine, dtype), register_dtype(dtype), lanes)


def across_lanes(combine: str, x: Reg) -> Reg:
    """Reduce a vector to a scalar, by halves."""
    while x.lanes > 1:
        half = x.lanes // 2
        x = apply(combine, x.shuffle(range(half)), x.shuffle(range(half, x.lanes)))
    return x


def _saturate(x: Reg, dtype: DType) -> Reg:
    """NaN gives 0. LLVM's own saturating conversion is not vectorised."""
    low, high = limits(dtype)
    inside = larger(select(x.is_nan(), 0.0, x), float(low)) if low else select(x > 0.0, x, 0.0)
    if dtype.itemsize < 4:
        return smaller(inside, float(high)).to(I32).to(dtype)
    beyond = inside >= float(high + 1)
    return select(beyond, high, select(beyond, 0.0, inside).to(dtype))


def _rounded_to_odd(x: Reg) -> Reg:
    """Any number as float32, whose last bit is set if any were lost. Rounding it again is then exact."""
    nearest = x.to(F32)
    if x.dtype == F32 or x.dtype.itemsize <= 2:
        return nearest
    if x.is_float:
        size, wanted = abs(nearest).to(F64), abs(x)
        is_over = size > wanted
    else:  # without float64, which a GPU may lack
        size, wanted = _saturate(abs(nearest), U64), select(x < 0, -x.to(U64), x.to(U64))
        is_over = (size > wanted) | (abs(nearest) >= 2.0**64)
    return ((nearest.view(U32) - is_over.to(U32)) | (is_over | (size < wanted)).to(U32)).view(F32)


def _divide(a: Reg, b: Reg) -> Reg:
    if a.is_float:
        return a / b
    unsafe = _would_trap(b)
    return select(unsafe, a * b, a / select(unsafe, 1, b))  # a / -1 is a * -1, and a / 0 is 0


def _remainder(a: Reg, b: Reg) -> Reg:
    return operation("fmod", a, b) if a.is_float else operation("rem", a, select(_would_trap(b), 1, b))


def _would_trap(divisor: Reg) -> Reg:
    return divisor.equals(0) | divisor.equals(-1) if divisor.dtype.kind == "i" else divisor.equals(0)


def _extreme(pick: Callable[[Reg, Reg], Reg], a: Reg, b: Reg) -> Reg:
    """`pick` keeps a NaN in `a`. The test for one in `b` folds away if that is a constant."""
    return select(b.is_nan(), b, pick(a, b)) if a.is_float else pick(a, b)


def _power(base: Reg, exponent: Reg) -> Reg:
    if base.is_float:
        return operation("pow", base, exponent)
    function, negative = base.function, exponent < 0
    result, square = function.variable(base.like(1)), function.variable(base)
    bits = function.variable(select(negative, exponent & 1, exponent))
    with function.repeat() as leave_if:
        leave_if(~(bits.get() > 0).any())
        result.set(select((bits.get() & 1).equals(1), result.get() * square.get(), result.get()))
        square.set(square.get() * square.get())
        bits.set(bits.get() >> 1)
    return select(negative & ~abs(base).equals(1), 0, result.get())


def _shift(direction: Callable[[Reg, Reg], Reg], x: Reg, amount: Reg) -> Reg:
    """LLVM and C leave a shift by the whole width undefined; here every bit is shifted out."""
    last = x.dtype.itemsize * 8 - 1
    fits = (amount >= 0) & (amount <= last)
    shifted = direction(x, select(fits, amount, last))
    return select(fits, shifted, direction(shifted, x.like(1)))


def _sigmoid(x: Reg) -> Reg:
    small = operation("exp", -abs(x))  # never overflows, so that the tail keeps its subnormal values
    return select(x < 0.0, small, 1.0) / (small + 1.0)


_RULES: dict[str, Callable[..., Reg]] = {
    "neg": operator.neg,
    "abs": abs,
    "not": operator.invert,
    "eq": Reg.equals,
    "lt": operator.lt,
    "le": operator.le,
    "div": _divide,
    "rem": _remainder,
    "pow": _power,
    "max": partial(_extreme, larger),
    "min": partial(_extreme, smaller),
    "shl": partial(_shift, operator.lshift),
    "shr": partial(_shift, operator.rshift),
    "round": partial(operation, "rint"),
    "sigmoid": _sigmoid,
}

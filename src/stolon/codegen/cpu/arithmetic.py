"""The elementwise primitives, on registers."""

import operator
from collections.abc import Callable
from functools import partial

from stolon.codegen.arithmetic import OPERATORS, divide, would_trap
from stolon.codegen.cpu import transcendental
from stolon.codegen.cpu.transcendental import from_c_library
from stolon.codegen.llvm import halves
from stolon.codegen.llvm.registers import Reg, intrinsic, larger, select, smaller, unify
from stolon.core.dtypes import BOOL, F32, I32, U16, DType, is_half, is_integer, limits


def apply(op: str, *operands: Reg) -> Reg:
    if op == "where":
        return select(*operands)
    registers = unify(*operands)
    if op in _EXACT:
        return _EXACT[op](*registers)
    if op in _FLOAT32 and registers[0].dtype == F32:
        return _FLOAT32[op](*registers)
    if op == "sigmoid":
        return 1.0 / (from_c_library("exp", -registers[0]) + 1.0)
    return from_c_library(op, *registers)


def cast(x: Reg, dtype: DType) -> Reg:
    if is_half(dtype):
        return halves.widen(halves.narrow(halves.rounded_to_odd(x), dtype), dtype)
    if x.is_float and is_integer(dtype):
        return _saturate(x, dtype)
    return x.to(dtype)


def _saturate(x: Reg, dtype: DType) -> Reg:
    """NaN gives 0. LLVM's own saturating conversion is not vectorised."""
    low, high = limits(dtype)
    inside = larger(select(x.is_nan(), 0.0, x), float(low))
    if dtype.itemsize < 4:
        return smaller(inside, float(high)).to(I32).to(dtype)
    beyond = inside >= float(high + 1)
    return select(beyond, high, select(beyond, 0.0, inside).to(dtype))


def to_bits(x: Reg, dtype: DType) -> Reg:
    """Of a 16-bit float."""
    return halves.narrow(x, dtype)


def from_bits(x: Reg, dtype: DType) -> Reg:
    if BOOL in (x.dtype, dtype):
        return x.to(dtype)
    return halves.widen(x.view(U16), dtype) if is_half(dtype) else x.view(dtype)


def across_lanes(combine: str, x: Reg) -> Reg:
    """Reduce a vector to a scalar, by halves."""
    while x.lanes > 1:
        half = x.lanes // 2
        x = apply(combine, x.shuffle(range(half)), x.shuffle(range(half, x.lanes)))
    return x


def _extreme(pick: Callable[[Reg, Reg], Reg], a: Reg, b: Reg) -> Reg:
    """`pick` keeps a NaN in `a`. The test for one in `b` folds away if that is a constant."""
    return select(b.is_nan(), b, pick(a, b)) if a.is_float else pick(a, b)


def _remainder(a: Reg, b: Reg) -> Reg:
    return from_c_library("fmod", a, b) if a.is_float else a.remainder(select(would_trap(b), 1, b))


def _power(base: Reg, exponent: Reg) -> Reg:
    if base.is_float:
        return from_c_library("pow", base, exponent)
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
    """LLVM leaves a shift by the whole width undefined; here every bit is shifted out."""
    last = x.dtype.itemsize * 8 - 1
    return select(
        (amount >= 0) & (amount <= last),
        direction(x, amount),
        direction(direction(x, x.like(last)), x.like(1)),
    )


_EXACT: dict[str, Callable[..., Reg]] = {
    **OPERATORS,
    "div": partial(divide, select),
    "rem": _remainder,
    "pow": _power,
    "max": partial(_extreme, larger),
    "min": partial(_extreme, smaller),
    "shl": partial(_shift, operator.lshift),
    "shr": partial(_shift, operator.rshift),
    "sqrt": partial(intrinsic, "sqrt"),
    "floor": partial(intrinsic, "floor"),
    "ceil": partial(intrinsic, "ceil"),
    "round": partial(intrinsic, "rint"),
}

_FLOAT32: dict[str, Callable[[Reg], Reg]] = {
    "exp": transcendental.exp,
    "log": transcendental.log,
    "erf": transcendental.erf,
    "tanh": transcendental.tanh,
    "sigmoid": transcendental.sigmoid,
    "sin": transcendental.sin,
    "cos": transcendental.cos,
}

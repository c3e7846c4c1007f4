"""The elementwise primitives, on registers."""

import operator
from collections.abc import Callable
from functools import partial

from stolon.codegen.cpu import transcendental
from stolon.codegen.cpu.transcendental import from_c_library
from stolon.codegen.llvm import halves
from stolon.codegen.llvm.pointer import register_dtype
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


def rounded(x: Reg, dtype: DType) -> Reg:
    """`x` as it would be after a store and a load. Otherwise `x == max(x)` would depend on what is fused."""
    return halves.widen(halves.narrow(x, dtype), dtype) if is_half(dtype) else x


def cast(x: Reg, dtype: DType) -> Reg:
    if is_half(dtype):
        return rounded(halves.rounded_to_odd(x), dtype)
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


def bitcast(x: Reg, source: DType, dtype: DType) -> Reg:
    x = halves.narrow(x, source) if is_half(source) else x
    if BOOL in (source, dtype):
        return x.to(dtype)
    return halves.widen(x.view(U16), dtype) if is_half(dtype) else x.view(register_dtype(dtype))


def across_lanes(combine: str, x: Reg) -> Reg:
    """Reduce a vector to a scalar, by halves."""
    while x.lanes > 1:
        half = x.lanes // 2
        x = apply(combine, x.shuffle(range(half)), x.shuffle(range(half, x.lanes)))
    return x


def _extreme(pick: Callable[[Reg, Reg], Reg], a: Reg, b: Reg) -> Reg:
    """`pick` keeps a NaN in `a`. The test for one in `b` folds away if that is a constant."""
    return select(b.is_nan(), b, pick(a, b)) if a.is_float else pick(a, b)


def _divide(a: Reg, b: Reg) -> Reg:
    if a.is_float:
        return a / b
    unsafe = _would_trap(b)
    return select(unsafe, a * b, a / select(unsafe, 1, b))  # a / -1 is a * -1, and a / 0 is 0


def _remainder(a: Reg, b: Reg) -> Reg:
    return from_c_library("fmod", a, b) if a.is_float else a.remainder(select(_would_trap(b), 1, b))


def _would_trap(divisor: Reg) -> Reg:
    return divisor.equals(0) | divisor.equals(-1) if divisor.dtype.kind == "i" else divisor.equals(0)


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
    "neg": operator.neg,
    "abs": abs,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _divide,
    "rem": _remainder,
    "pow": _power,
    "max": partial(_extreme, larger),
    "min": partial(_extreme, smaller),
    "not": operator.invert,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": partial(_shift, operator.lshift),
    "shr": partial(_shift, operator.rshift),
    "eq": Reg.equals,
    "lt": operator.lt,
    "le": operator.le,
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

"""Elementwise primitives. Integers wrap, NaN propagates, and nothing traps."""

import math
from collections.abc import Callable

import numpy as np

from stolon.core.dtypes import BOOL, F32, F64, Array, DType, is_float, is_integer, limits
from stolon.ir.primitive import Kind, Mismatch, Primitive, Type, Typed, expect, joint_shape, same_dtype

ROUNDINGS = frozenset({"floor", "ceil", "round"})


def _define(
    name: str,
    meaning: Callable[..., Array],
    accepts: Callable[[DType], bool] = lambda dtype: dtype.kind not in "bO",
    result: DType | None = None,
) -> Primitive:
    def infer(*operands: Typed) -> Type:
        dtype = same_dtype(*operands)
        if not accepts(dtype):
            raise Mismatch(f"{name} is not defined for {dtype}")
        return Type(dtype if result is None else result, joint_shape([x.shape for x in operands]))

    def evaluate(*operands: Array) -> Array:
        return np.asarray(meaning(*operands), operands[0].dtype if result is None else result)

    return Primitive(name, Kind.ELEMENTWISE, infer, evaluate)


def _erf(x: Array) -> Array:
    return np.asarray(np.frompyfunc(math.erf, 1, 1)(x.astype(F64)), F64)


def _sigmoid(x: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -x.astype(F64))))


def _divide(a: Array, b: Array) -> Array:
    """Integer division truncates, and gives 0 for a divisor of 0."""
    return np.asarray((a - np.fmod(a, b)) // b if is_integer(a.dtype) else a / b)


def _power(base: Array, exponent: Array) -> Array:
    if not is_integer(base.dtype):
        return np.asarray(np.power(base, exponent))
    # A negative power truncates to 0, but for the bases 1 and -1.
    raised = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, raised)


def _cast(x: Array, *, dtype: DType) -> Array:
    """Floats truncate towards an integer type and saturate at its limits; NaN gives 0."""
    if not (is_float(x.dtype) and is_integer(dtype)):
        return x.astype(dtype)
    low, high = (np.array(limit, dtype) for limit in limits(dtype))
    wide = x.astype(np.promote_types(x.dtype, F32))
    inside = np.where(np.isnan(wide), 0, wide).astype(dtype)
    return np.where(wide <= low.astype(F64), low, np.where(wide >= high.astype(F64), high, inside))


def _cast_bytes(x: Array, *, dtype: DType) -> int:
    return 32 * x.size if is_float(x.dtype) and is_integer(dtype) else 0


def _infer_where(condition: Typed, a: Typed, b: Typed) -> Type:
    expect(condition.dtype == BOOL, "the condition must be boolean")
    return Type(same_dtype(a, b), joint_shape([condition.shape, a.shape, b.shape]))


def _infer_bitcast(x: Typed, *, dtype: DType) -> Type:
    expect(x.dtype.itemsize == dtype.itemsize, f"{x.dtype} and {dtype} differ in size")
    return Type(dtype, x.shape)


def _has_bits(dtype: DType) -> bool:
    return dtype.kind in "biu"


def _any(dtype: DType) -> bool:
    return True


_FLOAT_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "sqrt": np.sqrt,
    "erf": _erf,
    "sigmoid": _sigmoid,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "tanh": np.tanh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
}

PRIMITIVES = (
    *(_define(name, meaning, is_float) for name, meaning in _FLOAT_FUNCTIONS.items()),
    _define("neg", np.negative),
    _define("abs", np.abs),
    _define("add", np.add),
    _define("sub", np.subtract),
    _define("mul", np.multiply),
    _define("div", _divide),
    _define("rem", np.fmod),
    _define("pow", _power),
    _define("max", np.maximum, _any),
    _define("min", np.minimum, _any),
    _define("not", np.invert, _has_bits),
    _define("and", np.bitwise_and, _has_bits),
    _define("or", np.bitwise_or, _has_bits),
    _define("xor", np.bitwise_xor, _has_bits),
    _define("shl", np.left_shift, is_integer),
    _define("shr", np.right_shift, is_integer),
    _define("eq", np.equal, _any, BOOL),
    _define("lt", np.less, result=BOOL),
    _define("le", np.less_equal, result=BOOL),
    Primitive("where", Kind.ELEMENTWISE, _infer_where, np.where),
    Primitive("cast", Kind.ELEMENTWISE, lambda x, *, dtype: Type(dtype, x.shape), _cast, _cast_bytes),
    Primitive("bitcast", Kind.ELEMENTWISE, _infer_bitcast, lambda x, *, dtype: x.view(dtype)),
)

"""NumPy's elementwise functions and products, over `Value`s. SciPy's ufuncs dispatch in the same way."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from stolon.core.dtypes import BOOL, F32, I64, DType, is_float
from stolon.frontend.operators.einsum import contracted
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.ir.primitive import Mismatch, expect
from stolon.train.losses.calls import floating, promoted, raveled, truth


def _on(least: DType, formula: Callable[..., Value]) -> Callable[..., Value]:
    """The operands get one type, which is no narrower than `least`."""

    def function(*operands: Value) -> Value:
        return formula(*promoted(*operands, least=least))

    return function


def _primitive(op: str, least: DType = F32) -> Callable[..., Value]:
    return _on(least, lambda *operands: ops.apply(op, *operands))


def _either(on_booleans: str, on_numbers: str) -> Callable[..., Value]:
    return _on(BOOL, lambda a, b: ops.apply(on_booleans if a.dtype == BOOL else on_numbers, a, b))


def _rounding(op: str) -> Callable[..., Value]:
    return _on(I64, lambda x: ops.apply(op, x) if is_float(x.dtype) else x)


def _logical(op: str) -> Callable[..., Value]:
    return _on(BOOL, lambda *operands: ops.apply(op, *map(truth, operands)))


def _floor_divide(a: Value, b: Value) -> Value:
    if is_float(a.dtype):
        return ops.apply("round", (a - _remainder(a, b)) / b)
    if {a.op, b.op} <= {"sizes", "constant"}:  # so that it is still a size
        return a.builder.sizes(a.as_dims() // b.as_dims())
    return (a - _remainder(a, b)) / b


def _remainder(a: Value, b: Value) -> Value:
    rest = ops.apply("rem", a, b)
    return ops.where(~ops.equal(rest, 0) & ((rest < 0) ^ (b < 0)), rest + b, rest)


def _log_add_exp(a: Value, b: Value) -> Value:
    """`max` and `abs` would have the wrong slope at a tie."""
    high, low = ops.where(a > b, a, b), ops.where(a > b, b, a)
    return high + ops.apply("log1p", ops.exp(low - ops.where(ops.equal(high, -math.inf), 0, high)))


def _where(condition: Value, x: Value, y: Value) -> Value:
    return ops.where(truth(condition), *promoted(x, y))


def _clip(
    a: Value,
    a_min: Value | None = None,
    a_max: Value | None = None,
    *,
    min: Value | None = None,
    max: Value | None = None,
) -> Value:
    """The slope at a bound is 1, as in PyTorch."""
    for bound, passes in ((a_min or min, operator.lt), (a_max or max, operator.gt)):
        if bound is not None:
            a, limit = promoted(a, bound, least=I64)
            a = ops.where(passes(a, limit), limit, a)
    return a


def _nan_to_num(
    x: Value, copy: bool = True, nan: float = 0, posinf: float | None = None, neginf: float | None = None
) -> Value:
    largest = float(np.finfo((x := floating(x)).dtype).max)
    x = ops.where(ops.equal(x, math.inf), largest if posinf is None else posinf, x)
    x = ops.where(ops.equal(x, -math.inf), -largest if neginf is None else neginf, x)
    return ops.where(ops.is_nan(x), nan, x)


def _round(a: Value, decimals: int = 0) -> Value:
    return ops.cast(ops.apply("round", floating(a) * 10.0**decimals) / 10.0**decimals, a.dtype)


def _einsum(subscripts: str, *operands: Value, optimize: Any = False) -> Value:
    expect(isinstance(subscripts, str), "einsum needs its subscripts as text")
    return contracted(promoted(*operands, least=F32), subscripts)


def _tensordot(a: Value, b: Value, axes: Any = 2) -> Value:
    pairs: Any = (range(-axes, 0), range(axes)) if isinstance(axes, int) else map(np.ravel, axes)
    left, right = ([ops.axis_of(int(i), x.rank) for i in own] for x, own in zip((a, b), pairs, strict=True))
    if len(left) != len(right):
        raise Mismatch(f"tensordot needs as many axes of each operand, not {axes}")
    first, second = [chr(97 + i) for i in range(a.rank)], [chr(65 + i) for i in range(b.rank)]
    for i, j in zip(left, right, strict=True):
        second[j] = first[i]
    kept = [label for label in first + second if (label in first) != (label in second)]
    return _einsum("{},{}->{}".format(*map("".join, (first, second, kept))), a, b)


def _dot(a: Value, b: Value) -> Value:
    return _tensordot(a, b, (-1, max(b.rank - 2, 0)) if a.rank and b.rank else 0)


def _inner(a: Value, b: Value) -> Value:
    return _tensordot(a, b, (-1, -1) if a.rank and b.rank else 0)


def _outer(a: Value, b: Value) -> Value:
    return _tensordot(raveled(a), raveled(b), 0)


def _vecdot(a: Value, b: Value, axis: int = -1) -> Value:
    return _einsum("...i,...i->...", ops.move_axis(a, axis, -1), ops.move_axis(b, axis, -1))


_ON_FLOATS = ("exp", "expm1", "log", "log1p", "sqrt", "erf", "sin", "cos", "tan", "sinh", "cosh", "tanh")

FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{name: _primitive(name) for name in _ON_FLOATS},
    **{f"arc{name}": _primitive(f"a{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"logical_{name}": _logical(name) for name in ("and", "or", "xor", "not")},
    **{f"bitwise_{name}": _primitive(name, BOOL) for name in ("and", "or", "xor")},
    "invert": _primitive("not", BOOL),
    "add": _either("or", "add"),
    "multiply": _either("and", "mul"),
    "subtract": _primitive("sub", I64),
    "divide": _primitive("div"),
    "floor_divide": _on(I64, _floor_divide),
    "remainder": _on(I64, _remainder),
    "power": _primitive("pow", I64),
    "float_power": _primitive("pow"),
    "negative": _primitive("neg", I64),
    "positive": _on(I64, lambda x: x),
    "absolute": _primitive("abs", I64),
    "fabs": _primitive("abs"),
    "sign": _on(I64, lambda x: ops.cast(x > 0, x.dtype) - ops.cast(x < 0, x.dtype)),
    "square": _on(I64, lambda x: x * x),
    "reciprocal": _on(I64, lambda x: 1 / x),
    "hypot": _on(F32, lambda a, b: ops.sqrt(a * a + b * b)),
    "exp2": _on(F32, lambda x: ops.exp(x * math.log(2))),
    "log2": _on(F32, lambda x: ops.log(x) / math.log(2)),
    "log10": _on(F32, lambda x: ops.log(x) / math.log(10)),
    "logaddexp": _on(F32, _log_add_exp),
    "expit": _primitive("sigmoid"),
    "log_expit": _on(F32, lambda x: -_log_add_exp(-x, x.builder.value(0, x.dtype))),
    "xlogy": _on(F32, lambda x, y: x * ops.log(ops.where(ops.equal(x, 0), 1, y))),
    "floor": _rounding("floor"),
    "ceil": _rounding("ceil"),
    "rint": _rounding("round"),
    "round": _round,
    "maximum": _primitive("max", BOOL),
    "minimum": _primitive("min", BOOL),
    "equal": _primitive("eq", BOOL),
    "not_equal": _on(BOOL, lambda a, b: ~ops.equal(a, b)),
    "less": _on(I64, operator.lt),
    "less_equal": _on(I64, operator.le),
    "greater": _on(I64, operator.gt),
    "greater_equal": _on(I64, operator.ge),
    "isnan": _on(F32, ops.is_nan),
    "isinf": _on(F32, lambda x: ops.equal(abs(x), math.inf)),
    "isfinite": _on(F32, lambda x: abs(x) < math.inf),
    "where": _where,
    "clip": _clip,
    "nan_to_num": _nan_to_num,
    "matmul": _on(F32, ops.matmul),
    "dot": _dot,
    "inner": _inner,
    "outer": _outer,
    "vecdot": _vecdot,
    "tensordot": _tensordot,
    "einsum": _einsum,
}

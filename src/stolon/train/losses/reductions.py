"""NumPy's reductions and norms, over `Value`s."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from stolon.core.dims import product
from stolon.core.dtypes import BOOL, F32, I64, DType, limits
from stolon.frontend.operators.reductions import position_of
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.ir.primitive import expect
from stolon.train.losses.calls import as_axes, floating, promoted, raveled, truth

Axes: TypeAlias = int | Sequence[int] | None


def _accumulate(
    combine: str,
    a: Value,
    axis: Axes = None,
    dtype: DType | None = None,
    *,
    keepdims: bool = False,
    where: Value | None = None,
) -> Value:
    a = ops.cast(a, dtype) if dtype else promoted(a, least=I64)[0]
    a = a if where is None else ops.where(truth(where), a, int(combine == "mul"))
    return ops.reduce(a, combine, as_axes(axis, a.rank), keepdims=keepdims)


_sum = partial(_accumulate, "add")


def _extreme(
    combine: str,
    a: Value,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    initial: Value | None = None,
    where: Value | None = None,
) -> Value:
    if where is not None:
        a = ops.where(truth(where), a, limits(a.dtype)[combine == "min"])
    a = ops.reduce(a, combine, as_axes(axis, a.rank), keepdims=keepdims)
    return a if initial is None else ops.apply(combine, *promoted(a, initial))


def _quantify(combine: str, a: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
    return _extreme(combine, truth(a), axis, keepdims=keepdims)


def _count_nonzero(a: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
    return _sum(truth(a), axis, keepdims=keepdims)


def _count(a: Value, axis: Axes, keepdims: bool, where: Value | None) -> Value:
    if where is None:
        return a.builder.value(product(a.shape[i] for i in as_axes(axis, a.rank)), a.dtype)
    return _sum(ops.broadcast_to(truth(where), a.shape), axis, a.dtype, keepdims=keepdims)


def _mean(
    a: Value,
    axis: Axes = None,
    dtype: DType | None = None,
    *,
    keepdims: bool = False,
    where: Value | None = None,
) -> Value:
    a = floating(ops.cast(a, dtype or a.dtype))
    return _sum(a, axis, keepdims=keepdims, where=where) / _count(a, axis, keepdims, where)


def _average(a: Value, axis: Axes = None, weights: Value | None = None, *, keepdims: bool = False) -> Value:
    if weights is None:
        return _mean(a, axis, keepdims=keepdims)
    a, weights = promoted(a, weights, least=F32)
    if weights.rank != a.rank:
        axes = as_axes(axis, a.rank)
        expect(weights.rank == len(axes) == 1, "weights need the array's shape, or that of one axis")
        weights = ops.unsqueeze(weights, *(i for i in range(a.rank) if i not in axes))
    return _sum(a * weights, axis, keepdims=keepdims) / _sum(weights, axis, keepdims=keepdims)


def _spread(
    is_root: bool,
    a: Value,
    axis: Axes = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    where: Value | None = None,
) -> Value:
    centred = floating(a) - _mean(a, axis, keepdims=True, where=where)
    squares = _sum(centred * centred, axis, keepdims=keepdims, where=where)
    variance = squares / (_count(centred, axis, keepdims, where) - ddof)
    return ops.sqrt(variance) if is_root else variance


def _vector_norm(x: Value, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Value:
    x = floating(x)
    if ord in (math.inf, -math.inf):
        return _extreme("max" if ord > 0 else "min", abs(x), axis, keepdims=keepdims)
    terms = ops.cast(truth(x), x.dtype) if ord == 0 else x * x if ord == 2 else ops.apply("pow", abs(x), ord)
    total = _sum(terms, axis, keepdims=keepdims)
    return total if ord in (0, 1) else ops.sqrt(total) if ord == 2 else ops.apply("pow", total, 1 / ord)


def _norm(x: Value, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Value:
    is_plain = ord in (None, "fro")
    expect(is_plain or len(as_axes(axis, x.rank)) == 1, "of a matrix's norms, only Frobenius's can be traced")
    return _vector_norm(x, axis=axis, keepdims=keepdims, ord=2 if is_plain else ord)


def _log_sum_exp(a: Value, axis: Axes = 0, *, keepdims: bool = False) -> Value:
    axes = as_axes(axis, a.rank)
    peak = ops.apply("floor", ops.reduce(floating(a), "max", axes))  # a whole number has no gradient
    peak = ops.where(abs(peak) < math.inf, peak, 0)
    result = peak + ops.log(ops.reduce(ops.exp(floating(a) - peak), "add", axes))
    return result if keepdims else ops.squeeze(result, *axes)


def _position(combine: str, a: Value, axis: int | None = None, *, keepdims: bool = False) -> Value:
    flat = promoted(raveled(a) if axis is None else a, least=I64)[0]
    position = position_of(flat, combine, axis or 0)
    if axis is None:
        return ops.reshape(position, [1] * a.rank * keepdims)
    return position if keepdims else ops.squeeze(position, axis)


def _cumulate(combine: str, a: Value, axis: int | None = None) -> Value:
    a = raveled(a) if axis is None else a
    return ops.cumulate(ops.cast(a, I64) if a.dtype == BOOL else a, combine, axis or 0)


FUNCTIONS: dict[str, Callable[..., Value]] = {
    "sum": _sum,
    "prod": partial(_accumulate, "mul"),
    **{prefix + name: partial(_extreme, name) for name in ("max", "min") for prefix in ("", "a")},
    **{f"arg{name}": partial(_position, name) for name in ("max", "min")},
    "any": partial(_quantify, "max"),
    "all": partial(_quantify, "min"),
    "count_nonzero": _count_nonzero,
    "mean": _mean,
    "average": _average,
    "var": partial(_spread, False),
    "std": partial(_spread, True),
    "norm": _norm,
    "vector_norm": _vector_norm,
    "logaddexp.reduce": _log_sum_exp,
    "cumsum": partial(_cumulate, "add"),
    "cumprod": partial(_cumulate, "mul"),
}

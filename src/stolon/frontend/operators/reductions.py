"""Reductions, running reductions, and the softmax family."""

import math
from collections.abc import Callable, Sequence

from stolon.core.dims import product
from stolon.core.dtypes import F64, I64, is_integer
from stolon.frontend.registry import Context, operator
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.ir.primitive import expect
from stolon.ir.reading import read_ints

Axes = Sequence[int]


def _as_float(x: Value) -> Value:
    return ops.cast(x, F64) if is_integer(x.dtype) else ops.widen(x)


def lp_power(x: Value, p: float) -> Value:
    expect(p > 0, f"p must be positive, got {p}")
    return abs(x) if p == 1 else x * x if p == 2 else ops.apply("pow", abs(x), p)


def lp_root(x: Value, p: float) -> Value:
    return x if p == 1 else ops.sqrt(x) if p == 2 else ops.apply("pow", x, 1 / p)


def lp_norm(x: Value, p: float, axes: Axes) -> Value:
    return lp_root(ops.reduce(lp_power(x, p), "add", axes), p)


def _mean(x: Value, axes: Axes) -> Value:
    """The mean of narrow integers fits their type even when their sum does not."""
    return ops.mean(ops.cast(x, I64) if is_integer(x.dtype) and x.dtype.itemsize < 8 else x, axes)


def log_sum_exp(x: Value, axes: Axes) -> Value:
    peak = ops.reduce(x, "max", axes)
    shift = ops.where(abs(peak) < math.inf, peak, 0)  # an infinite shift would turn every term into NaN
    return ops.log(ops.reduce(ops.exp(x - shift), "add", axes)) + shift


# Each keeps the reduced axes, and may answer in a wider type.
_REDUCTIONS: dict[str, Callable[[Value, Axes], Value]] = {
    "ReduceSum": lambda x, axes: ops.reduce(x, "add", axes),
    "ReduceProd": lambda x, axes: ops.reduce(x, "mul", axes),
    "ReduceMax": lambda x, axes: ops.reduce(x, "max", axes),
    "ReduceMin": lambda x, axes: ops.reduce(x, "min", axes),
    "ReduceMean": _mean,
    "ReduceL1": lambda x, axes: lp_norm(x, 1, axes),
    "ReduceL2": lambda x, axes: lp_norm(_as_float(x), 2, axes),
    "ReduceSumSquare": lambda x, axes: ops.reduce(x * x, "add", axes),
    "ReduceLogSum": lambda x, axes: ops.log(ops.reduce(_as_float(x), "add", axes)),
    "ReduceLogSumExp": lambda x, axes: log_sum_exp(_as_float(x), axes),
}


@operator(*_REDUCTIONS)
def reduction(
    context: Context,
    x: Value,
    axes_input: Value | None = None,
    *,
    axes: Axes = (),
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    """The axes are an attribute in older opsets, and an input in newer ones."""
    if axes_input is not None:
        axes = read_ints(axes_input)
    if not axes and not noop_with_empty_axes:
        axes = range(x.rank)
    y = ops.cast(_REDUCTIONS[context.op_type](x, axes), x.dtype)
    return y if keepdims else ops.squeeze(y, *axes)


@operator("ArgMax", "ArgMin")
def arg_extreme(
    context: Context, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Value:
    x.builder.assume.require_at_most(1, x.shape[ops.axis_of(axis, x.rank)], "the axis is empty")
    combine = "max" if context.op_type == "ArgMax" else "min"
    position = position_of(x, combine, axis, last=bool(select_last_index))
    return position if keepdims else ops.squeeze(position, axis)


def position_of(x: Value, combine: str, axis: int, *, last: bool = False) -> Value:
    """Where the max or min lies along `axis`. As in NumPy, a NaN beats every number."""
    size = x.shape[ops.axis_of(axis, x.rank)]
    wins = ops.equal(x, ops.reduce(x, combine, [axis]))
    if not is_integer(x.dtype):
        wins = wins | ops.is_nan(x)
    positions = ops.where(wins, ops.iota(x.builder, size, axis, x.rank), 0 if last else size - 1)
    return ops.reduce(positions, "max" if last else "min", [axis])


@operator("CumSum", "CumProd")
def running_total(
    context: Context, x: Value, axis_input: Value, *, exclusive: int = 0, reverse: int = 0
) -> Value:
    axis = ops.axis_of(read_ints(ops.reshape(axis_input, ()))[0], x.rank)
    combine, neutral = ("add", 0) if context.op_type == "CumSum" else ("mul", 1)
    if reverse:
        x = ops.flip(x, axis)
    if exclusive:
        x = ops.pad(x, [(1, -1) if i == axis else (0, 0) for i in range(x.rank)], neutral)
    y = ops.cumulate(x, combine, axis)
    return ops.flip(y, axis) if reverse else y


@operator("LogCumSumExp")
def running_log_sum_exp(x: Value, *, axis: int = 0) -> Value:
    """No single shift is stable for every prefix, so this is not a composition of `cumulate`."""
    axis, wide = ops.axis_of(axis, x.rank), ops.widen(x)
    (y,) = x.builder.host("running_log_sum_exp", [wide], [(wide.dtype, x.shape)], axis=axis)
    return ops.cast(y, x.dtype)


def log_softmax(x: Value, axis: int) -> Value:
    shifted = x - ops.reduce(x, "max", [axis])
    # The peak's own term is 1. Keeping it out of the sum saves the digits of a near-certain class.
    is_peak = ops.equal(shifted, 0)
    peaks = ops.reduce(ops.cast(is_peak, shifted.dtype), "add", [axis])
    rest = ops.reduce(ops.where(is_peak, 0, ops.exp(shifted)), "add", [axis])
    return shifted - ops.apply("log1p", rest + (peaks - 1))


def _hardmax(x: Value, axis: int) -> Value:
    winner = position_of(x, "max", axis)
    return ops.cast(ops.equal(ops.iota(x.builder, x.shape[axis], axis, x.rank), winner), x.dtype)


_SOFTMAXES = {"Softmax": ops.softmax, "LogSoftmax": log_softmax, "Hardmax": _hardmax}


@operator(*_SOFTMAXES, since=13)
def softmax(context: Context, x: Value, *, axis: int = -1) -> Value:
    return _SOFTMAXES[context.op_type](x, axis)


@operator(*_SOFTMAXES)
def softmax_of_trailing_axes(context: Context, x: Value, *, axis: int = 1) -> Value:
    """Older opsets treat `axis` and all that follow it as one."""
    axis = ops.axis_of(axis, x.rank)
    rows = ops.reshape(x, (*x.shape[:axis], product(x.shape[axis:])))
    return ops.reshape(softmax(context, rows), x.shape)

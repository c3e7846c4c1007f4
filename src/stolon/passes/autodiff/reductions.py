"""Gradients of reductions, running reductions and softmax."""

from stolon.core.dtypes import I64
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.passes.autodiff.rule import Rule, by_operand, nan_as_zero


def without_zeros(x: Value) -> Value:
    return ops.where(ops.equal(x, 0), 1, x)


def product_of_others(x: Value, rest: Value, zeros: Value) -> Value:
    """A product without its factor `x`, from the count of its `zeros` and the product of the `rest`."""
    return ops.where(ops.equal(zeros, ops.cast(ops.equal(x, 0), I64)), rest / without_zeros(x), 0)


def _reduce(g: Value, y: Value, x: Value, *, combine: str, axes: tuple[int, ...]) -> Value:
    if combine == "add":
        return ops.broadcast_to(g, x.shape)
    if combine == "mul":
        zeros = ops.reduce(ops.cast(ops.equal(x, 0), I64), "add", axes)
        return g * product_of_others(x, ops.reduce(without_zeros(x), "mul", axes), zeros)
    wins = ops.cast(ops.equal(x, y), g.dtype)
    return wins * (g / ops.reduce(wins, "add", axes))  # LogSoftmax relies on ties sharing evenly


def _softmax(g: Value, y: Value, _: Value, *, axis: int) -> Value:
    y = nan_as_zero(y)
    return y * (g - ops.reduce(g * y, "add", [axis]))


def _sums_to_the_end(x: Value, axis: int) -> Value:
    return ops.flip(ops.cumulate(ops.flip(x, axis), "add", axis), axis)


def _cumulate(g: Value, y: Value, x: Value, *, combine: str, axis: int) -> Value:
    if combine == "add":
        return _sums_to_the_end(g, axis)
    if combine != "mul":
        raise NotImplementedError(f"no operator has a running {combine}")
    # Dividing by the element is right before the first zero and, as 0 / 1, after it.
    is_zero = ops.equal(x, 0)
    is_first_zero = is_zero & ops.equal(ops.cumulate(ops.cast(is_zero, I64), "add", axis), 1)
    bridged = ops.cumulate(ops.where(is_first_zero, 1, x), "mul", axis)
    elsewhere = _sums_to_the_end(g * y, axis) / without_zeros(x)
    return ops.where(is_first_zero, _sums_to_the_end(g * bridged, axis), elsewhere)


def _running_log_sum_exp(g: Value, y: Value, x: Value, *, axis: int) -> Value:
    """With weights exp(x[i] - y[j]) for i <= j, none of which can overflow."""
    earlier, later = (ops.iota(g.builder, x.shape[axis], i, x.rank + 1) for i in (axis, axis + 1))
    weights = ops.exp(ops.unsqueeze(x, axis + 1) - ops.unsqueeze(y, axis))
    terms = ops.where(earlier <= later, weights * ops.unsqueeze(g, axis), 0)
    return ops.reduce(terms, "add", [axis + 1], keepdims=False)


RULES: dict[str, Rule] = {
    "reduce": by_operand(_reduce),
    "cumulate": by_operand(_cumulate),
    "softmax": by_operand(_softmax),
    "running_log_sum_exp": by_operand(_running_log_sum_exp),
}

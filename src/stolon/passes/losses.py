"""The losses. Each takes the model's output and the target, and gives the terms of a mean."""

from collections.abc import Callable
from typing import NamedTuple

from stolon.core.dims import Dim, product
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.ir.primitive import expect
from stolon.program.objective import IGNORED


class Mean(NamedTuple):
    total: Value
    terms: Value | Dim


def cross_entropy(logits: Value, labels: Value) -> Mean:
    expect(logits.rank > 0, "the output is a scalar, and so has no classes")
    *samples, classes = logits.shape
    labels = ops.with_shape(labels, samples, "the target needs one class for each row of the output")
    ignored = ops.equal(labels, IGNORED)
    # This lookup reports a label that is out of range. It would count a negative one from the end.
    numbers = ops.iota(logits.builder, classes)
    labels = ops.gather(numbers, ops.where(ignored, 0, ops.where(labels < 0, classes, labels)))
    # Any shift near the peak keeps the sum in range, and one that is a whole number has no gradient.
    shifted = logits - ops.apply("floor", ops.reduce(logits, "max", [-1]))
    picked = ops.where(ops.equal(numbers, ops.unsqueeze(labels, -1)), shifted, 0)
    losses = ops.log(ops.reduce(ops.exp(shifted), "add", [-1])) - ops.reduce(picked, "add", [-1])
    return _mean(losses, ops.unsqueeze(ignored, -1))


def binary_cross_entropy(logits: Value, target: Value) -> Mean:
    target = _like(target, logits)
    ignored, is_positive = ops.equal(target, IGNORED), logits > 0
    # Each side of 0 has a form that cannot overflow. `max` and `abs` would have the wrong slope at 0 itself.
    towards_zero = ops.where(is_positive, -logits, logits)
    softplus = ops.where(is_positive, logits, 0) + ops.apply("log1p", ops.exp(towards_zero))
    return _mean(softplus - logits * target, ignored)


def mse(output: Value, target: Value) -> Mean:
    error = output - _like(target, output)
    return mean(error * error)


def mean(x: Value) -> Mean:
    return Mean(ops.reduce(x, "add", range(x.rank), keepdims=False), product(x.shape))


def _like(target: Value, output: Value) -> Value:
    return ops.cast(ops.with_shape(target, output.shape, "the target needs the output's shape"), output.dtype)


def _mean(losses: Value, ignored: Value) -> Mean:
    terms = ops.where(ignored, 0, losses), ops.cast(~ignored, losses.dtype)
    total, count = (ops.reduce(x, "add", range(x.rank), keepdims=False) for x in terms)
    return Mean(total, count)


LOSSES: dict[str, Callable[[Value, Value], Mean]] = {
    loss.__name__: loss for loss in (cross_entropy, binary_cross_entropy, mse)
}

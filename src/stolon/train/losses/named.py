"""The built-in losses. Each reads one output, and the target, which is the last array of a batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from stolon.core.dims import product
from stolon.core.dtypes import I64, is_float
from stolon.core.errors import InputError, ModelError
from stolon.frontend.operators.reductions import position_of
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.ir.primitive import Mismatch, expect
from stolon.program.objective import Mean
from stolon.train.checks import check_range
from stolon.train.losses.large_heads import by_parts

IGNORED = -100  # a target that the cross-entropies leave out


@dataclass(frozen=True)
class BuiltinLoss:
    name: ClassVar[str]

    def of(self, output: Value, target: Value) -> Mean:
        raise NotImplementedError


@dataclass(frozen=True)
class OnOutput:
    """A built-in loss with the name of the output that it reads. With none, that output is the loss."""

    loss: BuiltinLoss | None
    output: str

    @property
    def name(self) -> str:
        return self.loss.name if self.loss else "mean"

    def mean(self, outputs: Sequence[Value], batch: Sequence[Value]) -> Mean:
        (output,) = outputs
        if not is_float(output.dtype):
            raise ModelError(f"the output {self.output!r} is {output.dtype}; choose a float one with output=")
        try:
            return self.loss.of(ops.widen(output), batch[-1]) if self.loss else _mean(ops.widen(output))
        except Mismatch as error:
            raise InputError(f"{self.name} on the output {self.output!r}: {error}") from error


@dataclass(frozen=True)
class CrossEntropy(BuiltinLoss):
    """As PyTorch's, on logits whose classes are last. `weight` has a number for each class.

    The target holds the numbers of classes, of which -100 is ignored, or else a probability for each class.
    """

    weight: Any = None
    label_smoothing: float = 0

    name = "cross_entropy"

    def __post_init__(self) -> None:
        if (smoothing := check_range("label_smoothing", self.label_smoothing)) > 1:
            raise InputError(f"label_smoothing must be from 0 to 1, not {smoothing}")
        object.__setattr__(self, "label_smoothing", smoothing)
        if self.weight is not None:
            if np.ndim(weights := np.asarray(self.weight).tolist()) != 1:
                raise InputError(f"weight is a list with a number for each class, not {self.weight!r}")
            object.__setattr__(self, "weight", tuple(check_range("a class's weight", x) for x in weights))

    def of(self, output: Value, target: Value) -> Mean:
        expect(output.rank > 0, "the output is a scalar, and so has no classes")
        if is_float(target.dtype):
            return self._of_probabilities(output, _like(target, output))
        error = "the target needs one class for each row of the output"
        return by_parts(self._of_labels, output, ops.with_shape(target, output.shape[:-1], error))

    def _of_labels(self, logits: Value, labels: Value) -> Mean:
        classes, smoothing, labels = logits.shape[-1], self.label_smoothing, ops.unsqueeze(labels, -1)
        ignored, numbers = ops.equal(labels, IGNORED), ops.iota(logits.builder, classes)
        # This lookup reports a label that is out of range. It would count a negative one from the end.
        labels = ops.gather(numbers, ops.where(ignored, 0, ops.where(labels < 0, classes, labels)))
        (shifted, log_sum), weights = _normalised(logits), self._weights(logits)
        losses = log_sum - ops.reduce(ops.where(ops.equal(numbers, labels), shifted, 0), "add", [-1])
        counted = ops.cast(~ignored, logits.dtype)
        if weights:
            losses, counted = (x * ops.gather(weights, labels) for x in (losses, counted))
        if smoothing:
            to_all = ops.reduce((log_sum - shifted) * (weights or 1), "add", [-1])
            losses = losses * (1 - smoothing) + to_all / classes * smoothing
        hits = _hits(ops.equal(position_of(logits, "max", -1), labels), ~ignored)
        return Mean(_sum(ops.where(ignored, 0, losses)), _sum(counted), hits)

    def _of_probabilities(self, logits: Value, target: Value) -> Mean:
        shifted, log_sum = _normalised(logits)
        classes = logits.builder.value(logits.shape[-1], logits.dtype)
        shares = target * (1 - self.label_smoothing) + self.label_smoothing / classes
        losses = ops.where(ops.equal(shares, 0), 0, log_sum - shifted) * shares * (self._weights(logits) or 1)
        is_right = ops.equal(position_of(logits, "max", -1), position_of(target, "max", -1))
        return Mean(_sum(losses), product(logits.shape[:-1]), _hits(is_right, is_right | ~is_right))

    def _weights(self, logits: Value) -> Value | None:
        if self.weight is None:
            return None
        error = "weight needs a number for each class"
        logits.builder.assume.require_equal(len(self.weight), logits.shape[-1], error)
        return logits.builder.constant(self.weight, logits.dtype)


@dataclass(frozen=True)
class BinaryCrossEntropy(BuiltinLoss):
    name = "binary_cross_entropy"

    def of(self, output: Value, target: Value) -> Mean:
        target = _like(target, output)
        ignored, is_positive = ops.equal(target, IGNORED), output > 0
        # Each side of 0 has a form that cannot overflow. `max` and `abs` have the wrong slope at 0 itself.
        towards_zero = ops.where(is_positive, -output, output)
        softplus = ops.where(is_positive, output, 0) + ops.apply("log1p", ops.exp(towards_zero))
        losses, hits = softplus - output * target, _hits(ops.equal(is_positive, target > 0.5), ~ignored)
        return Mean(_sum(ops.where(ignored, 0, losses)), _sum(ops.cast(~ignored, output.dtype)), hits)


@dataclass(frozen=True)
class MeanSquaredError(BuiltinLoss):
    name = "mse"

    def of(self, output: Value, target: Value) -> Mean:
        error = output - _like(target, output)
        return _mean(error * error)


LOSSES = {loss.name: loss for loss in (CrossEntropy(), BinaryCrossEntropy(), MeanSquaredError())}


def _normalised(logits: Value) -> tuple[Value, Value]:
    """Two terms whose difference is the log of the softmax."""
    # Any shift near the peak keeps the sum in range, and one that is a whole number has no gradient.
    shifted = logits - ops.apply("floor", ops.reduce(logits, "max", [-1]))
    return shifted, ops.log(ops.reduce(ops.exp(shifted), "add", [-1]))


def _like(target: Value, output: Value) -> Value:
    return ops.cast(ops.with_shape(target, output.shape, "the target needs the output's shape"), output.dtype)


def _sum(x: Value) -> Value:
    return ops.reduce(x, "add", range(x.rank), keepdims=False)


def _mean(x: Value) -> Mean:
    return Mean(_sum(x), product(x.shape))


def _hits(is_right: Value, is_judged: Value) -> tuple[Value, Value]:
    right, judged = (_sum(ops.cast(x, I64)) for x in (is_right & is_judged, is_judged))
    return right, judged

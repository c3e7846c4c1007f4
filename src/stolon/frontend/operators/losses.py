"""Classification losses. Scores are `[batch, classes, ...]`, and labels `[batch, ...]`."""

from collections.abc import Sequence
from typing import Any

from stolon.core.dtypes import I64
from stolon.frontend.operators.reductions import log_softmax
from stolon.frontend.registry import operator
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.ir.primitive import expect


@operator("NegativeLogLikelihoodLoss", since=12)
def negative_log_likelihood_loss(
    scores: Value,
    labels: Value,
    class_weights: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Value:
    expect(scores.rank > 1, f"{scores} has no class axis")
    expect(reduction in ("none", "sum", "mean"), f"the reduction cannot be {reduction!r}")
    builder, (batch, classes, *others) = scores.builder, scores.shape
    labels = ops.with_shape(ops.cast(labels, I64), (batch, *others), "the labels do not fit the scores")
    ignored = builder.constant(False) if ignore_index is None else ops.equal(labels, ignore_index)
    # A gather would count a negative label from the end. Sent past the end, it is reported.
    labels = ops.where(ignored, 0, ops.where(labels < 0, classes, labels))

    first, *rest = (ops.iota(builder, size, axis, labels.rank) for axis, size in enumerate(labels.shape))
    losses = -ops.gather(ops.widen(scores), first, labels, *rest)
    weights = ops.full(builder, labels.shape, 1, losses.dtype)
    if class_weights is not None:
        class_weights = ops.with_shape(class_weights, [classes], "each class needs a weight")
        weights = ops.gather(ops.cast(class_weights, losses.dtype), labels)
    losses, weights = ops.where(ignored, 0, losses * weights), ops.where(ignored, 0, weights)
    if reduction == "none":
        return ops.cast(losses, scores.dtype)
    total, weight = (ops.reduce(v, "add", range(labels.rank), keepdims=False) for v in (losses, weights))
    return ops.cast(total if reduction == "sum" else total / weight, scores.dtype)


@operator("SoftmaxCrossEntropyLoss", since=12)
def softmax_cross_entropy_loss(
    scores: Value, labels: Value, class_weights: Value | None = None, **options: Any
) -> Sequence[Value]:
    log_probabilities = log_softmax(ops.widen(scores), 1)
    loss = negative_log_likelihood_loss(log_probabilities, labels, class_weights, **options)
    return ops.cast(loss, scores.dtype), ops.cast(log_probabilities, scores.dtype)

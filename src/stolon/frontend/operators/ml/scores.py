"""What classifiers and regressors share: rows of features in, and transformed scores and labels out."""

import math
from collections.abc import Sequence

import numpy as np

from stolon.core.dtypes import F32, F64, I64, OBJECT, Array, DType, is_float, is_integer
from stolon.frontend.operators.reductions import position_of
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.ir.primitive import expect

TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")  # in the order of their codes


def numbers(x: Value, dtype: DType = F32) -> Value:
    expect(is_float(x.dtype) or is_integer(x.dtype), f"needs numbers, got {x}")
    return ops.cast(x, dtype)


def rows_of(x: Value, dtype: DType = F32) -> Value:
    expect(x.rank in (1, 2), f"needs one row of features or a batch of them, got {x}")
    return numbers(x if x.rank == 2 else ops.unsqueeze(x, 0), dtype)


def class_labels(integers: Sequence[int], strings: Sequence[str]) -> Array:
    return np.array(strings, OBJECT) if strings else np.array(integers, I64)


def best_label(labels: Array, scores: Value) -> Value:
    """That of each row's highest score, or of the first among equals."""
    expect(len(labels) == scores.shape[1], f"has {len(labels)} labels for {scores.shape[1]} classes")
    return label_at(labels, position_of(scores, "max", 1))


def label_at(labels: Array, positions: Value) -> Value:
    return ops.gather(positions.builder.constant(labels), ops.squeeze(ops.cast(positions, I64), 1))


def transformed(scores: Value, transform: str) -> Value:
    """As in ONNX Runtime, a lone score skips a softmax, which could only give 1."""
    expect(transform in TRANSFORMS, f"{transform!r} is no post_transform")
    if transform == "LOGISTIC":
        return ops.apply("sigmoid", scores)
    if transform == "PROBIT":
        return _probit(scores)
    if transform == "NONE" or scores.shape[1] == 1:
        return scores
    if transform == "SOFTMAX":
        return ops.softmax(scores, 1)
    is_zero = abs(scores) <= 1e-7
    return ops.where(is_zero, 0, ops.softmax(ops.where(is_zero, -math.inf, scores), 1))


def both_classes(score: Value, transform: str, *, is_probability: bool) -> Value:
    """The transformed scores of two classes, of which the model gives only the second's."""
    first = 1 - score if is_probability and transform != "LOGISTIC" else -score
    return ops.concat([transformed(first, transform), transformed(score, transform)], 1)


def _probit(p: Value) -> Value:
    """Winitzki's approximation to the inverse of erf, which ONNX Runtime and ONNX's evaluator use."""
    a, x = 0.147, 2 * ops.cast(p, F64) - 1  # the roots below cancel, so float32 would lose most digits
    log = ops.log(1 - x * x)
    middle = 2 / (math.pi * a) + log / 2
    size = ops.sqrt(2 * ops.maximum(ops.sqrt(middle * middle - log / a) - middle, 0))
    return ops.cast(ops.where(x < 0, -size, size), p.dtype)

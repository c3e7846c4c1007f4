"""Linear models, support vector machines in LIBSVM's layout, and the distances between rows."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from stolon.core.dtypes import F32, I64, Array, is_float
from stolon.frontend.operators.ml import DOMAIN
from stolon.frontend.operators.ml.scores import (
    best_label,
    both_classes,
    class_labels,
    label_at,
    rows_of,
    transformed,
)
from stolon.frontend.registry import operator
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.ir.primitive import expect

LEAST_PROBABILITY = 1e-7  # of one class against another, as in LIBSVM


@operator("LinearRegressor", domain=DOMAIN)
def linear_regressor(
    x: Value,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    targets: int = 1,
    post_transform: str = "NONE",
) -> Value:
    return transformed(_affine(x, coefficients, intercepts, targets), post_transform)


@operator("LinearClassifier", domain=DOMAIN)
def linear_classifier(
    x: Value,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> tuple[Value, Value]:
    """`multi_class` only says how the model was trained."""
    labels = class_labels(classlabels_ints, classlabels_strings)
    is_one_row = x.shape[-1:] == (len(coefficients),)
    scores = _affine(x, coefficients, intercepts, len(intercepts) or (1 if is_one_row else len(labels)))
    if (scores.shape[1], len(labels)) == (1, 2):
        return label_at(labels, scores > 0), both_classes(scores, post_transform, is_probability=True)
    return best_label(labels, scores), transformed(scores, post_transform)


def _affine(x: Value, coefficients: Sequence[float], intercepts: Sequence[float], width: int) -> Value:
    expect(len(intercepts) in (0, width), f"has {len(intercepts)} intercepts for {width} targets")
    products = _inner_products(rows_of(x), _matrix("coefficients", coefficients, width))
    return products + x.builder.constant(intercepts, F32) if intercepts else products


@operator("CDist", domain="com.microsoft")
def distances(a: Value, b: Value, *, metric: str = "sqeuclidean") -> Value:
    expect(metric in ("sqeuclidean", "euclidean"), f"the metric is euclidean or sqeuclidean, not {metric!r}")
    expect(a.rank == b.rank == 2 and is_float(a.dtype), f"needs two matrices of floats, got {a} and {b}")
    squares = _squared_distances(ops.with_shape(a, (a.shape[0], b.shape[1]), "the rows differ in length"), b)
    return ops.sqrt(squares) if metric == "euclidean" else squares


@operator("SVMRegressor", domain=DOMAIN)
def svm_regressor(
    x: Value,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    n_supports: int = 0,
    support_vectors: Sequence[float] = (),
    kernel_type: str = "LINEAR",
    kernel_params: Sequence[float] = (),
    one_class: int = 0,
    post_transform: str = "NONE",
) -> Value:
    expect(len(rho) > 0, "rho is empty")
    rows = rows_of(x)
    if n_supports:
        expect(len(coefficients) == n_supports, "each support vector needs one coefficient")
        rows = _kernel(
            rows, _matrix("support_vectors", support_vectors, n_supports), kernel_type, kernel_params
        )
    scores = _inner_products(rows, _matrix("coefficients", coefficients, 1)) + rho[0]
    if one_class:
        return ops.where(scores > 0, x.builder.constant(1, F32), -1)
    return transformed(scores, post_transform)


@operator("SVMClassifier", domain=DOMAIN)
def svm_classifier(
    x: Value,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    vectors_per_class: Sequence[int] = (),
    support_vectors: Sequence[float] = (),
    kernel_type: str = "LINEAR",
    kernel_params: Sequence[float] = (),
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    post_transform: str = "NONE",
) -> tuple[Value, Value]:
    """With support vectors, each pair of classes has a score and a vote, and the votes choose the label."""
    labels, constant = class_labels(classlabels_ints, classlabels_strings), x.builder.constant
    classes, rows = len(labels), rows_of(x)
    expect(classes > 0 and len(rho) > 0, "needs class labels and rho")
    if not any(vectors_per_class):
        scores = _inner_products(rows, _matrix("coefficients", coefficients, classes)) + rho[0]
        return best_label(labels, scores), transformed(scores, post_transform)

    pairs = classes * (classes - 1) // 2
    expect(len(vectors_per_class) == classes and min(vectors_per_class) >= 0, "each class needs its vectors")
    expect(len(rho) == pairs, f"rho needs a value for each of the {pairs} pairs of classes")
    expect(
        len(prob_a) == len(prob_b) in (0, pairs), "prob_a and prob_b need a value for each pair of classes"
    )
    vectors = _matrix("support_vectors", support_vectors, sum(vectors_per_class))
    duals = _matrix("coefficients", coefficients, classes - 1)
    expect(duals.shape[1] == len(vectors), "each support vector needs a coefficient for each other class")
    kernel = _kernel(rows, vectors, kernel_type, kernel_params)
    scores = _pair_scores(kernel, duals, vectors_per_class) + constant(rho, F32)

    wins = ops.cast(scores > 0, I64)
    label = best_label(labels, ops.reduce(_by_class(wins, classes), "add", [2], keepdims=False))
    if prob_a:
        odds = ops.apply("sigmoid", -(scores * constant(prob_a, F32) + constant(prob_b, F32)))
        beats = _by_class(ops.clip(odds, LEAST_PROBABILITY, 1 - LEAST_PROBABILITY), classes)
        loses, (i, j) = ops.transpose(beats, (0, 2, 1)), (ops.iota(x.builder, classes, n, 3) for n in (1, 2))
        q = ops.where(ops.equal(i, j), ops.reduce(loses * loses, "add", [2]), -beats * loses)
        scores = x.builder.emit("couple_pairs", q)
    elif classes == 2:
        return label, both_classes(scores, post_transform, is_probability=post_transform != "NONE")
    return label, transformed(scores, post_transform)


def _kernel(rows: Value, vectors: Array, kind: str, parameters: Sequence[float]) -> Value:
    expect(kind in ("LINEAR", "POLY", "RBF", "SIGMOID"), f"{kind!r} is no kernel_type")
    expect(len(parameters) in (0, 3), "the kernel_params are gamma, coef0 and degree")
    gamma, offset, degree = parameters or (0.0, 0.0, 0.0)
    if kind == "RBF":
        rows = _with_features(rows, vectors.shape[1])
        return ops.exp(-gamma * _squared_distances(rows, rows.builder.constant(vectors)))
    products = _inner_products(rows, vectors)
    if kind == "POLY":
        return ops.apply("pow", gamma * products + offset, degree)
    return ops.apply("tanh", gamma * products + offset) if kind == "SIGMOID" else products


def _squared_distances(a: Value, b: Value) -> Value:
    """From differences: expanding the square into a matmul would cancel for points far from 0."""
    difference = ops.unsqueeze(a, 1) - b
    return ops.reduce(difference * difference, "add", [2], keepdims=False)


def _pair_scores(kernel: Value, duals: Array, vectors_per_class: Sequence[int]) -> Value:
    """For each pair of classes i < j, the weighted sum over the support vectors of both.

    A vector has no coefficient for its own class, so i's count against j in row j - 1, and j's in row i.
    """
    others = len(duals)
    if others == 1:
        return _inner_products(kernel, duals)
    spans = pairwise(accumulate(vectors_per_class, initial=0))
    parts = [_inner_products(ops.narrow(kernel, 1, a, b - a), duals[:, a:b]) for a, b in spans]
    sums, (i, j) = ops.concat(parts, 1), np.triu_indices(others + 1, 1)
    of_i, of_j = (kernel.builder.constant(at, I64) for at in (i * others + j - 1, j * others + i))
    return ops.gather(sums, of_i, axis=1) + ops.gather(sums, of_j, axis=1)


def _by_class(shares: Value, classes: int) -> Value:
    """From the share that i takes of each pair i < j, that of any class against any other, as `[N, i, j]`."""
    pair = np.zeros((classes, classes), I64)
    pair[np.triu_indices(classes, 1)] = np.arange(classes * (classes - 1) // 2)
    first = ops.gather(shares, shares.builder.constant(pair + pair.T), axis=1)
    i, j = (ops.iota(shares.builder, classes, axis, 3) for axis in (1, 2))
    return ops.where(i < j, first, ops.where(j < i, 1 - first, 0))


def _matrix(name: str, values: Sequence[float], height: int) -> Array:
    expect(
        0 < height <= len(values) and len(values) % height == 0,
        f"the {len(values)} {name} do not make {height} rows",
    )
    return np.array(values, F32).reshape(height, -1)


def _with_features(rows: Value, count: int) -> Value:
    return ops.with_shape(rows, (rows.shape[0], count), f"the model takes {count} features")


def _inner_products(rows: Value, vectors: Array) -> Value:
    return ops.matmul(_with_features(rows, vectors.shape[1]), rows.builder.constant(vectors.T.copy()))

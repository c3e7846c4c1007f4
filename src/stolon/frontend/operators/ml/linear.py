"""Linear classifiers and regressors."""

from collections.abc import Sequence

from stolon.core.dtypes import F32
from stolon.frontend.operators.ml import DOMAIN
from stolon.frontend.operators.ml.scores import (
    best_label,
    binary_label,
    both_classes,
    class_labels,
    inner_products,
    matrix,
    rows_of,
    transformed,
)
from stolon.frontend.registry import operator
from stolon.ir.graph import Value
from stolon.ir.primitive import expect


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
        return binary_label(labels, scores > 0), both_classes(scores, post_transform, is_probability=True)
    return best_label(labels, scores), transformed(scores, post_transform)


def _affine(x: Value, coefficients: Sequence[float], intercepts: Sequence[float], width: int) -> Value:
    expect(len(intercepts) in (0, width), f"has {len(intercepts)} intercepts for {width} targets")
    products = inner_products(rows_of(x), matrix("coefficients", coefficients, width))
    return products + x.builder.constant(intercepts, F32) if intercepts else products

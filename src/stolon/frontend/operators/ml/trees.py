"""Tree ensembles. Their tables are constants that one primitive walks, so no code grows with the trees."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stolon.core.dtypes import F32, F64, I32, Array, is_float, limits
from stolon.frontend.operators.ml import DOMAIN, forests
from stolon.frontend.operators.ml.scores import (
    TRANSFORMS,
    best_label,
    both_classes,
    class_labels,
    label_at,
    rows_of,
    transformed,
)
from stolon.frontend.registry import operator
from stolon.ir import ops
from stolon.ir.forest import Forest
from stolon.ir.graph import Value
from stolon.ir.primitive import expect

_AGGREGATES = {"AVERAGE": "add", "SUM": "add", "MIN": "min", "MAX": "max"}  # in the order of their codes


@operator("TreeEnsemble", domain=DOMAIN, since=5)
def tree_ensemble(
    x: Value, *, n_targets: int, aggregate_function: int = 1, post_transform: int = 0, **tables: Array
) -> Value:
    expect(is_float(x.dtype), f"needs floats, got {x}")
    expect(0 <= aggregate_function < len(_AGGREGATES), f"{aggregate_function} is no aggregate_function")
    expect(0 <= post_transform < len(TRANSFORMS), f"{post_transform} is no post_transform")
    scores = _scores(x, forests.from_indexed_nodes(tables), n_targets, list(_AGGREGATES)[aggregate_function])
    return ops.cast(transformed(scores, TRANSFORMS[post_transform]), x.dtype)


@operator("TreeEnsembleRegressor", domain=DOMAIN)
def tree_regressor(
    x: Value,
    *,
    n_targets: int,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
    **tables: Array,
) -> Value:
    expect(aggregate_function in _AGGREGATES, f"{aggregate_function!r} is no aggregate_function")
    forest, base = forests.from_named_nodes(tables, "target"), forests.floats(tables, "base_values")
    return ops.cast(transformed(_scores(x, forest, n_targets, aggregate_function, base), post_transform), F32)


@operator("TreeEnsembleClassifier", domain=DOMAIN)
def tree_classifier(
    x: Value,
    *,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
    **tables: Array,
) -> tuple[Value, Value]:
    """Converters give two classes one score, and rely on how ONNX Runtime reads it.

    It is the second class's, even if the leaves vote for the first. It is a probability if no weight is
    negative and no logistic function follows, and otherwise a margin.
    """
    labels = class_labels(classlabels_int64s, classlabels_strings)
    forest, base = forests.from_named_nodes(tables, "class"), forests.floats(tables, "base_values")
    voted = np.unique_counts(forest.targets).values.tolist()  # `unique` imports `numpy.ma`, in 40 ms
    if len(labels) == 2 and len(base) == 1:  # it goes to the first class that has votes
        base = np.where(np.arange(2) == min(voted, default=0), base, 0)
    scores = _scores(x, forest, len(labels), "SUM", base)
    if len(labels) != 2 or len(voted) != 1:
        return best_label(labels, scores), ops.cast(transformed(scores, post_transform), F32)

    score = ops.narrow(scores, 1, voted[0], 1)
    is_probability = bool((forest.weights >= 0).all()) and post_transform != "LOGISTIC"
    if voted == [0]:
        scores = both_classes(score, post_transform, is_probability=is_probability)
    else:
        scores = transformed(scores, post_transform)
    return label_at(labels, score > (0.5 if is_probability else 0)), ops.cast(scores, F32)


def _scores(x: Value, forest: Forest, width: int, aggregate: str, base: Array | tuple[()] = ()) -> Value:
    """Features and thresholds meet in float32, as in scikit-learn, unless either is float64."""
    dtype = F64 if F64 in (x.dtype, forest.thresholds.dtype, forest.weights.dtype) else F32
    rows, builder = rows_of(x, dtype), x.builder
    expect(0 < width < limits(I32)[1], f"cannot have {width} classes or targets")
    expect(forest.targets.max(initial=0) < width, f"a leaf votes outside the {width} classes or targets")
    expect(len(base) in (0, width), f"has {len(base)} base_values for {width} scores")
    features = int(forest.features.max(initial=-1)) + 1
    builder.assume.require_at_most(features, rows.shape[1], f"the trees read {features} features")
    forest = replace(forest, thresholds=forest.thresholds.astype(dtype), weights=forest.weights.astype(dtype))
    scores = builder.emit("tree_ensemble", rows, forest=forest, width=width, combine=_AGGREGATES[aggregate])
    if aggregate == "AVERAGE":
        scores = scores / len(forest.roots)
    return scores + builder.constant(base, dtype) if len(base) else scores

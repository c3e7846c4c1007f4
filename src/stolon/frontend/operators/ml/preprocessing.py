"""Operators that select, join and rescale features."""

import math
from collections.abc import Sequence

from stolon.core.dims import product
from stolon.core.dtypes import F32, F64, I64, is_float
from stolon.frontend.operators.ml import DOMAIN
from stolon.frontend.operators.ml.scores import numbers
from stolon.frontend.operators.reductions import lp_norm
from stolon.frontend.registry import operator
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.ir.primitive import expect


@operator("ArrayFeatureExtractor", domain=DOMAIN)
def array_feature_extractor(x: Value, indices: Value) -> Value:
    """As in ONNX Runtime, a vector gives one row."""
    rows = ops.unsqueeze(x, 0) if x.rank == 1 else x
    return ops.gather(rows, ops.reshape(indices, [product(indices.shape)]), axis=-1)


@operator("FeatureVectorizer", domain=DOMAIN)
def feature_vectorizer(first: Value, *others: Value, inputdimensions: Sequence[int]) -> Value:
    """Each input is cut, or padded with zeros, to its stated width."""
    expect(len(inputdimensions) == 1 + len(others) and min(inputdimensions) >= 0, "each input needs a width")
    parts = []
    for x, width in zip((first, *others), inputdimensions, strict=True):
        rows = ops.reshape(x, (x.shape[0], product(x.shape[1:])) if x.rank > 1 else (1, product(x.shape)))
        parts.append(ops.pad(numbers(rows), [(0, 0), (0, width - rows.shape[1])]))
    return ops.concat(parts, 1)


@operator("Binarizer", domain=DOMAIN)
def binarizer(x: Value, *, threshold: float = 0.0) -> Value:
    return ops.cast(numbers(x, F32 if x.dtype == F32 else F64) > threshold, x.dtype)


@operator("Imputer", domain=DOMAIN)
def imputer(
    x: Value,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Value:
    if is_float(x.dtype):
        is_missing = ops.is_nan(x) if math.isnan(replaced_value_float) else ops.equal(x, replaced_value_float)
        return ops.where(is_missing, _per_feature(x, "imputed_value_floats", imputed_value_floats), x)
    is_missing = ops.equal(numbers(x, I64), replaced_value_int64)
    return ops.where(is_missing, _per_feature(x, "imputed_value_int64s", imputed_value_int64s), x)


@operator("Scaler", domain=DOMAIN)
def scaler(x: Value, *, offset: Sequence[float] = (0.0,), scale: Sequence[float] = (1.0,)) -> Value:
    x = numbers(x, F64 if x.dtype == F64 else F32)
    return ops.cast((x - _per_feature(x, "offset", offset)) * _per_feature(x, "scale", scale), F32)


@operator("Normalizer", domain=DOMAIN)
def normalizer(x: Value, *, norm: str = "MAX") -> Value:
    expect(norm in ("MAX", "L1", "L2"), f"the norm is MAX, L1 or L2, not {norm!r}")
    x = numbers(x, F64 if x.dtype == F64 else F32)
    size = ops.reduce(x, "max", [-1]) if norm == "MAX" else lp_norm(x, 1 if norm == "L1" else 2, [-1])
    return ops.cast(x / ops.where(ops.equal(size, 0), 1, size), F32)


def _per_feature(x: Value, name: str, values: Sequence[float]) -> Value:
    """An attribute that has one value for all features, or one for each."""
    expect(len(values) > 0, f"an input of {x.dtype} needs {name}")
    if len(values) == 1:
        return x.builder.value(values[0], x.dtype)
    features = x.shape[ops.axis_of(-1, x.rank)]
    x.builder.assume.require_equal(features, len(values), f"{name} is for {len(values)} features")
    return ops.cast(x.builder.constant(values), x.dtype)

"""Operators that look categories up in a table."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stolon.core.dtypes import F32, I64, OBJECT, Array, is_float, limits
from stolon.frontend.operators.ml import DOMAIN
from stolon.frontend.operators.ml.scores import class_labels, numbers
from stolon.frontend.registry import Context, operator
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.ir.primitive import expect
from stolon.ir.vocabulary import Vocabulary


@operator("CategoryMapper", domain=DOMAIN)
def category_mapper(
    x: Value,
    *,
    cats_strings: Sequence[str],
    cats_int64s: Sequence[int],
    default_string: str = "_Unused",
    default_int64: int = -1,
) -> Value:
    if x.dtype == OBJECT:
        return _look_up(x, np.array(cats_strings, OBJECT), np.array([*cats_int64s, default_int64], I64))
    return _look_up(x, np.array(cats_int64s, I64), np.array([*cats_strings, default_string], OBJECT))


@operator("LabelEncoder", domain=DOMAIN)
def numbering_label_encoder(x: Value, *, classes_strings: Sequence[str] = (), **defaults: Any) -> Value:
    codes = range(len(classes_strings))
    return category_mapper(x, cats_strings=classes_strings, cats_int64s=codes, **defaults)


@operator("LabelEncoder", domain=DOMAIN, since=2)
def label_encoder(
    context: Context,
    x: Value,
    *,
    keys_strings: Sequence[str] | None = None,
    keys_int64s: Sequence[int] | None = None,
    keys_floats: Sequence[float] | None = None,
    keys_tensor: np.ndarray | None = None,
    values_strings: Sequence[str] | None = None,
    values_int64s: Sequence[int] | None = None,
    values_floats: Sequence[float] | None = None,
    values_tensor: np.ndarray | None = None,
    default_string: str = "_Unused",
    default_int64: int = -1,
    default_float: float = -0.0,
    default_tensor: np.ndarray | None = None,
) -> Value:
    keys = _one_table("keys", keys_strings, keys_int64s, keys_floats, keys_tensor)
    values = _one_table("values", values_strings, values_int64s, values_floats, values_tensor)
    if context.opset < 4:  # the first of equal keys wins, as in ONNX Runtime; since then, the last
        keys, values = keys[::-1], values[::-1]
    if default_tensor is None:
        default = {"O": default_string, "f": default_float}.get(values.dtype.kind, default_int64)
        default_tensor = np.array(default).astype(values.dtype)
    expect(
        (default_tensor.size, default_tensor.dtype) == (1, values.dtype),
        f"default_tensor must be one value of {values.dtype}",
    )
    return _look_up(x, keys, np.append(values, default_tensor))


@operator("OneHotEncoder", domain=DOMAIN)
def one_hot_encoder(
    x: Value, *, cats_int64s: Sequence[int] = (), cats_strings: Sequence[str] = (), zeros: int = 1
) -> Value:
    """Floats are truncated. An unknown category gives zeros, or else an error."""
    categories = class_labels(cats_int64s, cats_strings)
    expect(len(categories) > 0, "has no categories")
    if x.dtype != OBJECT:
        whole = numbers(x, I64)
        x = ops.where(ops.is_nan(x), limits(I64)[0], whole) if is_float(x.dtype) else whole
    columns = _look_up(x, categories, np.arange(len(categories) + 1, dtype=I64), required=not zeros)
    return ops.cast(ops.equal(ops.unsqueeze(columns, -1), ops.iota(x.builder, len(categories))), F32)


def _one_table(name: str, *spellings: Sequence[object] | Array | None) -> Array:
    """From the attributes for strings, integers, floats and a tensor."""
    types = (OBJECT, I64, F32, None)
    given = [np.asarray(x, dtype).ravel() for x, dtype in zip(spellings, types, strict=True) if x is not None]
    expect(len(given) == 1, f"needs exactly one of the attributes {name}_*")
    return given[0]


def _look_up(x: Value, keys: Array, values: Array, *, required: bool = False) -> Value:
    """`values` has one for each key, and then the default. The last of equal keys wins, and NaN finds NaN."""
    expect(x.dtype == keys.dtype, f"the keys are of {keys.dtype}, but the input is {x}")
    expect(len(values) == len(keys) + 1, f"has {len(keys)} keys and {len(values) - 1} values")
    builder = x.builder
    ordered, from_end = np.unique(keys[::-1], return_index=True)
    values = np.append(values[len(keys) - 1 - from_end], values[-1:])
    if not len(keys):
        return ops.broadcast_to(builder.constant(values.reshape(())), x.shape)
    if required or x.dtype == OBJECT:  # only the host can name a stray number
        vocabulary = Vocabulary(tuple(ordered.tolist()), tuple(range(len(ordered))))
        positions = builder.emit("find_keys", x, vocabulary=vocabulary, required=required)
        return ops.gather(builder.constant(values), positions)
    # A binary search. The tables grow to a power of two, so that many of them share a kernel.
    steps = (len(ordered) - 1).bit_length()
    known = builder.constant(np.pad(ordered, (0, 2**steps - len(ordered)), "edge"))
    table = builder.constant(np.pad(values, (0, 2**steps + 1 - len(values)), "edge"))
    position = ops.broadcast_to(builder.constant(0, I64), x.shape)
    for step in (2**n for n in reversed(range(steps))):
        position = ops.where(ops.gather(known, position + (step - 1)) < x, position + step, position)
    positions = ops.where(ops.equal(ops.gather(known, position), x), position, -1)
    if is_float(x.dtype) and np.isnan(ordered[-1]):
        positions = ops.where(ops.is_nan(x), len(ordered) - 1, positions)
    return ops.gather(table, positions)

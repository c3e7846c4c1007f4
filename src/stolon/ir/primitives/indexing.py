"""Primitives that move elements: joining, padding, and NumPy's advanced indexing."""

from typing import Any

import numpy as np

from stolon.core.dims import Dim, Shape
from stolon.core.dtypes import I64, Array
from stolon.ir.primitive import Kind, Primitive, Type, Typed, expect, joint_shape, same_dtype
from stolon.ir.primitives.reductions import COMBINERS


def _infer_concat(*parts: Typed, axis: int) -> Type:
    first = parts[0].shape
    others = {part.shape[:axis] + part.shape[axis + 1 :] for part in parts}
    expect(len(others) == 1, "the parts may differ only along the axis that joins them")
    length = sum(part.shape[axis] for part in parts)
    return Type(same_dtype(*parts), (*first[:axis], length, *first[axis + 1 :]))


def _infer_pad(x: Typed, fill: Typed, *, pads: tuple[tuple[Dim, Dim], ...]) -> Type:
    expect(fill.shape == (), "the padding value must be a scalar")
    shape = tuple(low + size + high for size, (low, high) in zip(x.shape, pads, strict=True))
    return Type(same_dtype(x, fill), shape)


def _pad(x: Array, fill: Array, *, pads: tuple[tuple[int, int], ...]) -> Array:
    spans = [(low, size, high) for size, (low, high) in zip(x.shape, pads, strict=True)]
    padded = np.full([sum(span) for span in spans], fill, x.dtype)
    padded[tuple(slice(low, low + size) for low, size, _ in spans)] = x
    return padded


def _indexed_shape(x: Typed, indices: tuple[Typed, ...], axis: int) -> Shape:
    expect(same_dtype(*indices) == I64, "indices must be int64")
    expect(axis + len(indices) <= len(x.shape), "there are more indices than axes")
    picked = joint_shape([index.shape for index in indices])
    return (*x.shape[:axis], *picked, *x.shape[axis + len(indices) :])


def _infer_scatter(x: Typed, updates: Typed, *indices: Typed, axis: int, combine: str | None) -> Type:
    expect(updates.shape == _indexed_shape(x, indices, axis), "the updates do not match the indices")
    return Type(same_dtype(x, updates), x.shape)


def _subscript(indices: tuple[Array, ...], axis: int) -> tuple[Any, ...]:
    return (*[slice(None)] * axis, *indices, ...)


def _scatter(x: Array, updates: Array, *indices: Array, axis: int, combine: str | None) -> Array:
    result = x.copy()
    if combine is None:
        result[_subscript(indices, axis)] = updates
    else:
        COMBINERS[combine].at(result, _subscript(indices, axis), updates)
    return result


PRIMITIVES = (
    Primitive("concat", Kind.KERNEL, _infer_concat, lambda *parts, axis: np.concatenate(parts, axis)),
    Primitive("pad", Kind.KERNEL, _infer_pad, _pad),
    # x[:, :, i, j], with `axis` colons. Negative indices count from the end; others out of range are errors.
    Primitive(
        "gather",
        Kind.KERNEL,
        lambda x, *indices, axis: Type(x.dtype, _indexed_shape(x, indices, axis)),
        lambda x, *indices, axis: x[_subscript(indices, axis)],
    ),
    Primitive("scatter", Kind.KERNEL, _infer_scatter, _scatter),
)

"""Primitives that sort, search or pivot, so that the work done depends on the data.

What is sorted are keys, which are int32 or int64. Ties go to the first.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from stolon.core.dims import Dim, ceil_div
from stolon.core.dtypes import F64, I32, I64, U8, Array
from stolon.ir.primitive import Kind, Primitive, Type, Typed, per_element

WORD_BITS = 64


def _infer_smallest(keys: Typed, *, k: Dim, axis: int) -> Type:
    return Type(I64, (*keys.shape[:axis], k, *keys.shape[axis + 1 :]))


def _smallest(keys: Array, *, k: int, axis: int) -> Array:
    """The positions of the `k` smallest keys, in order."""
    return np.argsort(keys, axis, kind="stable").take(np.arange(k), axis)


def _sort_rows(keys: Array) -> Array:
    """The numbers of a matrix's rows, in lexicographic order."""
    return np.asarray(np.lexsort([np.arange(len(keys)), *keys.T[::-1]]))


def _earlier_equal(keys: Array) -> Array:
    """For each row, an equal one that is no later, and that is its own answer. Kernels may miss some."""
    _, first, group = np.unique(keys, True, True, axis=0)
    return first[group.ravel()]


def _pack_bits(mask: Array) -> Array:
    return np.packbits(np.pad(mask, (0, -len(mask) % WORD_BITS)), bitorder="little").view(I64)


def _bits(words: Array) -> Array:
    return np.unpackbits(np.ascontiguousarray(words).view(U8), bitorder="little")


def _locate_bits(words: Array, *, count: int, shape: tuple[int, ...]) -> Array:
    """A row of coordinates for each axis of the mask that was packed."""
    return np.array(np.nonzero(np.resize(_bits(words), shape)), I64)


def _suppress(keys: Array, low: Array, high: Array, most: Array, overlap: Array, *, room: int) -> Array:
    """For each image and class, how many boxes survive, and then their numbers. The rest is undefined.

    A box reaches from corner `low` to corner `high`. One with the largest possible key is no candidate.
    """
    result, areas = np.zeros((*keys.shape[:2], 1 + room), I32), (high - low).prod(-1)
    for image, label in np.ndindex(keys.shape[:2]):
        order, starts, ends = np.argsort(keys[image, label], kind="stable"), low[image], high[image]
        left = order[keys[image, label, order] < np.iinfo(keys.dtype).max]
        for count in range(1, 1 + min(int(most), room)):
            if not len(left):
                break
            box, left = left[0], left[1:]
            result[image, label, [0, count]] = count, box
            sides = np.minimum(ends[left], ends[box]) - np.maximum(starts[left], starts[box])
            shared = np.maximum(sides, 0).prod(-1)
            left = left[~(shared / (areas[image, left] + areas[image, box] - shared) > overlap)]
    return result


def _list_boxes(kept: Array, *, count: int) -> Array:
    """Rows of (image, class, box)."""
    is_used = np.arange(kept.shape[-1] - 1) < kept[..., :1]
    return np.column_stack([*np.nonzero(is_used)[:2], kept[..., 1:][is_used]])


def _ranks(x: Array) -> Array:
    """Keys for strings, and for other types that kernels do not know."""
    return np.unique(x.ravel(), return_inverse=True)[1].reshape(x.shape)


def _determinant(x: Array) -> Array:
    return np.asarray(np.linalg.det(x.astype(F64)), x.dtype)


def _cofactors(x: Array) -> Array:
    """From the singular values, since a matrix may have no inverse. One that is not finite gives NaN."""
    is_finite = np.isfinite(x).all((-2, -1), keepdims=True)
    left, values, right = np.linalg.svd(np.where(is_finite, x, 0).astype(F64))
    others = np.where(np.eye(x.shape[-1], dtype=bool), 1, values[..., None, :]).prod(-1)
    signs = np.linalg.det(left @ right)[..., None, None]
    return np.where(is_finite, signs * (left * others[..., None, :]) @ right, np.nan).astype(x.dtype)


def _running_log_sum_exp(x: Array, *, axis: int) -> Array:
    return np.logaddexp.accumulate(x.astype(F64), axis).astype(x.dtype)


def _kernel(name: str, infer: Callable[..., Type], evaluate: Callable[..., Any]) -> Primitive:
    return Primitive(name, Kind.KERNEL, infer, evaluate)


PRIMITIVES = (
    _kernel("smallest", _infer_smallest, _smallest),
    _kernel("sort_rows", lambda keys: Type(I64, keys.shape[:1]), _sort_rows),
    _kernel("earlier_equal", lambda keys: Type(I64, keys.shape[:1]), _earlier_equal),
    _kernel("pack_bits", lambda mask: Type(I64, (ceil_div(mask.shape[0], WORD_BITS),)), _pack_bits),
    _kernel("count_bits", lambda words: Type(I64, ()), lambda words: _bits(words).sum(dtype=I64)),
    _kernel("locate_bits", lambda words, count, shape: Type(I64, (len(shape), count)), _locate_bits),
    _kernel("suppress_boxes", lambda keys, *_, room: Type(I32, (*keys.shape[:2], 1 + room)), _suppress),
    _kernel("list_boxes", lambda kept, count: Type(I64, (count, 3)), _list_boxes),
    Primitive("ranks", Kind.HOST, None, _ranks, per_element(64)),
    Primitive("determinant", Kind.HOST, None, _determinant, per_element(24)),
    Primitive("cofactors", Kind.HOST, None, _cofactors, per_element(80)),
    Primitive("running_log_sum_exp", Kind.HOST, None, _running_log_sum_exp, per_element(16)),
)

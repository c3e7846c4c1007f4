"""Host primitives that sort, search or pivot, so that the work done depends on the data."""

import math

import numpy as np

from stolon.core.dtypes import F32, F64, I32, I64, Array, is_float
from stolon.ir.primitive import Kind, Primitive
from stolon.ir.primitives.reductions import widened

BOX_BLOCK = 128


def _nonzero(x: Array) -> Array:
    """A row of coordinates for each axis."""
    return np.ascontiguousarray(np.argwhere(x.astype(bool)).T, I64)


def _unique(x: Array, *, ascending: int) -> tuple[Array, Array, Array]:
    """Groups equal slices of axis 0. Gives each group's first slice, each slice's group, and the counts."""
    keys: Array = widened(x).ravel()
    if x.ndim > 1:  # NumPy cannot compare rows of strings, but it can compare rows of their ranks
        keys = np.unique(keys, return_inverse=True)[1].reshape(len(x), math.prod(x.shape[1:]))
    _, first, group, count = np.unique(keys, True, True, True, axis=0 if x.ndim > 1 else None)
    order = np.arange(len(first)) if ascending else np.argsort(first)
    return first[order].astype(I64), np.argsort(order)[group.ravel()].astype(I64), count[order].astype(I64)


def _top_k(x: Array, *, k: int, axis: int, largest: int) -> tuple[Array, Array]:
    """The best values and their positions, in order. Ties go to the first, and NaN ranks with infinity."""
    keys = np.moveaxis(x, axis, -1)
    if is_float(x.dtype):
        keys = np.where(np.isnan(keys), np.inf, keys)
    if largest:
        keys = -keys if is_float(x.dtype) else ~keys  # negating an integer may overflow
    if not k:
        ranked = np.empty((*keys.shape[:-1], 0), I64)
    elif keys.dtype == F32 and keys.shape[-1] <= 1 << 32:
        ranked = _ranked_singles(keys, k)
    else:
        chosen = _smallest(keys, k)
        order = np.argsort(np.take_along_axis(keys, chosen, -1), axis=-1, kind="stable")
        ranked = np.take_along_axis(chosen, order, -1)
    positions = np.moveaxis(ranked, -1, axis).astype(I64)
    return np.take_along_axis(x, positions, axis), positions


def _ranked_singles(keys: Array, k: int) -> Array:
    """A key and its position fit in one integer, and NumPy sorts those many times faster than it ranks."""
    bits = (keys + 0).view(I32)  # minus zero ties with zero
    packed = (bits ^ (bits >> 31 & 0x7FFFFFFF)).astype(I64) << 32 | np.arange(keys.shape[-1])
    if k < keys.shape[-1]:
        packed = np.partition(packed, k - 1)[..., :k]
    return np.asarray(np.sort(packed) & 0xFFFFFFFF)


def _smallest(keys: Array, k: int) -> Array:
    """The positions of the `k` smallest keys of each row, found without sorting it."""
    cutoff = np.partition(keys, k - 1, axis=-1)[..., k - 1 : k]
    sure, tied = keys < cutoff, keys == cutoff
    chosen = sure | (tied & (tied.cumsum(-1) <= k - sure.sum(-1, keepdims=True)))
    return np.nonzero(chosen)[-1].reshape(*keys.shape[:-1], k)


def _suppress(low: Array, high: Array, scores: Array, most: Array, overlap: Array, least: Array) -> Array:
    """Rows of (image, class, box), for the boxes from corner `low` to corner `high` that survive."""
    kept = [
        (image, label, box)
        for image, label in np.argwhere(~(scores <= least).all(-1)).tolist()
        for box in _survivors(low[image], high[image], scores[image, label], int(most), overlap, least)
    ]
    return np.array(kept, I64).reshape(-1, 3)


def _survivors(low: Array, high: Array, scores: Array, most: int, overlap: Array, least: Array) -> list[int]:
    """The best boxes come first, a block at a time: NumPy's calls cost more than the pairs that they test."""
    waiting = np.flatnonzero(~(scores <= least))
    waiting, kept = waiting[np.argsort(-scores[waiting], kind="stable")], list[int]()
    start = 0
    while start < len(waiting) and len(kept) < most:
        block = waiting[start : start + min(BOX_BLOCK, 2 * most + start)]
        start += len(block)
        if kept:
            block = block[~_clashes(low, high, np.array(kept), block, overlap).any(0)]
        suppressed, gone = np.packbits(_clashes(low, high, block, block, overlap), 1, bitorder="little"), 0
        for place, box in enumerate(block.tolist()):
            if not gone >> place & 1 and len(kept) < most:
                kept.append(box)
                gone |= int.from_bytes(suppressed[place], "little")
    return kept


def _clashes(low: Array, high: Array, rows: Array, columns: Array, overlap: Array) -> Array:
    """For each pair of boxes, whether their intersection over their union is more than `overlap`."""
    starts, ends, other_starts, other_ends = (x[i].T.copy() for i in (rows, columns) for x in (low, high))
    sides = np.minimum(ends[..., None], other_ends[:, None]) - np.maximum(
        starts[..., None], other_starts[:, None]
    )
    shared = np.multiply(*np.maximum(sides, 0))
    areas = np.add.outer(np.multiply(*(ends - starts)), np.multiply(*(other_ends - other_starts)))
    return np.asarray(shared / (areas - shared) > overlap)


def _cofactors(x: Array) -> Array:
    """From the singular values, since a matrix may have no inverse. One that is not finite gives NaN."""
    is_finite = np.isfinite(x).all((-2, -1), keepdims=True)
    left, values, right = np.linalg.svd(np.where(is_finite, x, 0).astype(F64))
    others = np.where(np.eye(x.shape[-1], dtype=bool), 1, values[..., None, :]).prod(-1)
    signs = np.linalg.det(left @ right)[..., None, None]
    return np.where(is_finite, signs * (left * others[..., None, :]) @ right, np.nan).astype(x.dtype)


def _running_log_sum_exp(x: Array, *, axis: int) -> Array:
    return np.logaddexp.accumulate(x.astype(F64), axis).astype(x.dtype)


PRIMITIVES = (
    Primitive("nonzero", Kind.HOST, None, _nonzero),
    Primitive("unique", Kind.HOST, None, _unique),
    Primitive("top_k", Kind.HOST, None, _top_k),
    Primitive("suppress_boxes", Kind.HOST, None, _suppress),
    Primitive("determinant", Kind.HOST, None, lambda x: np.linalg.det(x.astype(F64)).astype(x.dtype)),
    Primitive("cofactors", Kind.HOST, None, _cofactors),
    Primitive("running_log_sum_exp", Kind.HOST, None, _running_log_sum_exp),
)

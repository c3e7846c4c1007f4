"""Host primitives on sequences whose length only a run can tell."""

from collections.abc import Sequence

import numpy as np

from stolon.core.boxes import box, unbox
from stolon.core.dtypes import I64, Array
from stolon.ir.primitive import Kind, Primitive


def position_in(length: int, position: int, *, inserting: bool = False) -> int:
    if not -length <= position < length + inserting:
        raise IndexError(f"position {position} is out of range for a sequence of {length}")
    return position + length if position < 0 else position


def _at(sequence: Array, position: Array) -> Array:
    items: list[Array] = unbox(sequence)
    return items[position_in(len(items), position.item())]


def _insert(sequence: Array, item: Array, position: Array | None = None) -> Array:
    items = unbox(sequence)
    if items and items[0].dtype != item.dtype:
        raise ValueError(f"cannot put {item.dtype} in a sequence of {items[0].dtype}")
    at = len(items) if position is None else position_in(len(items), position.item(), inserting=True)
    return box([*items[:at], item, *items[at:]])


def _erase(sequence: Array, position: Array) -> Array:
    items = unbox(sequence)
    at = position_in(len(items), position.item())
    return box(items[:at] + items[at + 1 :])


def _split(x: Array, sizes: Array, *, axis: int, squeeze: bool) -> Array:
    """`sizes` has one for each part, or is a scalar: that of all parts but perhaps the last."""
    whole = x.shape[axis]
    if sizes.ndim == 0 and sizes > 0:
        starts = [*range(0, whole, sizes.item()), whole]
    elif sizes.ndim == 1 and sizes.sum() == whole and (sizes >= 0).all():
        starts = [0, *sizes.cumsum().tolist()]
    else:
        raise ValueError(f"cannot split an axis of size {whole} into parts of {sizes.tolist()}")
    parts = np.split(x, starts, axis)[1:-1]
    return box([part.squeeze(axis) for part in parts] if squeeze else parts)


def _join(sequence: Array, *, axis: int, new_axis: bool) -> Array:
    items: list[Array] = unbox(sequence)
    return np.stack(items, axis) if new_axis else np.concatenate(items, axis)


def _zip_map(rows: Array, *, keys: Sequence[int | str]) -> Array:
    return box([dict(zip(keys, row, strict=True)) for row in rows.tolist()])


# A box is no constant that a program could store, so whatever makes one from tensors is never folded.
PRIMITIVES = (
    Primitive("sequence", Kind.HOST, None, lambda *items: box(list(items)), random=True),
    Primitive("split_to_sequence", Kind.HOST, None, _split, random=True),
    Primitive("zip_map", Kind.HOST, None, _zip_map, random=True),
    Primitive("sequence_length", Kind.HOST, None, lambda sequence: np.array(len(unbox(sequence)), I64)),
    Primitive("sequence_at", Kind.HOST, None, _at),
    Primitive("sequence_insert", Kind.HOST, None, _insert),
    Primitive("sequence_erase", Kind.HOST, None, _erase),
    Primitive("join_sequence", Kind.HOST, None, _join),
)

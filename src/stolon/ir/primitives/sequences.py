"""Host primitives on maps, and on sequences whose length only a run can tell."""

import reprlib
from collections.abc import Sequence
from itertools import repeat
from numbers import Integral, Real
from typing import Any

import numpy as np

from stolon.core.boxes import ENTRY_BYTES, ITEM_BYTES, Prefix, box, object_bytes, unbox
from stolon.core.dtypes import BOX, I64, OBJECT, Array, DType, is_integer
from stolon.ir.primitive import Kind, Primitive, Type
from stolon.ir.primitives.text import parse_numbers


def position_in(length: int, position: int, *, inserting: bool = False) -> int:
    if not -length <= position < length + inserting:
        raise IndexError(f"position {position} is out of range for a sequence of {length}")
    return position + length if position < 0 else position


def _at(sequence: Array, position: Array) -> Array:
    items: Sequence[Array] = unbox(sequence)
    return items[position_in(len(items), position.item())]


def _insert(sequence: Array, item: Array, position: Array | None = None) -> Array:
    items = unbox(sequence)
    if items and items[0].dtype != item.dtype:
        raise ValueError(f"cannot put {item.dtype} in a sequence of {items[0].dtype}")
    at = len(items) if position is None else position_in(len(items), position.item(), inserting=True)
    if at == len(items) and isinstance(items, Prefix):
        return box(items.appended(item))
    items = [*items]
    items.insert(at, item)
    return box(Prefix(items, len(items)))


def _erase(sequence: Array, position: Array) -> Array:
    items = [*unbox(sequence)]
    del items[position_in(len(items), position.item())]
    return box(items)


def _split(x: Array, sizes: Array, *, axis: int, squeeze: bool, longest: int | None) -> Array:
    """`sizes` has one for each part, or is a scalar: that of all parts but perhaps the last.

    `longest` is the largest of them if they are constant, to foresee memory by.
    """
    whole = x.shape[axis]
    if sizes.ndim == 0 and sizes > 0:
        starts = [*range(0, whole, sizes.item()), whole]
    elif sizes.ndim == 1 and sizes.sum() == whole and (sizes >= 0).all():
        starts = [0, *sizes.cumsum().tolist()]
    else:
        raise ValueError(f"cannot split an axis of size {whole} into parts of {sizes.tolist()}")
    parts = np.split(x, starts, axis)[1:-1]
    return box([part.squeeze(axis) for part in parts] if squeeze else parts)


def _split_bytes(x: Array, sizes: Array, *, axis: int, **_: object) -> int:
    return 3 * ITEM_BYTES * (sizes.size if sizes.ndim else x.shape[axis] // max(int(sizes), 1))


def _join(sequence: Array, *, axis: int, new_axis: bool) -> Array:
    items: list[Array] = [*unbox(sequence)]
    return np.stack(items, axis) if new_axis else np.concatenate(items, axis)


def _join_bytes(sequence: Array, **_: object) -> int:
    return object_bytes(items := unbox(sequence)) + sum(int(item.nbytes) for item in items)


def _zip_map_bytes(rows: Array, **_: object) -> int:
    return 2 * ITEM_BYTES * len(rows) + ENTRY_BYTES * rows.size


def _zip_map(rows: Array, *, keys: Sequence[int | str]) -> Array:
    return box(list(map(dict, map(zip, repeat(keys), rows.tolist()))))


def _entries(boxed: Array, *, string_keys: bool, dtype: DType) -> dict[Any, Any]:
    """Checks a fed map: a key of another type would match nothing, and a value might be misread."""
    entries = unbox(boxed)
    if not isinstance(entries, dict):
        raise TypeError("it needs a map")
    keys = str if string_keys else Integral
    values = str if dtype == OBJECT else Integral if is_integer(dtype) else Real
    for key, value in entries.items():
        if not (isinstance(key, keys) and isinstance(value, values)):
            kinds = f"{'strings' if string_keys else 'integers'} to {'strings' if values is str else dtype}"
            raise ValueError(f"the map is from {kinds}, but holds {reprlib.repr({key: value})}")
    return entries


def _vectorize_map(boxed: Array, vocabulary: Array, *, dtype: DType) -> Array:
    entries = _entries(boxed, string_keys=vocabulary.dtype == OBJECT, dtype=dtype)
    blank = "" if dtype == OBJECT else 0
    return np.array([[entries.get(key, blank) for key in vocabulary.tolist()]], dtype)


def _cast_map(boxed: Array, *, source: DType, dtype: DType, width: int | None) -> Array:
    """A row of the values in the order of their keys or, with a `width`, at their keys.

    Text is spelt as ONNX Runtime spells it, gaps included.
    """
    entries = _entries(boxed, string_keys=False, dtype=source)
    keys = sorted(key for key in entries if width is None or key < width)
    values = np.array([entries[key] for key in keys], source)
    if dtype != OBJECT:
        values = parse_numbers(values, dtype=dtype) if source == OBJECT else values.astype(dtype)
    elif source != OBJECT:
        values = np.array([f"{value:f}" for value in values.tolist()], OBJECT)
    if width is None:
        return values[None]
    if keys and keys[0] < 0:
        raise ValueError(f"the key {keys[0]} is negative")
    row = np.full((1, width), "0.f" if dtype == OBJECT else 0, dtype)
    row[0, keys] = values
    return row


# A box is no constant that a program could store, so whatever makes one from tensors is never folded.
PRIMITIVES = (
    Primitive("sequence", Kind.HOST, None, lambda *items: box(list(items)), random=True),
    Primitive("split_to_sequence", Kind.HOST, None, _split, _split_bytes, random=True),
    Primitive("zip_map", Kind.HOST, lambda rows, keys: Type(BOX, ()), _zip_map, _zip_map_bytes, random=True),
    Primitive("vectorize_map", Kind.HOST, None, _vectorize_map),
    Primitive("cast_map", Kind.HOST, None, _cast_map),
    Primitive("sequence_length", Kind.HOST, None, lambda sequence: np.array(len(unbox(sequence)), I64)),
    Primitive("sequence_at", Kind.HOST, None, _at),
    Primitive("sequence_insert", Kind.HOST, None, _insert),
    Primitive("sequence_erase", Kind.HOST, None, _erase),
    Primitive("join_sequence", Kind.HOST, None, _join, _join_bytes),
)

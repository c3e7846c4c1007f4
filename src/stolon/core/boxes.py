"""Sequences, maps and empty optionals at run time: as scalars of types of their own.

They then pass through slots like any tensor, and a guard on a type tells them apart. An optional that has
an element is just that element.
"""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from stolon.core.dtypes import ABSENT, BOX, Array

ITEM_BYTES = 192  # of Python's, for each array or map in a sequence
ENTRY_BYTES = 96  # for each entry of a map


class Prefix(Sequence[Array]):
    """The first items of a list that only grows. A loop can append to it with no copy in each turn."""

    def __init__(self, items: list[Array], length: int) -> None:
        self._items, self._length = items, length

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Array]:
        return islice(self._items, self._length)

    def __getitem__(self, index: Any) -> Any:
        return self._items[range(self._length)[index]]

    def appended(self, item: Array) -> "Prefix":
        items, length = self._items, self._length
        if len(items) == length:
            items.append(item)
        # Another sequence may have gone on from here, earlier or in another thread.
        return Prefix(items if items[length] is item else [*self, item], length + 1)


def box(content: Any) -> Array:
    """`content` is an array, a sequence of arrays or of dicts, a dict, or None. It is never changed later."""
    if isinstance(content, np.ndarray):
        return content
    if content is None:
        return np.zeros((), ABSENT)
    boxed = np.empty((), BOX)
    boxed["content"][()] = content
    return boxed


def object_bytes(content: Any) -> int:
    """What a sequence takes, beside the elements of its arrays. Its maps are all of one size."""
    if not (isinstance(content, Sequence) and content):
        return 0
    entries = len(content[0]) if isinstance(content[0], dict) else 0
    return len(content) * (ITEM_BYTES + ENTRY_BYTES * entries)


def unbox(array: Array) -> Any:
    if array.dtype == BOX:
        return array["content"][()]
    return None if array.dtype == ABSENT else array

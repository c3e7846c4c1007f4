"""Sequences, maps and empty optionals at run time: as scalars of types of their own.

They then pass through slots like any tensor, and a guard on a type tells them apart. An optional that has
an element is just that element.
"""

from typing import Any

import numpy as np

from stolon.core.dtypes import ABSENT, BOX, Array


def box(content: Any) -> Array:
    """`content` is an array, a list of arrays or of dicts, a dict, or None. It is never changed later."""
    if isinstance(content, np.ndarray):
        return content
    if content is None:
        return np.zeros((), ABSENT)
    boxed = np.empty((), BOX)
    boxed["content"][()] = content
    return boxed


def unbox(array: Array) -> Any:
    if array.dtype == BOX:
        return array["content"][()]
    return None if array.dtype == ABSENT else array

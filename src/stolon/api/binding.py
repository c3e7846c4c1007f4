"""Memory that the caller owns, for a model's weights or its workspace."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from stolon.core.dtypes import U8, Array
from stolon.core.errors import InputError
from stolon.memory.planner import ALIGNMENT, aligned
from stolon.runtime.executable import Executable


def as_bytes(buffer: Any, purpose: str, least: int) -> Array:
    try:
        array = np.asarray(buffer if hasattr(buffer, "__array__") else memoryview(buffer))
    except TypeError as error:
        raise InputError(
            f"the {purpose} must be an array or a buffer, not {type(buffer).__name__}"
        ) from error
    if not (array.flags.writeable and array.flags.c_contiguous) or array.dtype.hasobject:
        raise InputError(f"the {purpose} must be writable and contiguous")
    if array.nbytes < least:
        raise InputError(
            f"the {purpose} is too small: it has {array.nbytes:,} bytes, and {least:,} are needed"
        )
    if array.size and array.ctypes.data % ALIGNMENT:
        raise InputError(f"the {purpose} is misaligned: its address must be a multiple of {ALIGNMENT}")
    return array.reshape(-1).view(U8)


def distinct_weights(executables: Sequence[Executable]) -> dict[tuple[int, int], Array]:
    return {_identity(weight): weight for executable in executables for weight in executable.stored_weights}


def weight_bytes(executables: Sequence[Executable]) -> int:
    return sum(aligned(weight.nbytes) for weight in distinct_weights(executables).values())


def copy_weights(executables: Sequence[Executable], buffer: Array) -> None:
    weights = distinct_weights(executables)
    starts = accumulate((aligned(weight.nbytes) for weight in weights.values()), initial=0)
    places = [
        buffer[start : start + weight.nbytes] for start, weight in zip(starts, weights.values(), strict=False)
    ]
    for place, weight in zip(places, weights.values(), strict=True):
        place[:] = weight
    use_copies(executables, places)


def use_copies(executables: Sequence[Executable], copies: Sequence[Array]) -> None:
    """`copies` are in the order of `distinct_weights`."""
    places = dict(zip(distinct_weights(executables), copies, strict=True))
    for executable in executables:
        executable.use_weights([places[_identity(weight)] for weight in executable.stored_weights])


def _identity(weight: Array) -> tuple[int, int]:
    return weight.ctypes.data, weight.nbytes

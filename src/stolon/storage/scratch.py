"""Room for what is computed from a model's weights: some memory, and then nameless files.

An array knows its scratch through the buffer that it is a view of. So whatever is derived from a mapped
weight, by however many steps, draws on the same allowance.
"""

import gc
import math
import os
import weakref
from collections.abc import Iterable
from io import FileIO
from pathlib import Path
from typing import TypeAlias

import numpy as np

from stolon.core.dtypes import U8, Array, DType
from stolon.core.errors import StolonError
from stolon.system import nameless
from stolon.system.file_io import grow_sparsely, write_at
from stolon.system.finalisers import finalise
from stolon.system.pages import MAPPINGS_PIN_FILES, FileMapping, trim_heap

MOST_HELD_BYTES = 32 << 20
FILE_BYTES = 256 << 20  # arrays share sparse files, since each file takes two descriptors
_ALIGNMENT = 64

Box: TypeAlias = tuple[slice, ...]  # a start and a stop on every axis


class MappedFile(FileMapping):
    scratch: "Scratch"


class _Held(np.ndarray):
    scratch: "Scratch"


class _Spill(MappedFile):
    descriptor: int
    used = 0


class Scratch:
    """Its files lie in `folder` if they can, because the temporary folder is often memory."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._held: weakref.WeakValueDictionary[int, _Held] = weakref.WeakValueDictionary()
        self._latest: weakref.ref[_Spill] | None = None  # a file lasts only as long as its arrays
        self._pins_files = False

    def map(self, file: FileIO) -> memoryview:
        if not os.fstat(file.fileno()).st_size:
            return memoryview(b"")
        mapping = MappedFile(file.fileno())
        mapping.scratch, self._pins_files = self, MAPPINGS_PIN_FILES
        return memoryview(mapping)

    def assemble(self, shape: tuple[int, ...], dtype: DType, parts: Iterable[tuple[Box, Array]]) -> Array:
        """An array in C order, from parts that cover it."""
        nbytes = math.prod(shape) * dtype.itemsize
        fits = nbytes + self._held_bytes() <= MOST_HELD_BYTES
        try:
            if fits or (spill := self._spill_with_room(nbytes)) is None:
                held = _Held(shape, dtype)
                held.scratch, self._held[id(held)] = self, held
                return filled(np.asarray(held), parts)
            start = spill.used
            spill.used += nbytes + -nbytes % _ALIGNMENT
            result = np.frombuffer(spill, U8, nbytes, start).view(dtype).reshape(shape)
            for box, part in parts:
                _write(spill.descriptor, start, result, box, part)
        except OSError as error:
            raise StolonError(
                f"Cannot write the model's weights to {self._folder or 'the temporary folder'} "
                f"while compiling: {error.strerror or error}. Free some space (`stolon cache clear` may do), "
                "or set STOLON_CACHE_DIR to another folder."
            ) from error
        return result

    def sweep(self) -> None:
        """Free what only a finished compiler still holds. Its graphs are cycles, which may linger long."""
        if self._held_bytes() > MOST_HELD_BYTES // 16 or self._latest or self._pins_files:
            self._latest, self._pins_files = None, False
            gc.collect()
        trim_heap()

    def _held_bytes(self) -> int:
        return sum(array.nbytes for array in self._held.values())

    def _spill_with_room(self, nbytes: int) -> _Spill | None:
        spill = self._latest() if self._latest else None
        if spill is not None and spill.used + nbytes <= len(spill):
            return spill
        if (file := nameless.on_disk(self._folder)) is None:
            return None
        with file:
            grow_sparsely(file.fileno(), max(nbytes, FILE_BYTES))
            spill = _Spill(file.fileno())
            descriptor = os.dup(file.fileno())
        finalise(spill, os.close, descriptor)
        spill.scratch, spill.descriptor, self._latest = self, descriptor, weakref.ref(spill)
        return spill


def owner_of(array: Array) -> MappedFile | _Held | None:
    owner: object = array
    while not isinstance(owner, MappedFile | _Held):
        if not isinstance(owner, np.ndarray | memoryview):
            return None
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return owner


def filled(array: Array, parts: Iterable[tuple[Box, Array]]) -> Array:
    for box, part in parts:
        array[box] = part
    return array


def _write(descriptor: int, start: int, whole: Array, box: Box, part: Array) -> None:
    """Not through the mapping, where a full disk would be a signal and no error."""
    part = np.ascontiguousarray(part, whole.dtype)
    cut = max((axis for axis in range(whole.ndim) if part.shape[axis] != whole.shape[axis]), default=0)
    offsets = np.array(start + sum(side.start * step for side, step in zip(box, whole.strides, strict=True)))
    for size, step in zip(part.shape[:cut], whole.strides, strict=False):
        offsets = np.add.outer(offsets, np.arange(size) * step)
    for offset, run in zip(offsets.ravel().tolist(), part.reshape(offsets.size, -1).view(U8), strict=True):
        write_at(descriptor, run.data, offset)

"""Reads NumPy files, whole or some rows at a time. Nothing is unpickled, so a file never runs code."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np
from numpy.lib import format as npy

from stolon.core.dtypes import Array
from stolon.core.errors import InputError
from stolon.storage.lookalikes import lookalike
from stolon.system.files import expanded

ZIP_MAGIC = b"PK"
CHUNK_BYTES = 1 << 20  # an archive's reader copies whatever it is asked for

# What NumPy and zipfile raise on a bad file. A header is a Python literal.
_DAMAGE = ValueError, EOFError, RuntimeError, SyntaxError, TokenError, zipfile.BadZipFile, zlib.error


class StoredArray:
    """An array in an open file, of which only the header has been read."""

    def __init__(self, file: IO[bytes], place: str) -> None:
        self._place, self._file = place, file
        with _reading(place):
            read_header = (
                npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            )
            self.shape, self._fortran, self._stored = read_header(file)
            if min(self.shape, default=0) < 0:
                raise ValueError(f"it declares the shape {self.shape}")
        self.dtype = self._stored.newbyteorder("=")
        self._unread = math.prod(self.shape)

    def read(self, rows: int | None = None) -> Array:
        """The whole array, or its next rows."""
        shape = self.shape if rows is None else (rows, *self.shape[1:])
        with _reading(self._place):
            if self._stored.hasobject:
                raise ValueError(
                    "object arrays are pickled, and unpickling can run code: save it with a type of its own, "
                    "such as float32 or str"
                )
            if self._fortran and shape != self.shape:
                raise ValueError(
                    "an array in Fortran order cannot be read by rows: save np.ascontiguousarray of it"
                )
            array = np.empty(shape[::-1] if self._fortran else shape, self._stored)
            self._fill(array)
        return np.asarray(array.T if self._fortran else array, self.dtype, order="C")

    def _fill(self, array: Array) -> None:
        memory = array.reshape(-1).view(np.uint8).data
        for start in range(0, len(memory), CHUNK_BYTES):
            chunk = memory[start : start + CHUNK_BYTES]
            if len(content := self._file.read(len(chunk))) < len(chunk):
                raise ValueError(f"it ends before its array of shape {self.shape} does")
            chunk[:] = content
        self._unread -= array.size
        if not self._unread and self._file.read(1):
            raise ValueError(f"more follows its array of shape {self.shape}: save one array to a file")


Content = StoredArray | dict[str, StoredArray]


@contextmanager
def opened(path: Path) -> Iterator[Content]:
    """The array of a .npy file or the named arrays of a .npz file, whatever its suffix says."""
    content: Content
    with ExitStack() as stack:
        with _reading(str(path)):
            file = stack.enter_context(expanded(path).open("rb"))
            if (head := file.peek()).startswith(npy.MAGIC_PREFIX):
                content = StoredArray(file, str(path))
            elif head.startswith(ZIP_MAGIC):
                content = _members(file, path, stack)
            else:
                kind = lookalike(head)
                raise ValueError("it is neither a .npy nor a .npz file" + (f"; it is {kind}" if kind else ""))
        yield content


def _members(file: IO[bytes], path: Path, stack: ExitStack) -> dict[str, StoredArray]:
    if not file.seekable():
        raise ValueError("a .npz file cannot be read from a pipe")
    if not zipfile.is_zipfile(file):
        raise ValueError("it starts as a .npz file does, but is cut short")
    archive = stack.enter_context(zipfile.ZipFile(file))
    if others := [name for name in archive.namelist() if not name.endswith(".npy")]:
        raise ValueError(f"it is a zip archive but no .npz file, since it holds {others[0]!r}")
    members = {x.removesuffix(".npy"): stack.enter_context(archive.open(x)) for x in archive.namelist()}
    return {name: StoredArray(member, f"{name!r} in {path}") for name, member in members.items()}


@contextmanager
def _reading(place: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {place}: {error.strerror or error}") from error
    except _DAMAGE as error:
        raise InputError(f"cannot read {place}: {str(error) or 'it is cut short'}") from error

"""Reads NumPy files, whole or some rows at a time. Nothing is unpickled, so a file never runs code."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from stolon.core.errors import InputError

Array = NDArray[Any]

ZIP_MAGIC = b"PK"
CHUNK_BYTES = 1 << 20  # an archive's reader copies whatever it is asked for


class StoredArray:
    """An array in an open file, of which only the header has been read."""

    def __init__(self, file: IO[bytes], path: Path) -> None:
        self.path, self._file = path, file
        read_header = (
            npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        )
        self.shape, self._fortran, self._stored = read_header(file)
        if self._stored.hasobject:
            raise ValueError("Object arrays are pickled, and unpickling can run code")
        if min(self.shape, default=0) < 0:
            raise ValueError(f"it declares the shape {self.shape}")
        self.dtype = self._stored.newbyteorder("=")

    def read(self, rows: int | None = None) -> Array:
        """The whole array, or its next rows."""
        shape = self.shape if rows is None else (rows, *self.shape[1:])
        with _reading(self.path):
            if self._fortran and shape != self.shape:
                raise ValueError("an array in Fortran order cannot be read by rows: save it in C order")
            array = np.empty(shape[::-1] if self._fortran else shape, self._stored)
            memory = array.reshape(-1).view(np.uint8).data
            for start in range(0, len(memory), CHUNK_BYTES):
                chunk = memory[start : start + CHUNK_BYTES]
                if len(content := self._file.read(len(chunk))) < len(chunk):
                    raise ValueError(f"it ends before its array of shape {self.shape} does")
                chunk[:] = content
        return np.asarray(array.T if self._fortran else array, self.dtype, order="C")


@contextmanager
def opened(path: Path) -> Iterator[StoredArray | dict[str, StoredArray]]:
    """The array of a .npy file or the named arrays of a .npz file, whatever its suffix says."""
    content: StoredArray | dict[str, StoredArray]
    with ExitStack() as stack:
        with _reading(path):
            file = stack.enter_context(path.expanduser().open("rb"))
            if file.peek().startswith(npy.MAGIC_PREFIX):
                content = StoredArray(file, path)
            elif file.peek().startswith(ZIP_MAGIC):
                archive = stack.enter_context(zipfile.ZipFile(file))
                content = {
                    member.removesuffix(".npy"): StoredArray(stack.enter_context(archive.open(member)), path)
                    for member in archive.namelist()
                }
            else:
                raise ValueError("it is neither a .npy nor a .npz file")
        yield content


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, EOFError, RuntimeError, TokenError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot read {path}: {error}") from error

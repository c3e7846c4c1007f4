"""Writes archives, which may be larger than memory."""

import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from stolon.core.dtypes import Array
from stolon.core.errors import InputError
from stolon.system.files import expanded, is_stream, replacing, writing


class Spool:
    """An array that grows along axis 0, in a file. Its parts may be text of different widths."""

    def __init__(self, name: str, file: IO[bytes]) -> None:
        self.name, self._file, self._parts = name, file, 0
        self.shape: tuple[int, ...] = ()
        self.dtype = np.dtype(bool)

    def append(self, part: Array) -> None:
        part = _storable(part)
        if not self._parts:
            self.shape, self.dtype = (0, *part.shape[1:]), part.dtype
        if part.shape[1:] != self.shape[1:]:
            raise InputError(
                f"cannot join output {self.name!r}: its rows have the shape {self.shape[1:]} in the first "
                f"batch, and {part.shape[1:]} in batch {self._parts + 1}"
            )
        np.save(self._file, part, allow_pickle=False)
        self.shape = (self.shape[0] + len(part), *self.shape[1:])
        self.dtype = np.promote_types(self.dtype, part.dtype)
        self._parts += 1

    def drain_into(self, member: IO[bytes]) -> None:
        header = {"descr": npy.dtype_to_descr(self.dtype), "fortran_order": False, "shape": self.shape}
        npy.write_array_header_1_0(member, header)
        self._file.seek(0)
        for _ in range(self._parts):
            member.write(npy.read_array(self._file).astype(self.dtype, copy=False).tobytes())
        self._file.close()


def write(path: Path, arrays: Mapping[str, Array | Spool]) -> None:
    """Write a .npz file. `np.savez` would change the suffix, and refuse an array named `file`."""
    with replacing(path) as temporary, writing(path), temporary.open("wb") as file:
        # zipfile seeks if it can, and /dev/null only pretends to.
        sink: Any = SimpleNamespace(write=file.write, flush=file.flush) if is_stream(temporary) else file
        with zipfile.ZipFile(sink, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    if isinstance(array, Spool):
                        array.drain_into(member)
                    else:
                        np.save(member, _storable(array), allow_pickle=False)


@contextmanager
def spooling(path: Path, names: list[str]) -> Iterator[dict[str, Spool]]:
    """Yield arrays to append to, which become a .npz file at the end: it takes one member at a time."""
    target = expanded(path)
    folder = None if is_stream(target) else target.resolve().parent  # the system's own may be in memory
    with writing(path), ExitStack() as stack:
        spools = {
            name: Spool(name, stack.enter_context(tempfile.TemporaryFile(dir=folder))) for name in names
        }
        yield spools
        write(path, spools)


def _storable(array: Array) -> Array:
    if array.dtype == object:
        return array.astype(str)
    if array.dtype.type.__module__ == "ml_dtypes":  # the format cannot name these; float32 holds them exactly
        return array.astype(np.float32)
    return array

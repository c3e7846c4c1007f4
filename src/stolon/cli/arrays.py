"""NumPy files in and out. Nothing is pickled, so that reading a file never runs code."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stolon.core.errors import InputError

Array = NDArray[Any]

NPY_MAGIC, ZIP_MAGIC = np.lib.format.MAGIC_PREFIX, b"PK"


def read(path: Path) -> Array | dict[str, Array]:
    """Return the array of a .npy file or the named arrays of a .npz file, whatever its suffix says."""
    try:
        with path.expanduser().open("rb") as file:
            if file.peek().startswith(NPY_MAGIC):
                return _native(np.lib.format.read_array(file, allow_pickle=False))
            if not file.peek().startswith(ZIP_MAGIC):
                raise ValueError("it is neither a .npy nor a .npz file")
            with zipfile.ZipFile(file) as archive:
                return {
                    member.removesuffix(".npy"): _native(
                        np.lib.format.read_array(archive.open(member), allow_pickle=False)
                    )
                    for member in archive.namelist()
                }
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot read {path}: {error}") from error


def write(path: Path, arrays: Mapping[str, Array]) -> None:
    """Write a .npz file. `np.savez` would change the suffix, and refuse an array named `file`."""
    with zipfile.ZipFile(path.expanduser(), "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, _storable(array), allow_pickle=False)


def _native(array: Array) -> Array:
    return np.asarray(array, array.dtype.newbyteorder("="), order="C")


def _storable(array: Array) -> Array:
    if array.dtype == object:
        return array.astype(str)
    if array.dtype.type.__module__ == "ml_dtypes":  # the format cannot name these; float32 holds them exactly
        return array.astype(np.float32)
    return array

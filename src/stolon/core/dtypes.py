"""Element types. They are NumPy's, with those of `ml_dtypes` for the narrow ones."""

from functools import cache
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
DType: TypeAlias = np.dtype[Any]

BOOL: DType = np.dtype(np.bool_)
I8: DType = np.dtype(np.int8)
U8: DType = np.dtype(np.uint8)
I16: DType = np.dtype(np.int16)
U16: DType = np.dtype(np.uint16)
I32: DType = np.dtype(np.int32)
U32: DType = np.dtype(np.uint32)
I64: DType = np.dtype(np.int64)
U64: DType = np.dtype(np.uint64)
F16: DType = np.dtype(np.float16)
F32: DType = np.dtype(np.float32)
F64: DType = np.dtype(np.float64)
OBJECT: DType = np.dtype(np.object_)  # strings
BOX: DType = np.dtype([("content", np.object_)])  # a sequence or a map; see `boxes`
ABSENT: DType = np.dtype("V1")  # an empty optional


def dtype_named(name: str) -> DType:
    if name.startswith("void"):
        return BOX if name == BOX.name else ABSENT
    if name not in np.sctypeDict:
        import ml_dtypes  # noqa: F401  (registers its types; takes over a second, so only when needed)
    return np.dtype(name)


@cache  # NumPy works out a name in Python, each time
def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or "float" in dtype.name


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def is_half(dtype: DType) -> bool:
    return dtype.itemsize == 2 and is_float(dtype)


def is_native(dtype: DType) -> bool:
    """Whether kernels compute on it. Strings, complex numbers and 8- and 4-bit formats stay with NumPy."""
    return dtype.kind in "biu" or (is_float(dtype) and dtype.itemsize >= 2)


def is_narrow(dtype: DType) -> bool:
    """A number of 8 bits or fewer that kernels only convert."""
    return dtype.itemsize == 1 and not is_native(dtype) and dtype != ABSENT


def limits(dtype: DType) -> tuple[float, float]:
    """The lowest and highest values, which are infinite for floats."""
    if is_integer(dtype):
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype == BOOL else (-np.inf, np.inf)

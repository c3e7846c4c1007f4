"""Hands CUDA's memory to other libraries, and takes theirs, through DLPack.

NumPy makes and consumes the capsules, and sees to their lifetimes. It knows only the host's memory and no
bfloat16, so a capsule is relabelled on its way. The arrays in between are never read.
"""

import ctypes
from ctypes import c_char_p, c_int32, c_uint8, c_void_p, py_object
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from stolon.backends.gpu.device import Gpu, GpuArray
from stolon.core.dtypes import U16, dtype_named
from stolon.core.errors import InputError
from stolon.memory.arrays import view
from stolon.system.finalisers import finalise

if TYPE_CHECKING:
    from stolon.backends.cuda.devices import CudaDriver
    from stolon.backends.cuda.queues import CudaQueue

CPU, CUDA = 1, 2  # kinds of device
_UNSIGNED, _BFLOAT = 1, 4  # kinds of element
_VERSIONED, _VERSION_BYTES = b"dltensor_versioned", 32  # of what then precedes the tensor

_name_of = ctypes.PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_of = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


class _Header(ctypes.Structure):
    """The start of a `DLTensor`."""

    _fields_ = (
        ("data", c_void_p),
        ("device", c_int32),
        ("index", c_int32),
        ("rank", c_int32),
        ("code", c_uint8),
    )

    @classmethod
    def of(cls, capsule: object) -> "_Header":
        name = _name_of(capsule)
        return cls.from_address(_pointer_of(capsule, name) + _VERSION_BYTES * (name == _VERSIONED))


class _Loan:
    """DLPack does not say when a consumer's kernels have ended, so the memory waits for the whole device."""

    def __init__(self, array: GpuArray) -> None:
        finalise(self, cast("CudaDriver", array.gpu.driver).keep_until_idle, array, at_exit=False)


def device_code(device: object) -> tuple[int, int]:
    """No library takes OpenCL's memory, so that passes for the host's, and is copied there."""
    kind, _, index = str(device).partition(":")
    return (CUDA, int(index)) if kind == "cuda" else (CPU, 0)


def export(array: GpuArray, max_version: tuple[int, int] | None) -> Any:
    """Stolon has finished writing it, so the consumer's stream has nothing to wait for."""
    dtype = U16 if array.dtype.name == "bfloat16" else array.dtype
    capsule = view(array.address, dtype, array.shape, _Loan(array)).__dlpack__(max_version=max_version)
    header = _Header.of(capsule)
    header.device, header.index = device_code(array.gpu)
    if array.dtype.name == "bfloat16":
        header.code = _BFLOAT
    return capsule


def borrow(foreign: Any, gpu: Gpu) -> GpuArray:
    """It waits for the producer's work on the memory."""
    with gpu.borrow_queue() as queue:
        capsule = foreign.__dlpack__(stream=cast("CudaQueue", queue.native).stream_for_dlpack())
    header = _Header.of(capsule)
    labels = header.device, header.index, header.code
    header.device, header.index, header.code = CPU, 0, _UNSIGNED if header.code == _BFLOAT else header.code
    try:
        array = np.from_dlpack(_Offer(capsule))
    finally:
        header.device, header.index, header.code = labels
    owner, address, dtype, shape = array.base, array.ctypes.data, array.dtype, array.shape
    is_dense = array.flags.c_contiguous and array.flags.aligned
    del array  # or a debugger might show it
    if not is_dense:
        raise InputError(f"this {type(foreign).__name__} does not lie in C order; make it contiguous first")
    return GpuArray(gpu, owner, address, dtype_named("bfloat16") if labels[2] == _BFLOAT else dtype, shape)


class _Offer(NamedTuple):
    capsule: Any

    def __dlpack__(self, **_: object) -> Any:
        return self.capsule

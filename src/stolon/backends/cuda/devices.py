"""A CUDA device as a `Driver`."""

import ctypes
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from stolon.backends.cuda.blas import load_cublas
from stolon.backends.cuda.context import CudaContext, CudaError, call
from stolon.backends.cuda.modules import CudaModule
from stolon.backends.cuda.queues import CudaQueue
from stolon.backends.gpu.driver import Driver, Module, Queue
from stolon.backends.gpu.target import GpuTarget
from stolon.core.dtypes import Array
from stolon.core.errors import DeviceError
from stolon.system.extras import pip_install

TOOLKIT = cu.CUDA_VERSION // 1000  # the bindings load the NVRTC of their own major version


@cache
def find_devices() -> tuple[Driver, ...]:
    """In CUDA's order."""
    try:
        call(cu.cuInit, 0)
    except CudaError as error:
        raise DeviceError(f"No CUDA device can be used: {error}") from error
    except RuntimeError as error:  # the bindings found no libcuda
        raise DeviceError("CUDA needs an NVIDIA GPU and its driver, and no driver is installed") from error
    if (offered := call(cu.cuDriverGetVersion) // 1000) < TOOLKIT:
        remedy = f"Update the driver, or {pip_install('stolon[cuda12]')}" if offered == 12 else "Update it"
        raise DeviceError(f"NVIDIA's driver is for CUDA {offered}, and CUDA {TOOLKIT} is installed. {remedy}")
    if count := call(cu.cuDeviceGetCount):
        return tuple(CudaDriver(index) for index in range(count))
    raise DeviceError("NVIDIA's driver shows no CUDA device: check nvidia-smi and CUDA_VISIBLE_DEVICES")


class CudaDriver:
    def __init__(self, index: int) -> None:
        device = call(cu.cuDeviceGet, index)
        model = call(cu.cuDeviceGetName, 256, device).partition(b"\0")[0].decode()
        attribute = cu.CUdevice_attribute
        major = call(cu.cuDeviceGetAttribute, attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
        minor = call(cu.cuDeviceGetAttribute, attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
        self.name = f"cuda:{index}"
        self.target = GpuTarget(
            "cuda", f"sm_{major}{minor}", has_blas=load_cublas() is not None, toolkit=TOOLKIT
        )
        memory = f"{call(cu.cuDeviceTotalMem, device) / 2**30:.1f} GiB"
        self.description = f"{model}, {memory} ({self.target.architecture})"
        self._context = CudaContext(self.name, device)

    def allocate(self, nbytes: int, alignment: int, /) -> int:
        """CUDA aligns to 256 bytes."""
        return self._obtain(cu.cuMemAlloc, max(nbytes, 1))

    def free(self, address: int, /) -> None:
        self._context.release(partial(call, cu.cuMemFree, int(address)))

    def synchronize(self) -> None:
        """Waits for all work on the device so far, other libraries' included."""
        with self._context:
            call(cu.cuCtxSynchronize)

    def keep_until_idle(self, thing: object) -> None:
        """A finaliser may call this."""
        self._context.release(lambda: (call(cu.cuCtxSynchronize), thing))

    def pinned(self, nbytes: int) -> Array:
        size = max(nbytes, 1)
        address = self._obtain(cu.cuMemHostAlloc, size, cu.CU_MEMHOSTALLOC_PORTABLE)
        memory = (ctypes.c_uint8 * size).from_address(address)
        self._context.release_with(memory, partial(call, cu.cuMemFreeHost, address))
        return np.frombuffer(memoryview(memory), np.uint8)[:nbytes]

    def load(self, code: bytes) -> Module:
        with self._context:
            return CudaModule(self._context, code)

    def queue(self, priority: int) -> Queue:
        return CudaQueue(self._context, priority)

    def _obtain(self, allocate: Callable[..., Any], nbytes: int, *flags: int) -> int:
        try:
            with self._context:
                return int(call(allocate, nbytes, *flags))
        except CudaError as error:
            if error.status != cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                raise
            raise MemoryError(f"{self.name} has no room for {nbytes:,} bytes") from error

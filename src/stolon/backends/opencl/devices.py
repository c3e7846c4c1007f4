"""An OpenCL device as a `Driver`."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.tools import ImmediateAllocator

from stolon.backends.gpu.driver import Driver, Module, Queue
from stolon.backends.gpu.target import GpuTarget
from stolon.backends.opencl.buffers import Buffers
from stolon.backends.opencl.calls import Calls
from stolon.backends.opencl.programs import OpenClProgram
from stolon.backends.opencl.queues import OpenClQueue
from stolon.core.dtypes import Array
from stolon.core.errors import DeviceError

NO_ROOM = (
    cl.status_code.INVALID_BUFFER_SIZE,
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
    cl.status_code.OUT_OF_HOST_MEMORY,
    cl.status_code.OUT_OF_RESOURCES,
)


@cache
def find_devices() -> tuple[Driver, ...]:
    """Those of every platform, GPUs first."""
    devices: list[cl.Device] = []
    with suppress(cl.Error):  # which is how the loader says that there is no platform
        for platform in cl.get_platforms():
            with suppress(cl.Error):  # a driver whose hardware is absent
                devices += [
                    each for each in platform.get_devices() if each.available and each.compiler_available
                ]
    if not devices:
        raise DeviceError(
            "No OpenCL device was found: install your GPU's OpenCL driver, "
            "or PoCL, which runs on the CPU (apt install pocl-opencl-icd)"
        )
    devices.sort(key=lambda device: not device.type & cl.device_type.GPU)
    return tuple(OpenClDriver(f"opencl:{index}", device) for index, device in enumerate(devices))


class OpenClDriver:
    def __init__(self, name: str, device: cl.Device) -> None:
        self.name = name
        self._calls = Calls(name)
        with self._calls:
            memory = f"{device.global_mem_size / 2**30:.1f} GiB"
            self.description = f"{device.name.strip()}, {memory} ({device.platform.name.strip()})"
            limits = GpuTarget.largest_group, device.max_work_group_size, device.max_work_item_sizes[0]
            self.target = GpuTarget(
                "opencl", largest_group=min(limits), has_float64="cl_khr_fp64" in device.extensions
            )
        self._device, self._largest_buffer = device, device.max_mem_alloc_size
        self._buffers = Buffers()
        self._opening = threading.Lock()
        self._housekeeping: cl.CommandQueue | None = None

    def allocate(self, nbytes: int, alignment: int, /) -> int:
        """A buffer starts at a multiple of the largest type's size, which is 128 bytes."""
        with self._room_for(nbytes):
            if nbytes > self._largest_buffer:  # which some drivers do not check
                problem = f"{self.name} has no room for {nbytes:,} bytes in one buffer"
                raise MemoryError(f"{problem}: its largest is of {self._largest_buffer:,}")
            # This migrates it. A plain buffer would get its memory, or fail to, only when a kernel uses it.
            buffer = ImmediateAllocator(queue := self._open())(max(nbytes, 1))
            queue.finish()
            return self._buffers.add(buffer)

    def free(self, address: int, /) -> None:
        if not self._calls.is_forked:
            with self._calls:
                self._buffers.release(address)

    def pinned(self, nbytes: int) -> Array:
        size = max(nbytes, 1)
        with self._room_for(nbytes):
            queue = self._open()
            buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR, size)
            access: Any = cl.map_flags.READ | cl.map_flags.WRITE
            mapped, _ = cl.enqueue_map_buffer(queue, buffer, access, 0, (size,), np.dtype(np.uint8))
        return np.asarray(mapped)[:nbytes]

    def load(self, code: bytes) -> Module:
        with self._calls:
            return OpenClProgram(self._open().context, code, self._buffers)

    def queue(self, priority: int) -> Queue:
        with self._calls:
            return OpenClQueue(self._open().context, priority, self._buffers, self._calls)

    def _open(self) -> cl.CommandQueue:
        """A context takes time and memory, so a device that is only listed gets none."""
        with self._opening:
            if self._housekeeping is None:
                self._housekeeping = cl.CommandQueue(cl.Context([self._device]))
            return self._housekeeping

    @contextmanager
    def _room_for(self, nbytes: int) -> Iterator[None]:
        with self._calls:
            try:
                yield
            except cl.Error as error:
                if error.code not in NO_ROOM:
                    raise
                raise MemoryError(f"{self.name} has no room for {nbytes:,} bytes") from error

"""Arrays that live on a device."""

import ctypes
import time
from typing import Any

import numpy as np

from stolon.api.devices import DeviceLike
from stolon.api.devices import device as find_device
from stolon.backends.cpu.device import Device
from stolon.backends.cpu.streams import Event
from stolon.core.dtypes import Array, DType
from stolon.core.errors import InputError
from stolon.memory.arrays import Lease, lease_of


class Tensor:
    """Made by `stolon.tensor`, or by a run with `on_device=True`. Reading it waits for pending work on it."""

    def __init__(self, memory: Array, home: Device) -> None:
        self.device = home
        self._memory, self._pending = memory, Event()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._memory.shape)

    @property
    def dtype(self) -> DType:
        return self._memory.dtype

    def __repr__(self) -> str:
        return f"Tensor({self.dtype}{list(self.shape)} on {self.device})"

    def numpy(self) -> Array:
        """A copy on the host."""
        return self._settled().copy()

    def to(self, device: DeviceLike, blocking: bool = True) -> "Tensor":
        """A copy on that device. If not `blocking`, its default stream makes the copy."""
        target, source = find_device(device), self._memory
        lease = Lease(target.pool, target.pool.allocate(source.nbytes, "a tensor"))
        result = Tensor(lease.array(self.dtype, self.shape), target)
        addresses, nbytes = (lease.block.address, source.ctypes.data), source.nbytes

        def copy() -> None:
            start = time.monotonic_ns()
            ctypes.memmove(*addresses, nbytes)
            if trace := target.trace:
                trace.span("copy", f"copy to {target}", start, bytes=nbytes)

        if blocking:
            self._settled()
            copy()
        else:  # either tensor may be dropped meanwhile: the pool holds its memory back until the event
            target.default_stream.wait(self._pending)
            target.default_stream.enqueue(copy)
            done = target.default_stream.record()
            self._busy_until(done)
            result._busy_until(done)
        return result

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        return np.array(self._settled(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._settled().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._memory.__dlpack_device__()

    def _settled(self) -> Array:
        self._pending.synchronize()
        return self._memory

    def _busy_until(self, event: Event) -> None:
        self._pending = event
        if lease := lease_of(self._memory):
            lease.last_use = event


def tensor(array: Any, device: DeviceLike = "cpu") -> Tensor:
    """A copy, on the device, of an array or of anything that speaks DLPack."""
    foreign = hasattr(array, "__dlpack__") and not hasattr(array, "__array__")
    host = np.from_dlpack(array) if foreign else np.asarray(array)
    if host.dtype.kind in "OUST":
        raise InputError(f"a tensor holds numbers, not {host.dtype}")
    return Tensor(np.require(host, host.dtype.newbyteorder("="), ("C", "A")), find_device("cpu")).to(device)

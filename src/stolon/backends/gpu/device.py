"""A GPU as a device, and arrays in its memory."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import EllipsisType
from typing import Any

import numpy as np

from stolon.backends.cpu.device import Device
from stolon.backends.gpu.command_queue import CommandQueue
from stolon.backends.gpu.driver import Driver
from stolon.cache.packs import Place
from stolon.core.dtypes import Array, DType
from stolon.core.errors import DeviceError
from stolon.memory.arrays import Lease
from stolon.memory.pool import Pool
from stolon.memory.regions import Allocator
from stolon.system.interrupts import deferred


class Gpu(Device):
    """Its streams are threads like the CPU's. Whoever has work borrows a queue, and waits for it to end."""

    _headroom = 1.25  # so that growing shapes seldom need another region

    def __init__(self, driver: Driver) -> None:
        self.name, self.driver = driver.name, driver
        self._idle: defaultdict[int, list[CommandQueue]] = defaultdict(list)
        super().__init__()

    def new_pool(self, allocator: Allocator | None = None) -> Pool:
        return super().new_pool(self.driver)

    def array(self, lease: Lease, dtype: DType, shape: Sequence[int]) -> Any:
        return GpuArray(self, lease, lease.block.address, dtype, tuple(shape))

    def read(self, place: Place, into: Any) -> None:
        def fill(piece: Array, start: int) -> None:
            Place(place.pack, place.offset + start, piece.nbytes).read_into(piece)

        with self.borrow_queue() as queue:
            queue.upload(into.address, place.size, fill)

    @contextmanager
    def borrow_queue(self, priority: int = 0) -> Iterator[CommandQueue]:
        """Nobody else has it meanwhile, so a copy never waits behind another thread's kernels."""
        with deferred():
            idle = self._idle[priority]
            try:
                queue = idle.pop()
            except IndexError:
                queue = CommandQueue(self.driver, priority)
            try:
                yield queue
            finally:
                queue.finish()  # even after an error, since the memory that it works on is freed next
            idle.append(queue)


class GpuArray:
    """Dense, with the little of NumPy's interface that the runtime uses. Its copies block."""

    def __init__(self, gpu: Gpu, base: object, address: int, dtype: DType, shape: tuple[int, ...]) -> None:
        self.gpu, self.base, self.address, self.dtype, self.shape = gpu, base, address, dtype, shape
        self.ndim, self.size = len(shape), math.prod(shape)
        self.nbytes = self.size * dtype.itemsize

    def reshape(self, shape: int | Sequence[int]) -> "GpuArray":
        sizes = [self.size] if shape == -1 else np.atleast_1d(shape).astype(int).tolist()
        return self._view(0, tuple(sizes))

    def view(self, dtype: DType) -> "GpuArray":
        """A flat one."""
        return GpuArray(self.gpu, self._root, self.address, dtype, (self.nbytes // dtype.itemsize,))

    def item(self) -> Any:
        return np.asarray(self).item()

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice | tuple[int, EllipsisType]) -> "GpuArray":
        """A run of rows, or as `array[number, ...]` one of them."""
        inner = self.shape[1:]
        if isinstance(rows, tuple):
            return self._view(range(len(self))[rows[0]] * math.prod(inner), inner)
        start, stop, _ = rows.indices(len(self))
        return self._view(start * math.prod(inner), (stop - start, *inner))

    def __setitem__(self, _: EllipsisType, source: Any) -> None:
        if not isinstance(source, GpuArray) or source.gpu is not self.gpu:
            source = np.asarray(source, self.dtype, order="C")
        self._require_like(source)
        with self.gpu.borrow_queue() as queue:
            if not isinstance(source, GpuArray):
                queue.upload_array(self.address, source)
            elif self.nbytes:
                queue.native.copy(self.address, source.address, self.nbytes)

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError(f"an array on {self.gpu} cannot be shared with the host")
        self.download(host := np.empty(self.shape, self.dtype))
        return np.asarray(host, dtype)

    def download(self, into: Array) -> None:
        """`into` is contiguous."""
        self._require_like(into)
        with self.gpu.borrow_queue() as queue:
            queue.download_array(into, self.address)

    def fill(self, zero: int) -> None:
        assert zero == 0
        with self.gpu.borrow_queue() as queue:
            queue.native.zero(self.address, self.nbytes)

    @property
    def _root(self) -> "GpuArray":
        return self.base if isinstance(self.base, GpuArray) else self

    def _view(self, start: int, shape: tuple[int, ...]) -> "GpuArray":
        return GpuArray(self.gpu, self._root, self.address + start * self.dtype.itemsize, self.dtype, shape)

    def _require_like(self, other: Any) -> None:
        if (other.dtype, other.size) != (self.dtype, self.size):
            raise DeviceError(
                f"cannot copy between {self.dtype}{list(self.shape)} on {self.gpu} "
                f"and {other.dtype}{list(other.shape)}"
            )

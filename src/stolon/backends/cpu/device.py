"""The CPU as a device: what all the runtimes of a process share."""

import math
import weakref
from collections.abc import Sequence
from functools import cache
from typing import Any

from stolon.backends.cpu.priority import PriorityGate
from stolon.backends.cpu.streams import Event, Stream
from stolon.cache.packs import Place
from stolon.core.dtypes import DType
from stolon.memory.arrays import Lease
from stolon.memory.pool import MemoryStats, Pool
from stolon.memory.regions import Allocator
from stolon.observe.trace import Trace


class Device:
    name = "cpu"
    _headroom: float = 1  # how many times larger than was asked for an allocator's regions are

    def __init__(self) -> None:
        self.priority_gate = PriorityGate()  # the CPU's serves all devices, and so does its trace
        self.trace: Trace | None = None  # while a profile is taken
        self._pools: list[weakref.ref[Pool]] = []  # unlike a WeakSet, a list can be copied while others add
        self._streams: list[weakref.ref[Stream]] = []
        self.default_stream = self.stream()
        self.pool = self.new_pool()  # for tensors that belong to no runtime

    def __repr__(self) -> str:
        return self.name

    @property
    def streams(self) -> list[Stream]:
        return [stream for reference in self._streams.copy() if (stream := reference())]

    def stream(self, priority: int = 0) -> Stream:
        stream = Stream(priority)
        self._streams.append(weakref.ref(stream, self._streams.remove))
        return stream

    def event(self, timing: bool = False) -> Event:
        return Event(timing)

    def synchronize(self) -> None:
        for stream in self.streams:
            stream.synchronize()

    def memory_stats(self) -> MemoryStats:
        """The sum over all runtimes."""
        return sum((pool.stats() for pool in self._live_pools()), MemoryStats())

    def reset_peak_stats(self) -> None:
        for pool in self._live_pools():
            pool.reset_peaks()

    def trim(self) -> None:
        for pool in self._live_pools():
            pool.trim()

    def new_pool(self, allocator: Allocator | None = None) -> Pool:
        pool = Pool(allocator, self._count_memory, self._headroom)
        self._pools.append(weakref.ref(pool, self._pools.remove))
        return pool

    def array(self, lease: Lease, dtype: DType, shape: Sequence[int]) -> Any:
        return lease.array(dtype, shape)

    def empty(
        self, pool: Pool, shape: Sequence[int], dtype: DType, owner: object, *, persistent: bool = False
    ) -> Any:
        block = pool.allocate(math.prod(shape) * dtype.itemsize, owner, persistent=persistent)
        return self.array(Lease(pool, block), dtype, shape)

    def read(self, place: Place, into: Any) -> None:
        """A stored weight, into the start of an array."""
        place.read_into(into)

    def _count_memory(self) -> None:
        if trace := cpu().trace:
            name = "memory in use" if self is cpu() else f"memory in use on {self}"
            trace.count(name, bytes=sum(pool.used for pool in self._live_pools()))

    def _live_pools(self) -> list[Pool]:
        return [pool for reference in self._pools.copy() if (pool := reference())]


@cache
def cpu() -> Device:
    return Device()

"""What the models of one runtime share, and what each has to itself."""

import threading
import weakref
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from stolon.backends.arrays import AnyArray
from stolon.backends.cpu.device import Device, cpu
from stolon.backends.cpu.threads import ThreadPool
from stolon.cache.packs import Place
from stolon.core.dtypes import U8
from stolon.core.errors import StolonError
from stolon.memory.pool import Pool
from stolon.memory.regions import Allocator
from stolon.observe.recorder import FlightRecorder
from stolon.program.program import CPU
from stolon.runtime.executor.memory_policy import MemoryPolicy
from stolon.system import forks
from stolon.system.finalisers import finalise
from stolon.system.interrupts import deferred

MOST_HELPERS = 4


class SharedResources:
    def __init__(self, device: Device, threads: int, allocator: Allocator | None = None) -> None:
        self.device, self.host, self.recorder = device, cpu(), FlightRecorder()
        self.pool, self.owns_memory = self.host.new_pool(allocator), allocator is None  # the host's
        self._pools = {self.host: self.pool}
        self._weights: weakref.WeakValueDictionary[object, AnyArray] = weakref.WeakValueDictionary()
        self.limit: Any = None  # `offload`'s `Limit`, if there is one
        self._thread_count = threads
        self._threads: Callable[[], ThreadPool | None] = lambda: None
        self.closed = False
        finalise(self, _close, self._pools)
        self.after_fork()
        forks.watch(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self.helpers = ThreadPoolExecutor(MOST_HELPERS, "stolon-actor")  # for actors that overlap

    @deferred()
    def close(self) -> None:
        """Runs in flight still finish."""
        self.closed = True
        self.helpers.shutdown(wait=False)
        _close(self._pools)

    def pool_on(self, device: Device) -> Pool:
        if (pool := self._pools.get(device)) is None:
            with deferred(), self._lock:
                if (pool := self._pools.get(device)) is None:
                    pool = device.new_pool()
                    if self.limit:
                        self.limit.cover(device, pool)
                    self._pools[device] = pool
        return pool

    def weight_on(self, device: Device, place: Place) -> AnyArray:
        """A copy of a stored weight, which all variants and models share."""
        key = device, place.pack.name, place.offset, place.size
        if (weight := self._weights.get(key)) is None:
            weight = device.empty(self.pool_on(device), [place.size], U8, "weights", persistent=True)
            device.read(place, weight)
            self._weights[key] = weight
        return weight

    def threads(self, driver: bytes) -> ThreadPool:
        """The workers, which last as long as some model uses them."""
        with self._lock:
            if (threads := self._threads()) is None:
                threads = ThreadPool(self._thread_count, driver, self.host.priority_gate.address)
                self._threads = weakref.ref(threads)
            return threads

    def explain(self, error: StolonError, sections: Mapping[str, list[str]]) -> None:
        self.recorder.explain(error, {**sections, "pool": [str(self.pool_on(self.device).stats())]})


def _close(pools: Mapping[Device, Pool]) -> None:
    for pool in list(pools.values()):
        pool.close()


@dataclass
class ModelResources:
    name: str
    shared: SharedResources
    memory: MemoryPolicy
    supplied: Collection[int] = ()  # the outputs for which every run brings its own memory
    devices: Mapping[str, Device] = field(default_factory=lambda: {CPU: cpu()})  # that its programs name
    resident: Collection[int] = ()  # the inputs that every run brings on the runtime's own device

    @property
    def uses_gpus(self) -> bool:
        return len(self.devices) > 1

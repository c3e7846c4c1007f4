"""What the models of one runtime share, and what each has to itself."""

import threading
import weakref
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING

from stolon.backends.cpu.device import Device
from stolon.backends.cpu.threads import ThreadPool
from stolon.core import forks
from stolon.core.errors import StolonError
from stolon.memory.allocators import Allocator
from stolon.observe.recorder import FlightRecorder
from stolon.runtime.workspaces import BoundWorkspace, PooledWorkspaces

if TYPE_CHECKING:
    from stolon.runtime.limit import Limit

MOST_HELPERS = 4


class Shared:
    def __init__(self, device: Device, threads: int, allocator: Allocator | None = None) -> None:
        self.device, self.recorder = device, FlightRecorder()
        self.pool, self.owns_memory = device.new_pool(allocator), allocator is None
        self.limit: Limit | None = None
        self._thread_count = threads
        self._threads: Callable[[], ThreadPool | None] = lambda: None
        self.closed = False
        weakref.finalize(self, self.pool.close)
        self.after_fork()
        forks.watch(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self.helpers = ThreadPoolExecutor(MOST_HELPERS, "stolon-actor")  # for actors that overlap

    def close(self) -> None:
        """Runs in flight still finish."""
        self.closed = True
        self.helpers.shutdown(wait=False)
        self.pool.close()

    def threads(self, driver: bytes) -> ThreadPool:
        """The workers, which last as long as some model uses them."""
        with self._lock:
            if (threads := self._threads()) is None:
                threads = ThreadPool(self._thread_count, driver, self.device.precedence.address)
                self._threads = weakref.ref(threads)
            return threads


@dataclass
class Resources:
    name: str
    shared: Shared
    workspaces: PooledWorkspaces | BoundWorkspace
    supplied: Collection[int] = ()  # the outputs for which every run brings its own memory

    def explain(self, error: StolonError, sections: Mapping[str, list[str]]) -> None:
        self.shared.recorder.explain(error, {**sections, "pool": [str(self.shared.pool.stats())]})

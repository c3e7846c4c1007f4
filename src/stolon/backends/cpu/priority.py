"""Lets an urgent run have the cores to itself."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from stolon.system import forks
from stolon.system.interrupts import POLL_SECONDS
from stolon.system.waits import Monitor


class PriorityGate:
    """The highest priority among the runs in progress, in a word that the driver reads after each kernel.

    A plain `run` has priority 0 and is not counted, which keeps it cheap: it gives way, but holds nobody up.
    """

    def __init__(self) -> None:
        self._highest = ctypes.c_int64()
        self.address = ctypes.addressof(self._highest)
        self.after_fork()
        forks.watch(self)

    def after_fork(self) -> None:
        self._changed = Monitor()
        self._running: list[int] = []
        self._publish()

    @contextmanager
    def running(self, priority: int) -> Iterator[None]:
        with self._changed:
            self._running.append(priority)
            self._publish()
        try:
            yield
        finally:
            with self._changed:
                self._running.remove(priority)
                self._publish()
                self._changed.notify_all()

    def give_way(self, priority: int, stop: Callable[[], None]) -> None:
        """Wait until nothing more urgent runs. `stop` is polled, and raises to end the wait."""
        stop()
        while self._highest.value > priority:
            with self._changed:
                self._changed.wait_for(lambda: self._highest.value <= priority, POLL_SECONDS)
            stop()

    def _publish(self) -> None:
        self._highest.value = max(self._running, default=-(2**63))

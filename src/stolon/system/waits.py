"""Ways to wait for another thread that Ctrl-C can end, and cannot break.

The standard library takes and releases the lock of a `Condition` in Python code, and so of a `Future` too.
Ctrl-C there leaves the lock held for good, or releases it twice.
"""

import math
import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from time import perf_counter
from typing import TypeVar

from stolon.core.errors import DeviceError
from stolon.system import forks
from stolon.system.interrupts import POLL_SECONDS, allowed, deferred

_Result = TypeVar("_Result")
# On Windows, Ctrl-C does not end the wait for a lock.
_LONGEST_SLEEP = POLL_SECONDS if sys.platform == "win32" else threading.TIMEOUT_MAX


class Monitor:
    """A `threading.Condition` that defers Ctrl-C while it is held. It is re-entrant, but not for a `wait`."""

    def __init__(self) -> None:
        self._lock, self._section = threading.RLock(), deferred()
        self._waiters: set[threading.Lock] = set()

    def acquire(self) -> None:
        self._section.__enter__()
        self._lock.acquire()

    def release(self, *_: object) -> None:
        self._lock.release()
        self._section.__exit__()

    __enter__, __exit__ = acquire, release

    def wait(self, timeout: float | None = None) -> None:
        (waiter := threading.Lock()).acquire()
        self._waiters.add(waiter)
        deadline = perf_counter() + (math.inf if timeout is None else timeout)
        self._lock.release()
        try:
            with allowed():
                while (left := deadline - perf_counter()) > 0:
                    if waiter.acquire(timeout=min(left, _LONGEST_SLEEP)):
                        break
        finally:
            self._lock.acquire()
            self._waiters.discard(waiter)

    def wait_for(self, predicate: Callable[[], object], timeout: float = float("inf")) -> bool:
        deadline = perf_counter() + timeout
        while not (holds := predicate()) and (left := deadline - perf_counter()) > 0:
            self.wait(left)
        return bool(holds)

    def notify_all(self) -> None:
        waiters, self._waiters = self._waiters, set()
        for waiter in waiters:
            waiter.release()


class SturdyFuture(Future[_Result]):
    def __init__(self) -> None:
        super().__init__()
        self._process = os.getpid()
        self._monitors = {self._process: Monitor()}

    @property  # type: ignore[override]
    def _condition(self) -> Monitor:
        """A forked child has its own, since a thread of its parent may have held the first."""
        process = os.getpid()
        return self._monitors.get(process) or self._monitors.setdefault(process, Monitor())

    @_condition.setter
    def _condition(self, _: object) -> None:
        """The one that `Future` makes is not used."""

    def require_reachable(self) -> None:
        if self._process != os.getpid() and not self.done():
            raise DeviceError("this work was pending when the process forked, and only the parent does it")

    def result(self, timeout: float | None = None) -> _Result:
        self.require_reachable()
        try:
            return super().result(timeout)
        finally:
            del self  # or its error's traceback would keep it, in a cycle

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self.require_reachable()
        return super().exception(timeout)

    @deferred()
    def cancel(self) -> bool:
        return super().cancel()  # with all of its callbacks


@contextmanager
def holding(lock: threading.Lock, stop: Callable[[], None]) -> Iterator[None]:
    """For a lock that may be held for long, in a deferred section. `stop` may end the wait, by raising."""
    while not lock.acquire(timeout=POLL_SECONDS):
        forks.give_way(stop)
    try:
        yield
    finally:
        lock.release()

"""Streams, which do work in order, and events, which order streams and time them."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from stolon.core.errors import DeviceError, InputError
from stolon.system import forks
from stolon.system.interrupts import deferred
from stolon.system.waits import SturdyFuture


class _Mark(SturdyFuture[int]):
    """Gives the time at which a stream reached some point."""


class Event:
    """A point in a stream. Until it is recorded, it counts as passed."""

    def __init__(self, timing: bool = False) -> None:
        self.timing = timing
        self._mark: _Mark | None = None

    def query(self) -> bool:
        return self._mark is None or self._mark.done()

    def synchronize(self) -> None:
        if self._mark is not None:
            self._mark.result()

    def elapsed_ms(self, end: "Event") -> float:
        """The time from this event to `end`. Waits for both."""
        if not (self.timing and end.timing) or self._mark is None or end._mark is None:
            raise InputError("both events must be made with timing=True, and be recorded on a stream")
        return (end._mark.result() - self._mark.result()) / 1e6

    def when_passed(self, callback: Callable[[], None]) -> None:
        assert self._mark is not None
        self._mark.add_done_callback(lambda _: callback())


class Stream:
    """A run on a stream of higher `priority` pauses the others at their next kernel boundary."""

    def __init__(self, priority: int = 0) -> None:
        if not isinstance(priority, int) or abs(priority) >= 2**31:
            raise InputError(f"a priority is a 32-bit integer, not {priority!r}")
        self.priority = priority
        self.after_fork()
        forks.watch(self)

    def after_fork(self) -> None:
        self._worker = ThreadPoolExecutor(1, "stolon-stream")
        self._lock = threading.Lock()
        self._last = Event()

    def record(self, event: Event | None = None) -> Event:
        event = event or Event()
        event._mark = self.enqueue(lambda: None)._mark
        return event

    def wait(self, event: Event) -> None:
        """Later work on this stream starts once the event, as last recorded, has passed."""
        if (mark := event._mark) is not None and not mark.done():
            mark.require_reachable()
            self.enqueue(mark.result)

    def query(self) -> bool:
        """Whether all work so far is done."""
        return self._last.query()

    def synchronize(self) -> None:
        self._last.synchronize()

    @deferred()
    def enqueue(self, work: Callable[[], object]) -> Event:
        """`work` must report its own outcome. The event passes when it has ended."""
        event = Event()
        mark = event._mark = _Mark()
        with self._lock:
            try:
                self._worker.submit(self._do, work, mark)  # which keeps the stream on its device's list
            except RuntimeError as error:
                mark.cancel()  # if only the thread was lacking, the work is in the queue all the same
                raise DeviceError(f"the stream can take no work: {error}") from error
            self._last = event
        return event

    def _do(self, work: Callable[[], object], mark: _Mark) -> None:
        if mark.set_running_or_notify_cancel():
            try:
                work()
            finally:
                mark.set_result(time.perf_counter_ns())

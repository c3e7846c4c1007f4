"""Streams, which do work in order, and events, which order streams and time them."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

from stolon.core import forks
from stolon.core.errors import InputError


class Event:
    """A point in a stream. Until it is recorded, it counts as passed."""

    def __init__(self, timing: bool = False) -> None:
        self.timing = timing
        self.mark: Future[int] | None = None  # gives the time at which the stream reached it

    def query(self) -> bool:
        return self.mark is None or self.mark.done()

    def synchronize(self) -> None:
        if self.mark is not None:
            self.mark.result()

    def elapsed_ms(self, end: "Event") -> float:
        """The time from this event to `end`. Waits for both."""
        if not (self.timing and end.timing) or self.mark is None or end.mark is None:
            raise InputError("both events must be made with timing=True, and be recorded on a stream")
        return (end.mark.result() - self.mark.result()) / 1e6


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
        event.mark = self.enqueue(lambda: None)
        return event

    def wait(self, event: Event) -> None:
        """Later work on this stream starts once the event, as last recorded, has passed."""
        if (mark := event.mark) is not None:
            self.enqueue(lambda: wait([mark]))

    def query(self) -> bool:
        """Whether all work so far is done."""
        return self._last.query()

    def synchronize(self) -> None:
        self._last.synchronize()

    def enqueue(self, work: Callable[[], object]) -> "Future[int]":
        """`work` must report its own outcome. The future gives the time at which it ended."""

        def timed() -> int:
            work()
            return time.monotonic_ns()

        with self._lock:
            mark = self._last.mark = self._worker.submit(timed)
        return mark

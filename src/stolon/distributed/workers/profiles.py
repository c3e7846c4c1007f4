"""Has the workers take part in the owner's profile."""

import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from stolon.backends.cpu.device import cpu
from stolon.core.dtypes import Array
from stolon.core.errors import StolonError
from stolon.distributed.workers.remote import Remote, result_of
from stolon.observe.trace import Trace
from stolon.runtime.executor.request import Stop

CLOCK_READINGS = 5


class Profiles:
    def __init__(self, share_a_clock: bool) -> None:
        self._share_a_clock, self._lock = share_a_clock, threading.Lock()
        self._tracing: dict[Remote, tuple[Trace, int]] = {}  # and its origin, on the owner's clock

    def join(self, trace: Trace, worker: Remote, stop: Stop) -> None:
        with self._lock:
            if worker not in self._tracing:
                lead = 0 if self._share_a_clock else _lead_of(worker, stop)
                self._tracing[worker] = trace, result_of(worker.ask("trace"), stop) - lead
                trace.before_end.append(partial(self._gather, worker))

    def gather(self) -> None:
        for worker in list(self._tracing):
            self._gather(worker)

    def _gather(self, worker: Remote) -> None:
        with self._lock, suppress(StolonError):  # a lost worker's events are lost with it
            if joined := self._tracing.pop(worker, None):
                events = []
                while some := worker.ask("events").result():
                    events += some
                joined[0].merge(f"stage {worker.stage}", events, joined[1])


def record_transfer(what: str, start: int, step: int, tensors: Mapping[str, Array]) -> None:
    """A node's "send" or "receive", which ends now."""
    if trace := cpu().trace:
        nbytes = sum(x.nbytes for x in tensors.values())
        trace.span(what, what, max(start, trace.origin), step=step, bytes=nbytes)


def _lead_of(worker: Remote, stop: Stop) -> int:
    """How far its clock is ahead, to within half of the quickest round trip."""
    readings = []
    for _ in range(CLOCK_READINGS):
        start = time.perf_counter_ns()
        theirs: int = result_of(worker.ask("clock"), stop)
        end = time.perf_counter_ns()
        readings.append((end - start, theirs - (start + end) // 2))
    return min(readings)[1]

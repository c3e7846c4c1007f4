"""A producer thread that prepares batches while the model runs."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from typing import Any, Generic, TypeVar

from stolon.backends.cpu.device import cpu
from stolon.core.errors import StolonError, Timeout
from stolon.runtime.calls.tracebacks import drop_frames
from stolon.runtime.executor.resources import SharedResources
from stolon.system.interrupts import deferred
from stolon.system.waits import Monitor

MOST_BYTES = 256 << 20
HISTORY = 16

_Slot = TypeVar("_Slot")
_Result = TypeVar("_Result")
_log = logging.getLogger("stolon")

# Checks a batch. Gives its size in bytes, and a function that copies it into a slot on the device.
Prepare = Callable[[Any], tuple[int, Callable[[], _Slot]]]


class DataQueue(Generic[_Slot]):
    """Holds at most `capacity` slots, and beyond the first at most `MOST_BYTES`.

    A slot is its reader's for as long as the reader refers to it.
    """

    def __init__(self, batches: Iterable[Any], prepare: Prepare[_Slot], capacity: int, model: str) -> None:
        self._capacity, self._model = capacity, model
        self._ready: deque[tuple[_Slot, int]] = deque()
        self._changed = Monitor()
        self._uploading = threading.RLock()  # `close` waits for it, so that no slot outlives the queue
        self._ended = self._closed = False
        self.failure: BaseException | None = None
        self._history: deque[tuple[float, str, int]] = deque(maxlen=HISTORY)
        # A daemon, since it may be stuck in the caller's own code.
        self._producer = threading.Thread(
            target=self._produce, args=(batches, prepare), name="stolon-data", daemon=True
        )

    def consume(self, read: Callable[["DataQueue[_Slot]"], _Result | None]) -> Generator[_Result, None, None]:
        """Starts the producer, and yields what `read` makes of the queue until that is None."""
        try:
            with closing(self):
                with deferred():
                    self._producer.start()
                while (result := read(self)) is not None:
                    yield result
        except KeyboardInterrupt:  # it may have come on the way into `close`
            self.close()
            raise

    def get(self, timeout: float | None) -> _Slot | None:
        """The next slot, or None at the end. A producer's exception comes after its last batch."""
        start, depth = time.perf_counter_ns(), len(self._ready)
        slot = self._wait_for_slot(math.inf if timeout is None else timeout)
        if slot is not None and (trace := cpu().trace):
            trace.span("wait", "wait for data", start, depth=depth, model=self._model)
        return slot

    def close(self) -> None:
        """Drops what is queued. The producer asks for no further batch."""
        with deferred(), self._uploading, self._changed:
            self._closed = True
            self._ready.clear()
            self._changed.notify_all()

    def history(self) -> list[str]:
        now = time.perf_counter()
        return [f"{when - now:+9.3f} s  {what}; {depth} queued" for when, what, depth in self._history.copy()]

    def _wait_for_slot(self, patience: float) -> _Slot | None:
        for tenth in range(1, 11):
            with self._changed:
                if self._changed.wait_for(lambda: self._ready or self._ended, patience / 10):
                    return self._pop()
            if tenth < 10:
                _log.warning("no batch for %.3g s; giving up after %.3g s", patience * tenth / 10, patience)
        raise Timeout(f"the data source gave no batch for {patience:g} s")

    def _pop(self) -> _Slot | None:
        if not self._ready:
            if self.failure is not None:
                raise self.failure
            return None
        slot, _ = self._ready.popleft()
        self._note("took a batch")
        self._changed.notify_all()
        return slot

    def _produce(self, batches: Iterable[Any], prepare: Prepare[_Slot]) -> None:
        try:
            self._fill(iter(batches), prepare)
        except BaseException as error:  # the consumer raises it, with this thread's traceback
            self.failure = error
        with self._changed:
            self._ended = True
            self._note("the data ended" if self.failure is None else "the producer failed")
            self._changed.notify_all()

    def _fill(self, batches: Iterator[Any], prepare: Prepare[_Slot]) -> None:
        end = object()
        while self._wait_for_room(0):
            self._note("asked for a batch")
            if (batch := next(batches, end)) is end:
                return
            nbytes, upload = prepare(batch)
            self._wait_for_room(nbytes)
            with self._uploading:
                if not self._closed:
                    self._push(upload(), nbytes)
            del upload  # and whatever it has claimed

    def _wait_for_room(self, nbytes: int) -> bool:
        def has_room() -> bool:
            fits = sum(size for _, size in self._ready) + nbytes <= MOST_BYTES
            return not self._ready or (len(self._ready) < self._capacity and fits)

        with self._changed:
            self._changed.wait_for(has_room)
            return not self._closed

    def _push(self, slot: _Slot, nbytes: int) -> None:
        with self._changed:
            self._ready.append((slot, nbytes))
            self._note(f"filled a slot of {nbytes:,} bytes")
            self._changed.notify_all()

    def _note(self, what: str) -> None:
        self._history.append((time.perf_counter(), what, len(self._ready)))


def queued(
    batches: Iterable[Any],
    prepare: Prepare[_Slot],
    run: Callable[[_Slot], _Result],
    name: str,
    shared: SharedResources,
    prefetch: int,
    timeout: float | None,
) -> Generator[_Result, None, None]:
    """What `run` makes of each batch. An error that is not the producer's tells the queue's history."""

    def run_next(queue: DataQueue[_Slot]) -> _Result | None:
        try:
            return None if (slot := queue.get(timeout)) is None else run(slot)
        except StolonError as error:
            if error is not queue.failure:
                shared.explain(error, {"queue": queue.history()})
                drop_frames(error)
            raise
        except KeyboardInterrupt as error:
            drop_frames(error)
            raise
        finally:
            slot = None  # or an error's traceback would keep it

    return DataQueue(batches, prepare, prefetch, name).consume(run_next)

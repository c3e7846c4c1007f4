"""A run on a stream."""

from collections.abc import Callable, Collection
from concurrent.futures import CancelledError
from functools import partial
from typing import Any

from stolon.backends.cpu.streams import Stream
from stolon.runtime.calls.tensor import Tensor, enqueue_in_order
from stolon.runtime.calls.tracebacks import drop_frames
from stolon.runtime.executor.request import Stop, never
from stolon.system.interrupts import deferred
from stolon.system.waits import SturdyFuture


class RunFuture(SturdyFuture[dict[str, Any]]):
    """It stays cancellable until the run has ended; a cancelled run stops at the next check.

    It lets go of the run's memory before it completes, so that whoever waited for it finds that free.
    """

    _started = False
    _work: Callable[[Stop], dict[str, Any]] | None = None

    def running(self) -> bool:
        return self._started and not self.done()

    @deferred()
    def cancel(self) -> bool:
        if cancelled := super().cancel():
            self._work = None
        return cancelled

    def fail(self, error: BaseException) -> None:
        self._work = None
        drop_frames(error)
        if self.set_running_or_notify_cancel():
            self.set_exception(error)

    @deferred()
    def enqueue(
        self,
        work: Callable[[Stop], dict[str, Any]],
        stream: Stream,
        read: Collection[Tensor],
        written: Collection[Tensor],
        deadline: Stop = never,
    ) -> None:
        self._work = work
        enqueue_in_order(stream, partial(self._fulfil, deadline), read, written)

    def _fulfil(self, deadline: Stop) -> None:
        def stop() -> None:
            if self.cancelled():
                raise CancelledError
            deadline()

        self._started, work, self._work = True, self._work, None
        try:
            if work is None:
                raise CancelledError
            result = work(stop)
        except BaseException as error:
            del work
            self.fail(error)
        else:
            del work
            if self.set_running_or_notify_cancel():
                self.set_result(result)

"""A run on a stream."""

from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from typing import Any

from stolon.runtime.request import Stop


class RunFuture(Future[dict[str, Any]]):
    """It stays cancellable until the run has ended; a cancelled run stops at the next check."""

    _started = False

    def running(self) -> bool:
        return self._started and not self.done()

    def fulfil(self, work: Callable[[Stop], dict[str, Any]], deadline: Stop) -> None:
        def stop() -> None:
            if self.cancelled():
                raise CancelledError
            deadline()

        self._started = True
        try:
            stop()
            result = work(stop)
        except BaseException as error:
            self.fail(error)
        else:
            if self.set_running_or_notify_cancel():
                self.set_result(result)

    def fail(self, error: BaseException) -> None:
        if self.set_running_or_notify_cancel():
            self.set_exception(error)

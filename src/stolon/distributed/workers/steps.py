"""A worker's loop: receive a step's tensors, run the stage, and send its results on."""

import itertools
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError

from stolon.core.errors import StolonError
from stolon.distributed.transport.edges import Edges
from stolon.distributed.transport.wire import EdgeError
from stolon.distributed.workers.control import encode_error
from stolon.distributed.workers.profiles import record_transfer
from stolon.distributed.workers.progress import Progress
from stolon.distributed.workers.stage import LoadedStage


class Steps:
    """It lasts as long as its edges do. `tell` sends a message to the owner."""

    def __init__(
        self, stage: LoadedStage, edges: Edges, progress: Progress, tell: Callable[..., None]
    ) -> None:
        self._stage, self.edges, self._progress, self._tell = stage, edges, progress, tell
        self._cancelled: set[int] = set()
        self._current = 0
        self.sending = threading.Lock()

    def start(self) -> None:
        threading.Thread(target=self._loop, name="stolon-steps", daemon=True).start()

    def cancel(self, step: int) -> None:
        self._cancelled = {x for x in (*self._cancelled, step) if x >= self._current}

    def _loop(self) -> None:
        try:
            for self._current in itertools.count():
                if not self._step():
                    self.edges.skip(self._current)
                    self.edges.drain()
        except Exception as error:
            self._tell("broken", text=str(error), peer=error.peer if isinstance(error, EdgeError) else None)

    def _step(self) -> bool:
        """Whether the current step's results were sent."""
        step = self._current
        try:
            start = time.perf_counter_ns()
            if (feeds := self.edges.receive()) is None:
                return False
            if isinstance(feeds, StolonError):
                raise feeds
            record_transfer("receive", start, step, feeds)
            self._stop()
            with self._progress:
                results = self._stage.run(feeds, self._stop)
            del feeds
            with self.sending:
                start = time.perf_counter_ns()
                self.edges.send(step, results)
                self.edges.drain()
                record_transfer("send", start, step, results)
        except CancelledError:
            return False
        except Exception as error:
            self.edges.check()  # their failure is not the step's alone
            self._tell("failed", step=step, error=encode_error(error))
            return False
        return True

    def _stop(self) -> None:
        self.edges.check()
        if self._current in self._cancelled:
            raise CancelledError

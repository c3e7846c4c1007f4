"""Shares out work that runs without the GIL among the cores that the caller leaves idle."""

import threading
from collections.abc import Callable
from contextlib import suppress
from heapq import heappop, heappush
from typing import Generic, TypeVar

from stolon.system.interrupts import deferred

_Result = TypeVar("_Result")


class JobPool(Generic[_Result]):
    """Up to `size` threads, which last only while there are jobs. The caller does whatever they leave.

    Close it in a deferred section that excludes forks. No job is then running when that section ends.
    `ThreadPoolExecutor` would refuse its jobs once the main thread has ended, or if no thread can be started.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._threads: list[threading.Thread] = []
        self._waiting: list[tuple[int, int, Callable[[], _Result]]] = []
        self._submitted = 0
        self._results: dict[int, _Result] = {}
        self._errors: list[Exception] = []

    @deferred()
    def submit(self, job: Callable[[], _Result], cost: int = 0) -> None:
        """The costliest go first, so that the threads end together."""
        heappush(self._waiting, (-cost, self._submitted, job))
        self._submitted += 1
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        if len(self._threads) < self._size:
            with suppress(RuntimeError):  # the process may have no more threads
                (thread := threading.Thread(target=self._work, name="stolon-compile")).start()
                self._threads.append(thread)

    def results(self, progress: Callable[[float], None]) -> list[_Result]:
        """Of all jobs, in the order in which they were submitted."""
        while self._take_one():
            progress(len(self._results) / self._submitted)
        self.close()
        if self._errors:
            raise self._errors[0]
        return [self._results[number] for number in range(self._submitted)]

    @deferred()
    def close(self) -> None:
        """Drops the jobs that have not started, and waits for the others."""
        self._waiting.clear()
        for thread in self._threads:
            thread.join()

    def _work(self) -> None:
        while self._take_one():
            pass

    def _take_one(self) -> bool:
        try:
            _, number, job = heappop(self._waiting)
        except IndexError:
            return False
        try:
            self._results[number] = job()
        except Exception as error:
            self._errors.append(error)
        return not self._errors

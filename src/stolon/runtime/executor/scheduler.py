"""Fires the actors of one run, each as soon as its edges allow.

The caller's thread fires them, so a chain pays no hop. Before a thread starts on a slow actor, it calls
a helper for the others that are ready, unless a memory limit was planned for one actor at a time.
Every run has its own tensors and bindings, so runs never mix.
"""

import heapq
import threading
import time
import weakref
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future, wait
from contextlib import suppress
from queue import SimpleQueue

from stolon.core.dtypes import Array
from stolon.core.guards import Bindings, GuardFailed
from stolon.runtime.executor.actors import Actor, label_of, revealing
from stolon.runtime.executor.request import Request
from stolon.runtime.executor.resources import SharedResources
from stolon.system.interrupts import deferred

WORTH_A_THREAD = 1e-3  # seconds
SHOWN_ACTORS = 12


class Run:
    """`readers` counts the uses of each slot; a tensor is dropped after its last."""

    def __init__(
        self,
        actors: Sequence[Actor],
        readers: dict[int, int],
        shared: SharedResources,
        arrays: dict[int, Array],
        bindings: Bindings,
        request: Request,
    ) -> None:
        self._actors, self._readers, self._shared = actors, readers.copy(), shared
        self._arrays, self._bindings, self._request = arrays, bindings, request
        self._lock = threading.Lock()  # for all that follows
        self._waits = [actor.waits_for for actor in actors]
        self._ready = [index for index, count in enumerate(self._waits) if not count]
        self._firing = 0
        self._helpers: list[Future[None]] = []
        self._news: SimpleQueue[None] = SimpleQueue()  # wakes the caller when an actor ends
        self._states: dict[int, str] = {}
        self._failure: BaseException | None = None
        self._cutoff = len(actors)  # actors from here on do not fire, or are stopped

    def finish(self) -> None:
        """Raises the failure that running the actors in order would have met first."""
        try:
            while self._fire_ready():
                self._news.get()
        except BaseException as interruption:  # such as Ctrl-C
            with self._lock:
                self._failure, self._cutoff = interruption, 0
        if self._helpers:  # they must be done with the tensors
            with deferred():
                wait([helper for helper in self._helpers if not helper.cancel()])
        if self._failure is not None:
            self._arrays.clear()
            if isinstance(self._failure, GuardFailed):
                self._forget_later_bindings()
            try:
                raise self._failure
            finally:
                self._failure = None  # its traceback refers back to this run

    def describe(self) -> list[str]:
        """What each actor was doing, or those around the one that failed."""
        states = [
            self._states.get(index, "waiting for its inputs" if waits else "ready")
            for index, waits in enumerate(self._waits)
        ]
        lines = [f"{x.behaviour.name}: {state}" for x, state in zip(self._actors, states, strict=True)]
        if len(lines) <= SHOWN_ACTORS:
            return lines
        totals = ", ".join(f"{count} {state}" for state, count in Counter(states).items())
        return [*lines[max(0, self._cutoff - SHOWN_ACTORS // 2) :][:SHOWN_ACTORS], f"in all: {totals}"]

    def _fire_ready(self, is_helper: bool = False) -> bool:
        """Fire actors until none is ready. Returns whether other threads are still firing some."""
        while True:
            with self._lock:
                if not self._ready or self._ready[0] >= self._cutoff:
                    return self._firing > 0
                index = heapq.heappop(self._ready)
                actor = self._actors[index]
                self._firing += 1
                if self._ready and actor.seconds > WORTH_A_THREAD and not self._request.grant:
                    with deferred(), suppress(RuntimeError):  # no thread is to be had: this one does it all
                        self._helpers.append(self._shared.helpers.submit(_help, weakref.ref(self)))
                request = self._overlapping(index) if self._helpers else self._request
            start = time.perf_counter()
            self._shared.recorder.events.append((start, actor.behaviour.name, "fired"))
            try:
                actor.behaviour.fire(self._arrays, self._bindings, request)
            except BaseException as error:
                if not (is_helper or isinstance(error, Exception)):
                    raise
                self._fail(index, error)
            else:
                actor.seconds = time.perf_counter() - start
                self._pass_on(index)
            if is_helper:
                self._news.put(None)

    def _overlapping(self, index: int) -> Request:
        def stop() -> None:
            if index >= self._cutoff:
                raise CancelledError
            self._request.stop()

        return self._request._replace(stop=stop)

    def _fail(self, index: int, error: BaseException) -> None:
        with self._lock:
            self._firing -= 1
            self._states[index] = "stopped" if isinstance(error, CancelledError) else "failed"
            if index < self._cutoff:
                self._failure, self._cutoff = error, index

    def _pass_on(self, index: int) -> None:
        actor = self._actors[index]
        with self._lock:
            self._firing -= 1
            self._states[index] = "done"
            for slot in actor.behaviour.step.reads:
                self._readers[slot] -= 1
                if not self._readers[slot]:
                    del self._arrays[slot]
            for successor in actor.successors:
                self._waits[successor] -= 1
                if not self._waits[successor]:
                    heapq.heappush(self._ready, successor)

    def _forget_later_bindings(self) -> None:
        """The next variant must not depend on which of the later actors happened to run."""
        later = {call.label for x in self._actors[self._cutoff + 1 :] for call in revealing(x.behaviour.step)}
        for name in [name for name in self._bindings if label_of(name) in later]:
            del self._bindings[name]


def _help(reference: "weakref.ref[Run]") -> None:
    """The reference is weak since a call for help may wait in line until long after its run."""
    if run := reference():
        run._fire_ready(is_helper=True)

"""Fires the actors of one run, each as soon as its edges allow.

The caller's thread fires them, so a chain pays no hop. Only when two slow actors are ready at once
does one go to a helper thread. Every run has its own tensors and facts, so runs never mix.
"""

import heapq
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait

from stolon.core.dtypes import Array
from stolon.core.errors import StolonError
from stolon.core.guards import Facts
from stolon.runtime.actors import Actor
from stolon.runtime.request import Request
from stolon.runtime.resources import Resources

WORTH_A_THREAD = 1e-3  # seconds
SHOWN_ACTORS = 12


class Run:
    """`readers` counts the uses of each slot; a tensor is dropped after its last."""

    def __init__(
        self,
        actors: Sequence[Actor],
        readers: dict[int, int],
        resources: Resources,
        arrays: dict[int, Array],
        facts: Facts,
        request: Request,
    ) -> None:
        self._actors, self._readers, self._resources = actors, readers.copy(), resources
        self._arrays, self._facts, self._request = arrays, facts, request
        self._waits = [actor.waits_for for actor in actors]
        self._ready = [index for index, count in enumerate(self._waits) if not count]
        self._away: dict[Future[None], int] = {}
        self._states: dict[int, str] = {}
        self._failure: BaseException | None = None
        self._cutoff = len(actors)  # actors from here on do not fire

    def finish(self) -> None:
        """Raises the failure that running the actors in order would have met first."""
        try:
            while self._ready or self._away:
                self._advance()
        except BaseException as interruption:  # such as Ctrl-C: helpers must be done with the tensors
            self._failure, self._cutoff = interruption, 0
            wait([future for future in self._away if not future.cancel()])
        if self._failure is not None:
            self._arrays.clear()
            if isinstance(self._failure, StolonError):
                self._resources.explain(self._failure, actors=self._describe())
            try:
                raise self._failure
            finally:
                self._failure = None  # its traceback refers back to this run

    def _advance(self) -> None:
        if self._ready:
            index = heapq.heappop(self._ready)
            if self._ready and self._actors[index].seconds > WORTH_A_THREAD:
                self._hand_out()
        elif unstarted := next((future for future in self._away if future.cancel()), None):
            index = self._away.pop(unstarted)  # the helpers are busy, perhaps waiting as this thread would
        else:
            for future in wait(self._away, return_when=FIRST_COMPLETED).done:
                self._settle(self._away.pop(future), future.exception())
            return
        if index < self._cutoff:
            try:
                self._fire(index, self._overlapping(index) if self._away else self._request)
            except Exception as error:
                self._settle(index, error)
            else:
                self._settle(index, None)

    def _hand_out(self) -> None:
        for index in [
            i for i in self._ready if self._actors[i].seconds > WORTH_A_THREAD and i < self._cutoff
        ]:
            try:
                self._away[
                    self._resources.shared.helpers.submit(self._fire, index, self._overlapping(index))
                ] = index
            except RuntimeError:  # the interpreter is shutting down, and starts no more work on threads
                break
            self._ready.remove(index)
        heapq.heapify(self._ready)

    def _overlapping(self, index: int) -> Request:
        def stop() -> None:
            failed = [
                i
                for future, i in list(self._away.items())
                if future.done() and not future.cancelled() and future.exception()
            ]
            if index >= min([self._cutoff, *failed]):
                raise CancelledError
            self._request.stop()

        return self._request._replace(stop=stop)

    def _fire(self, index: int, request: Request) -> None:
        actor, start = self._actors[index], time.monotonic()
        self._resources.shared.recorder.events.append((start, actor.behaviour.name, "fired"))
        actor.behaviour.fire(self._arrays, self._facts, request)
        actor.seconds = time.monotonic() - start

    def _settle(self, index: int, error: BaseException | None) -> None:
        if error is not None:
            self._states[index] = "stopped" if isinstance(error, CancelledError) else "failed"
            if index < self._cutoff and (not isinstance(error, CancelledError) or self._failure is None):
                self._failure, self._cutoff = error, index
            return
        actor = self._actors[index]
        self._states[index] = "done"
        for slot in actor.behaviour.step.reads:
            self._readers[slot] -= 1
            if not self._readers[slot]:
                del self._arrays[slot]
        for successor in actor.successors:
            self._waits[successor] -= 1
            if not self._waits[successor]:
                heapq.heappush(self._ready, successor)

    def _describe(self) -> list[str]:
        first = max(0, self._cutoff - SHOWN_ACTORS // 2)
        states = [
            self._states.get(i, "waiting for its inputs" if self._waits[i] else "ready")
            for i in range(len(self._actors))
        ]
        lines = [
            f"{actor.behaviour.name}: {state}" for actor, state in zip(self._actors, states, strict=True)
        ]
        shown = lines[first : first + SHOWN_ACTORS]
        totals = ", ".join(f"{count} {state}" for state, count in Counter(states).items())
        return shown if shown == lines else [*shown, f"in all: {totals}"]

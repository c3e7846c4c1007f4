"""The owner's end of the steps in flight, from when the workers are connected until one is lost."""

import itertools
import math
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import CancelledError, InvalidStateError
from contextlib import suppress
from copy import copy as copy_of  # of an error, since each caller adds its own traceback
from typing import TypeAlias

from stolon.core.dtypes import Array
from stolon.core.errors import StolonError, Timeout
from stolon.distributed.transport.edges import Edges
from stolon.distributed.transport.wire import EdgeError
from stolon.distributed.workers.control import Message, decode_error
from stolon.distributed.workers.profiles import record_transfer
from stolon.distributed.workers.remote import Remote
from stolon.program.stages import OWNER
from stolon.runtime.executor.request import Deadline, Stop, never
from stolon.system.interrupts import POLL_SECONDS
from stolon.system.waits import Monitor, SturdyFuture

Tensors: TypeAlias = Mapping[str, Array]

_URGENT_SECONDS = (-1, 0.2)  # to a deadline. A step that has just missed one may be stuck all the same
_INQUEST_SECONDS = 0.6  # for a launcher to tell how the worker behind a lost connection ended


class PendingStep(SturdyFuture[Tensors]):
    """Once it is done, for whatever reason, the workers spend no more time on its step."""

    def __init__(self, feeds: dict[str, Array], stop: Stop) -> None:
        """Whoever waits for it polls `stop`. A deadline is also watched while nobody does."""
        super().__init__()
        self.feeds = feeds  # until they are sent
        self.shapes = {name: array.shape for name, array in feeds.items()}
        self.stop, self.deadline = stop, stop.at if isinstance(stop, Deadline) else math.inf
        self.sent = 0  # when its step was

    def fail(self, error: BaseException) -> None:
        with suppress(InvalidStateError):
            self.set_exception(error)


class Pipeline:
    """At most `depth` steps are in flight. A thread collects their results, in order."""

    def __init__(self, epoch: int, edges: Edges, workers: Sequence[Remote], depth: int) -> None:
        self.workers = workers
        self.error: StolonError | None = None
        self.epoch, self._edges, self._depth = epoch, edges, depth
        self._calls: dict[int, PendingStep] = {}  # by step, even if they were given up
        self._failures: dict[int, StolonError] = {}
        self._next_step = 0
        self._finished = 0  # when the last results came
        self._suspicion: tuple[float, int, str] | None = None
        self._changed = Monitor()
        threading.Thread(target=self._collect, name="stolon-collect", daemon=True).start()

    def start(self, call: PendingStep, *, copy: bool) -> None:
        with self._changed:
            while self.error is None and len(self._calls) >= self._depth:
                self._changed.wait(None if call.stop is never else POLL_SECONDS)
                call.stop()
            if self.error is not None:
                raise copy_of(self.error)
            step, call.sent = self._next_step, time.perf_counter_ns()
            try:
                self._calls[step], self._next_step = call, step + 1
                self._changed.notify_all()
                self._edges.send(step, call.feeds, copy=copy)
            except EdgeError as error:
                self._suspect(OWNER, error.peer, str(error))
            except BaseException as error:
                call.fail(error)
                with suppress(StolonError):
                    self._edges.skip(step)
                raise
            call.add_done_callback(lambda _: self._give_up(step))
        record_transfer("send", call.sent, step, call.feeds)
        call.feeds.clear()

    def calls(self) -> list[PendingStep]:
        return list(self._calls.copy().values())

    def has_deadline(self) -> bool:
        return any(call.deadline < math.inf for call in self.calls())

    def is_urgent(self) -> bool:
        least, most = _URGENT_SECONDS
        return any(least < call.deadline - time.perf_counter() < most for call in self.calls())

    def expire(self) -> None:
        """Fail the calls whose time is up, even if nobody waits for them yet."""
        for call in self.calls():
            try:
                if call.deadline < math.inf:
                    call.stop()
            except Timeout as error:
                call.fail(error.with_traceback(None))

    def hear(self, stage: int, message: Message) -> None:
        if message["epoch"] != self.epoch:
            return
        if message["kind"] == "broken":
            self._suspect(stage, message["peer"], message["text"])
        elif (step := message["step"]) in self._calls or step >= self._next_step:
            with self._changed:
                self._failures.setdefault(step, decode_error(message["error"], stage))
                self._changed.notify_all()

    def culprit(self) -> tuple[int, str] | None:
        """The stage to blame for an edge that has failed, and why."""
        if self.error or not self._suspicion or time.perf_counter() < self._suspicion[0] + _INQUEST_SECONDS:
            return None
        return self._suspicion[1:]

    def end(self, error: StolonError) -> None:
        with self._changed:
            if self.error is not None:
                return
            self.error, calls, self._calls = error, self.calls(), {}
            self._changed.notify_all()
        for worker in self.workers:
            worker.ask("disconnect", epoch=self.epoch)
        self._edges.close()
        for call in calls:
            call.fail(copy_of(error))

    def _suspect(self, witness: int, peer: int | None, text: str) -> None:
        stage = max(witness, 0) if peer is None or peer == OWNER else peer
        self._suspicion = self._suspicion or (time.perf_counter(), stage, f"is cut off: {text}")

    def _give_up(self, step: int) -> None:
        if step in self._calls:
            for worker in self.workers:
                worker.tell("cancel", epoch=self.epoch, step=step)
            with self._changed:
                self._changed.notify_all()

    def _collect(self) -> None:
        try:
            for step in itertools.count():
                self._finish(step, _owned(self._edges.receive()))
        except Exception as error:  # the edges were closed, or have failed
            self._suspect(OWNER, error.peer if isinstance(error, EdgeError) else None, str(error))

    def _finish(self, step: int, results: Tensors | StolonError | None) -> None:
        def is_settled() -> bool:
            """A skipped step's error comes by another socket, and a step with no inputs may run early."""
            call = self._calls.get(step)
            return call is not None and (results is not None or call.done() or step in self._failures)

        with self._changed:
            self._changed.wait_for(lambda: self.error or is_settled())
            if self.error:
                raise copy_of(self.error)
            call, failure = self._calls.pop(step), self._failures.pop(step, None)
            self._changed.notify_all()
        if failure is not None or results is None or isinstance(results, StolonError):
            call.fail(failure or (results if isinstance(results, StolonError) else CancelledError()))
            return
        record_transfer("receive", max(call.sent, self._finished), step, results)
        self._finished = time.perf_counter_ns()
        with suppress(InvalidStateError):
            call.set_result(results)


def _owned(received: dict[str, Array] | StolonError | None) -> Tensors | StolonError | None:
    """A caller may keep its results for ever, so they leave the blocks that workers write to."""
    return {name: x.copy() for name, x in received.items()} if isinstance(received, dict) else received

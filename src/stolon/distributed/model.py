"""A model whose stages run in worker processes."""

import threading
import time
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from typing import Any, NamedTuple

from stolon.api.model import Feeds, Model, check_stream
from stolon.backends.cpu.device import cpu
from stolon.backends.cpu.streams import Stream
from stolon.core.dtypes import Array
from stolon.core.errors import InputError, MemoryLimitError, StolonError
from stolon.distributed.job import Job
from stolon.distributed.pipeline import PendingStep
from stolon.distributed.summaries import summarise_stages
from stolon.distributed.workers.profiles import Profiles
from stolon.distributed.workers.remote import result_of
from stolon.loading.fallbacks import callers_level
from stolon.runtime.calls.data_queue import DataQueue
from stolon.runtime.calls.destinations import Destinations, position_of
from stolon.runtime.calls.feeds import Feeder, check_fed_shapes
from stolon.runtime.calls.futures import RunFuture
from stolon.runtime.calls.summary import Summary
from stolon.runtime.executor.request import Stop, never
from stolon.runtime.executor.resources import SharedResources
from stolon.runtime.executor.variants import Variants
from stolon.system.finalisers import finalise
from stolon.system.interrupts import deferred

CLOSING_SECONDS = 2  # for which `close` waits for runs in flight


class _Step(NamedTuple):
    call: PendingStep
    feeds: dict[str, Array]  # until they are sent
    shapes: dict[str, tuple[int, ...]]


class StagedModel(Model):
    """It has a `Model`'s methods, but none of its programs or memory: those are in the workers."""

    def __init__(self, job: Job) -> None:
        self._job, self._signature, self._closed = job, job.split.signature, False
        self._feeder, self._profiles = Feeder(self._signature), Profiles(job.group.is_local)
        self._shared = SharedResources(cpu(), 1)  # for results that are tensors
        self._warned: set[str] = set()
        finalise(self, job.group.stop, at_exit=False)
        job.pipeline(never)
        self._pass_on_warnings()

    def run(
        self,
        feeds: Feeds,
        outputs: Sequence[str] | None = None,
        timeout: float | None = None,
        *,
        out: Mapping[str, Any] | None = None,
        on_device: bool = False,
    ) -> dict[str, Any]:
        wanted, destinations = self._wanted(outputs), Destinations(self._signature.outputs, out, on_device)
        for tensor in destinations.tensors:
            for event in tensor._uses.pending():
                event.synchronize()
        self._start(step := self._prepare(feeds, PendingStep(timeout)), copy=False)
        return self._finish(step, wanted, destinations)

    def submit(
        self,
        feeds: Feeds,
        stream: Stream | None = None,
        *,
        outputs: Sequence[str] | None = None,
        timeout: float | None = None,
        out: Mapping[str, Any] | None = None,
        on_device: bool = False,
    ) -> Future[dict[str, Any]]:
        """The step starts as soon as the stages have room, and is delivered in its turn on `stream`."""
        future = RunFuture()
        try:
            stream = check_stream(cpu().default_stream if stream is None else stream)
            wanted = self._wanted(outputs)
            destinations = Destinations(self._signature.outputs, out, on_device)
            self._start(step := self._prepare(feeds, PendingStep(timeout)), copy=True)
            call = weakref.ref(step.call)  # which has the results too
            future.add_done_callback(lambda _: (pending := call()) and pending.cancel())
            future.enqueue(
                lambda _: self._finish(step, wanted, destinations), stream, (), destinations.tensors
            )
        except StolonError as error:
            future.fail(error)
        return future

    def summary(self, shapes: Mapping[str, Sequence[int]] | None = None) -> Summary:
        """`min_memory_bytes` is what the neediest stage takes. The other sizes are sums over the stages."""
        fed = {name: x.shape for name, x in self._named(*self._feeder.stand_ins(shapes or {})).items()}
        self._check_open()
        summary = summarise_stages(self._job.split, self._job.pipeline(never).workers, fed, bool(shapes))
        self._pass_on_warnings()
        return summary

    def bind(self, *, weights: Any = None, workspace: Any = None) -> None:
        raise InputError("a model in stages runs in other processes, so it cannot use the caller's memory")

    @deferred()
    def close(self) -> None:
        """Ends the workers, once runs in flight have ended. Results stay valid."""
        was_closed, self._closed = self._closed, True
        if was_closed or self._job.group.is_inherited:
            return
        self._profiles.gather()
        pipeline = self._job.running()
        if calls := [call for call in (pipeline.calls() if pipeline else ()) if not call.done()]:
            closer = threading.Thread(
                target=self._close_after, args=[calls], name="stolon-close", daemon=True
            )
            closer.start()
            closer.join(CLOSING_SECONDS)
        else:
            self._job.group.close()

    def _close_after(self, calls: Iterable[PendingStep]) -> None:
        for call in calls:
            with suppress(CancelledError):
                call.exception()
        self._job.group.close()

    def _map(
        self, batches: Iterable[Feeds], prefetch: int, timeout: float | None
    ) -> Iterator[dict[str, Any]]:
        """The queue's thread starts the steps, so a slow source never holds back a result."""
        unfinished: weakref.WeakSet[PendingStep] = weakref.WeakSet()

        def steps() -> Iterator[_Step]:
            for feeds in batches:
                step = self._prepare(feeds, PendingStep())
                with adding:
                    unfinished.add(step.call)
                yield step  # first, or a wait for room or for a restart would be blamed on the source
                try:
                    self._start(step, copy=True)
                except Exception as error:
                    step.call.fail(error)
                    return

        def finish_next(queue: DataQueue[_Step]) -> dict[str, Any] | None:
            return self._finish(step, None, None) if (step := self._next_in(queue, timeout)) else None

        adding, depth = threading.Lock(), prefetch + len(self._job.split.stages)
        try:
            yield from DataQueue(steps(), lambda step: (0, lambda: step), depth).consume(finish_next)
        finally:
            with adding:
                for call in list(unfinished):
                    call.cancel()

    def _next_in(self, queue: DataQueue[_Step], timeout: float | None) -> _Step | None:
        start, depth = time.monotonic_ns(), len(queue)
        if (step := queue.get(timeout)) and (trace := cpu().trace):
            trace.span("wait", "wait for data", start, depth=depth, model=self._job.label(0))
        return step

    def _run_until(self, feeds: Feeds, outputs: Sequence[str] | None, stop: Stop) -> dict[str, Any]:
        wanted = self._wanted(outputs)
        self._start(step := self._prepare(feeds, PendingStep(stop=stop)), copy=False)
        return self._finish(step, wanted, None)

    def _open(self) -> Variants:
        raise InputError("this needs the model in one process, so load it without stages")

    def _check_open(self) -> None:
        if self._closed:
            raise StolonError("the model is closed")

    def _wanted(self, outputs: Sequence[str] | None) -> set[int] | None:
        names = [outputs] if isinstance(outputs, str) else outputs
        return None if names is None else {position_of(name, self._signature.outputs) for name in names}

    def _named(self, arrays: Sequence[Array], overridden: tuple[str, ...]) -> dict[str, Array]:
        if overridden:
            raise InputError(f"{overridden[0]!r} is an initializer, which a model in stages cannot be fed")
        check_fed_shapes(self._signature, arrays, overridden)
        return {port.name: array for port, array in zip(self._signature.fed(()), arrays, strict=True)}

    def _prepare(self, feeds: Feeds, call: PendingStep) -> _Step:
        fed = self._named(*self._feeder.next_inputs(feeds))
        return _Step(call, fed, {name: array.shape for name, array in fed.items()})

    def _start(self, step: _Step, *, copy: bool) -> None:
        self._check_open()
        pipeline = self._job.pipeline(step.call.stop)
        if trace := cpu().trace:
            for worker in pipeline.workers:
                self._profiles.join(trace, worker, step.call.stop)
        pipeline.start(step.call, step.feeds, copy=copy)
        step.feeds.clear()

    def _finish(
        self, step: _Step, wanted: set[int] | None, destinations: Destinations | None
    ) -> dict[str, Any]:
        try:
            received = result_of(step.call, step.call.stop)
        except MemoryLimitError as error:
            self._account_for_all_stages(error, step.shapes)
            raise
        finally:
            step.call.cancel()  # if the wait timed out, or was interrupted
        self._pass_on_warnings()
        ports = self._signature.outputs
        values = [received[port.name] for port in ports]
        if destinations:
            destinations.deliver(values, self._shared)
        return {ports[i].name: value for i, value in enumerate(values) if wanted is None or i in wanted}

    def _account_for_all_stages(self, error: MemoryLimitError, shapes: Mapping[str, Sequence[int]]) -> None:
        """The stage that refused may not be the one that needs most."""
        with suppress(StolonError):
            if (least := self.summary(shapes).min_memory_bytes) > error.needed_bytes:
                error.needed_bytes, error.args = least, (f"{error}; all stages fit in {least}",)

    def _pass_on_warnings(self) -> None:
        with suppress(IndexError):
            while True:
                if (text := self._job.group.warnings.popleft()) not in self._warned:
                    self._warned.add(text)
                    warnings.warn(text, UserWarning, stacklevel=callers_level())

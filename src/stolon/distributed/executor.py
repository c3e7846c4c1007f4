"""The executor of a model whose stages run in worker processes."""

import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import partial
from typing import Any, Self

from stolon.backends.cpu.device import cpu
from stolon.backends.cpu.streams import Stream
from stolon.core.dtypes import Array
from stolon.core.errors import InputError, MemoryLimitError, StolonError, WorkerError
from stolon.distributed.job import Job
from stolon.distributed.pipeline import PendingStep
from stolon.distributed.summaries import summarise_stages
from stolon.distributed.workers.profiles import Profiles
from stolon.distributed.workers.remote import result_of
from stolon.loading.fallbacks import callers_level
from stolon.runtime.calls.data_queue import DataQueue
from stolon.runtime.calls.destinations import Destinations
from stolon.runtime.calls.executor import Executor, Wanted
from stolon.runtime.calls.feeds import Fed, Feeds, check_fed_shapes
from stolon.runtime.calls.futures import RunFuture
from stolon.runtime.calls.summary import Summary
from stolon.runtime.executor.request import Request, Stop, never
from stolon.runtime.executor.resources import SharedResources
from stolon.system.finalisers import finalise

CLOSING_SECONDS = 2  # for which `close` waits for runs in flight


class StagedExecutor(Executor):
    """It has no programs or memory of the model's: those are in the workers."""

    def __init__(self, job: Job) -> None:
        super().__init__(job.split.signature, SharedResources(cpu(), 1))  # for results that are tensors
        self._job, self.split, self._profiles = job, job.split, Profiles(job.group.is_local)
        self._warned: set[str] = set()
        finalise(self, job.group.stop, at_exit=False)
        job.pipeline(never)
        self._pass_on_warnings()

    def run(
        self, fed: Fed, wanted: Wanted, request: Request, destinations: Destinations | None
    ) -> dict[str, Any]:
        step = PendingStep(self._named(*fed), request.stop)
        self._start(step, copy=False)
        return self._finish(step, wanted, destinations)

    def epoch(self) -> int:
        """It changes when a worker is lost. That worker is restarted first."""
        return self._job.pipeline(never).epoch

    def start(self, feeds: dict[str, Array], epoch: int) -> Callable[[], dict[str, Any]]:
        """A step that needs what the workers have kept in `epoch`. The result waits for its outputs."""
        self._start(step := PendingStep(feeds, never), copy=False, epoch=epoch)
        return partial(self._finish, step, None, None)

    def submit(
        self,
        future: RunFuture,
        feeds: Feeds,
        wanted: Wanted,
        stop: Stop,
        destinations: Destinations,
        stream: Stream,
    ) -> None:
        """The step starts as soon as the stages have room, and is delivered in its turn on `stream`."""
        step = PendingStep(self._named(*self.feeder.next_inputs(feeds)), stop)
        self._start(step, copy=True)
        call = weakref.ref(step)  # which has the results too
        future.add_done_callback(lambda _: (pending := call()) and pending.cancel())
        future.enqueue(lambda _: self._finish(step, wanted, destinations), stream, (), destinations.tensors)

    def map(
        self, if_open: Callable[[], Self], batches: Iterable[Feeds], prefetch: int, timeout: float | None
    ) -> Iterator[dict[str, Any]]:
        """The queue's thread starts the steps, so a slow source never holds back a result."""
        unfinished: weakref.WeakSet[PendingStep] = weakref.WeakSet()

        def steps() -> Iterator[PendingStep]:
            for feeds in batches:
                step = PendingStep(self._named(*self.feeder.next_inputs(feeds)), never)
                with adding:
                    unfinished.add(step)
                yield step  # first, or a wait for room or for a restart would be blamed on the source
                try:
                    if_open()._start(step, copy=True)
                except Exception as error:
                    step.fail(error)
                    return

        def finish_next(queue: DataQueue[PendingStep]) -> dict[str, Any] | None:
            return self._finish(step, None, None) if (step := queue.get(timeout)) else None

        adding, depth = threading.Lock(), prefetch + len(self.split.stages)
        try:
            queue = DataQueue(steps(), lambda step: (0, lambda: step), depth, self._job.label(0))
            yield from queue.consume(finish_next)
        finally:
            with adding:
                for call in list(unfinished):
                    call.cancel()

    def summary(self, stand_ins: Fed, specialise: bool) -> Summary:
        """`min_memory_bytes` is what the neediest stage takes. The other sizes are sums over the stages."""
        shapes = {name: x.shape for name, x in self._named(*stand_ins).items()}
        summary = summarise_stages(self.split, self._job.pipeline(never).workers, shapes, specialise)
        self._pass_on_warnings()
        return summary

    def bind(self, weights: Any, workspace: Any) -> None:
        raise InputError("a model in stages runs in other processes, so it cannot use the caller's memory")

    def close(self) -> None:
        if self._job.group.is_inherited:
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

    def _named(self, arrays: Sequence[Array], overridden: tuple[str, ...]) -> dict[str, Array]:
        if overridden:
            raise InputError(f"{overridden[0]!r} is an initializer, which a model in stages cannot be fed")
        check_fed_shapes(self.signature, arrays, overridden)
        return {port.name: array for port, array in zip(self.signature.fed(()), arrays, strict=True)}

    def _start(self, step: PendingStep, *, copy: bool, epoch: int | None = None) -> None:
        pipeline = self._job.pipeline(step.stop)
        if epoch not in (None, pipeline.epoch):
            raise WorkerError("a stage's worker was lost, and with it what the stage had kept")
        if trace := cpu().trace:
            for worker in pipeline.workers:
                self._profiles.join(trace, worker, step.stop)
        pipeline.start(step, copy=copy)

    def _finish(self, step: PendingStep, wanted: Wanted, destinations: Destinations | None) -> dict[str, Any]:
        try:
            received = result_of(step, step.stop)
        except MemoryLimitError as error:
            self._account_for_all_stages(error, step.shapes)
            raise
        finally:
            step.cancel()  # if the wait timed out, or was interrupted
        self._pass_on_warnings()
        return self._deliver([received[name] for name in self._names], wanted, destinations)

    def _account_for_all_stages(self, error: MemoryLimitError, shapes: Mapping[str, Sequence[int]]) -> None:
        """The stage that refused may not be the one that needs most."""
        with suppress(StolonError):
            least = self.summary(self.feeder.stand_ins(shapes), bool(shapes)).min_memory_bytes
            if least > error.needed_bytes:
                error.needed_bytes, error.args = least, (f"{error}; all stages fit in {least}",)

    def _pass_on_warnings(self) -> None:
        with suppress(IndexError):
            while True:
                if (text := self._job.group.warnings.popleft()) not in self._warned:
                    self._warned.add(text)
                    warnings.warn(text, UserWarning, stacklevel=callers_level())

"""A run's way through its batches, and its place there, which a checkpoint keeps."""

import os
import uuid
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import replace
from itertools import chain
from typing import Any

from stolon.runtime.calls.data_queue import queued
from stolon.runtime.executor.request import never
from stolon.system.interrupts import deferred
from stolon.train.checkpoints import restore_latest
from stolon.train.epochs import BatchMarker, over_epochs, skipping
from stolon.train.parallel.group import RankGroup
from stolon.train.state import STATISTICS, Snapshot
from stolon.train.stepper import Stepper

PREFETCH = 2
MOST_REPLAYED = 32  # batches, to estimate the running statistics that a checkpoint of version 1 lacks


class Loop:
    def __init__(self, stepper: Stepper, group: RankGroup | None, digest: Callable[[], str]) -> None:
        self._problem, self.stepper, self.group, self._digest = stepper.problem, stepper, group, digest
        self._run = uuid.uuid4().hex
        self.place = 0  # the steps that the last `fit` has taken, those before a resume included
        self._finished = 0  # the trainer's steps when a `fit` last ran out of batches
        self._to_replay = self._replayed = 0

    def begin(self, resume: str | os.PathLike[str] | None) -> None:
        self.place, stepper, group = 0, self.stepper, self.group
        self._to_replay = self._replayed = 0
        if group:
            group.places.fill(0)
        if resume is None:
            return

        def restore() -> Snapshot:
            saved = restore_latest(resume, self.snapshot(), self._finished)
            stepper.restore(saved)
            if self._problem.norms and not saved.arrays[STATISTICS]:
                self._to_replay = MOST_REPLAYED
            return saved

        with deferred():
            saved = group.resume(restore) if group else restore()
            stepper.restore(replace(saved, arrays={}))
            self._run, self.place = saved.run, saved.place

    def steps(
        self, batches: Iterable[Any], epochs: int, timeout: float | None
    ) -> Generator[float | None, None, None]:
        """Takes those that remain, and yields their losses. None marks the end of an epoch."""
        group, name, shared = self.group, self.stepper.name, self.stepper.shared
        taken = group.place if group else self.place
        self._to_replay = min(self._to_replay, taken)
        remaining = skipping(over_epochs(batches, epochs), taken - self._to_replay, counts_ends=bool(group))
        runs = queued(remaining, self._prepare, self._losses_of, name, shared, PREFETCH, timeout)
        with closing(runs):
            for loss in chain.from_iterable(runs):
                self.place += loss is not None
                yield loss
        self.finish()

    def finish(self) -> None:
        self._finished = self.stepper.steps

    def snapshot(self) -> Snapshot:
        stepper = self.stepper
        return Snapshot(
            model=self._digest(),
            optimizer=type(stepper.optimizer).__name__,
            accumulate=stepper.accumulate,
            run=self._run,
            arrays={name: stepper.on_host(name) for name in stepper.lasting}
            | {STATISTICS: stepper.statistics.arrays},
            steps=stepper.steps,
            updates=stepper.updates,
            pending=stepper.pending,
            seed=stepper.seed,
            place=self.place,
            places=" ".join(map(str, self.group.places)) if self.group else "",
            since=self._problem.since,
            adapters=f"rank={lora.rank}, alpha={lora.alpha}" if (lora := self._problem.lora) else "",
        )

    def _prepare(self, batch: Any) -> tuple[int, Callable[[], Any]]:
        if isinstance(batch, BatchMarker):
            return 0, lambda: batch
        form, arrays = fed = self.stepper.reader.read(batch)
        executor = self.stepper.executor_of(form)
        claim = executor.make_room((self.stepper.inputs(fed), ()), arrays, never, self._problem)
        nbytes = sum(x.nbytes for x in arrays)
        return nbytes, lambda: fed._replace(arrays=executor.upload(dict(enumerate(arrays)), claim))

    def _losses_of(self, batch: Any) -> Iterable[Any]:
        group, is_end = self.group, batch is BatchMarker.END_OF_EPOCH
        if batch is BatchMarker.SKIPPED:
            return ()
        if self._to_replay:
            self._to_replay -= bool(group) or not is_end
            if not is_end:
                self._replayed += 1
                self.stepper.estimate_statistics(batch, 1 / self._replayed)
            return ()
        if is_end:
            return chain(group.end_epoch() if group else (), [None])
        return [(group or self.stepper).step(batch)]

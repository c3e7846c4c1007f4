"""A run's way through its batches, and its place there, which a checkpoint keeps."""

import os
import uuid
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from itertools import chain
from typing import TYPE_CHECKING, Any

from stolon.api.batches import queued
from stolon.runtime.request import never
from stolon.train.epochs import Mark, over_epochs
from stolon.train.problem import Problem
from stolon.train.state import Snapshot
from stolon.train.stepper import Stepper

if TYPE_CHECKING:
    from stolon.train.parallel import Team

PREFETCH = 2


class Loop:
    def __init__(
        self, problem: Problem, stepper: Stepper, team: "Team | None", digest: Callable[[], str]
    ) -> None:
        self._problem, self.stepper, self.team, self._digest = problem, stepper, team, digest
        self._run = uuid.uuid4().hex
        self.place = 0  # the steps that the last `fit` has taken, those before a resume included

    def begin(self, epochs: int, resume: str | os.PathLike[str] | None) -> None:
        self.place, stepper, team = 0, self.stepper, self.team
        if team:
            team.places.fill(0)
            team.agree("starting to fit", {"epochs": epochs, "wish to resume": resume is not None})
        if resume is None:
            return
        from stolon.train.checkpoints import restore_latest

        def restore() -> Snapshot:
            saved = restore_latest(resume, self.snapshot())
            stepper.restore(saved.arrays)
            return saved

        saved = team.resume(restore) if team else restore()
        stepper.steps, stepper.updates, stepper.pending = saved.steps, saved.updates, saved.pending
        stepper.seed, self._run, self.place = saved.seed, saved.run, saved.place

    def steps(
        self, batches: Iterable[Any], epochs: int, timeout: float | None
    ) -> Generator[float, None, None]:
        """Takes those that remain, and yields their losses."""
        team, resources = self.team, self.stepper.runner.resources
        remaining = over_epochs(batches, epochs, team.place if team else self.place, mark_ends=bool(team))
        with closing(queued(remaining, self._prepare, self._losses_of, resources, PREFETCH, timeout)) as runs:
            for loss in chain.from_iterable(runs):
                self.place += 1
                yield loss

    def most(self, activity: str, figure: float) -> float:
        """The largest of the ranks' figures."""
        return self.team.most(activity, figure) if self.team else figure

    def snapshot(self) -> Snapshot:
        stepper = self.stepper
        return Snapshot(
            model=self._digest(),
            optimizer=type(stepper.optimizer).__name__,
            accumulate=stepper.accumulate,
            run=self._run,
            arrays={name: stepper.on_host(name) for name in stepper.lasting},
            steps=stepper.steps,
            updates=stepper.updates,
            pending=stepper.pending,
            seed=stepper.seed,
            place=self.place,
            places=" ".join(map(str, self.team.places)) if self.team else "",
        )

    def _prepare(self, batch: Any) -> tuple[int, Callable[[], Any]]:
        if isinstance(batch, Mark):
            return 0, lambda: batch
        runner, variants, arrays = self.stepper.runner, self.stepper.variants, self._problem.take(batch)
        claim = runner.make_room(variants, (self.stepper.inputs(arrays), ()), arrays, never, self._problem)
        return sum(x.nbytes for x in arrays), lambda: runner.upload(variants, dict(enumerate(arrays)), claim)

    def _losses_of(self, batch: Any) -> Iterable[Any]:
        if batch is Mark.SKIPPED:
            return ()
        if self.team:
            return self.team.end_epoch() if batch is Mark.END_OF_EPOCH else [self.team.step(batch)]
        return [self.stepper.step(batch)]

"""Trains an ONNX model's own weights."""

import os
import uuid
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any, Self

from stolon.api import devices
from stolon.api.batches import queued
from stolon.api.runtime import new_shared, programs_for
from stolon.api.sources import ModelLike
from stolon.api.summary import Summary, summarise
from stolon.core.dtypes import Array
from stolon.core.errors import InputError, StolonError
from stolon.core.ports import Port
from stolon.memory.stats import MemoryStats
from stolon.runtime.request import check_timeout, never
from stolon.runtime.variants import describe
from stolon.train.callbacks import hooks_of
from stolon.train.checks import check_whole
from stolon.train.epochs import END_OF_EPOCH, length_of, over_epochs, progress_bar
from stolon.train.optimizers import AdamW, Optimizer, check_range
from stolon.train.problem import Problem
from stolon.train.snapshot import Snapshot
from stolon.train.state import GRADIENTS, WEIGHTS
from stolon.train.stepper import Stepper

if TYPE_CHECKING:
    from stolon.train.parallel import Team
    from stolon.train.ranks import Ranks

Batch = Mapping[str, Any]

PREFETCH = 2


class Trainer:
    """A batch holds the model's inputs, and the loss's target. Use a trainer from one thread at a time.

    `trainable` are globs over the names of initializers, or of the nodes that use them. `clip_norm` bounds
    the norm of all gradients together. With `accumulate`, that many steps make one update, by their mean.
    `seed` is for the model's random operators. With `distributed`, the processes of an `mpiexec` train one
    model on their joined batches. The other options are those of `stolon.load`.
    """

    def __init__(
        self,
        model: ModelLike,
        loss: str | None = "cross_entropy",
        optimizer: Optimizer | None = None,
        *,
        trainable: str | Sequence[str] = ("*",),
        output: str | None = None,
        target: str = "target",
        clip_norm: float | None = None,
        accumulate: int = 1,
        seed: int = 0,
        distributed: bool = False,
        device: devices.DeviceLike = "cpu",
        threads: int | None = None,
        precision: str = "exact",
        memory_limit: int | str | None = None,
        fallback: bool = True,
        placement: Mapping[str, devices.DeviceLike] | None = None,
        stages: int = 1,
        cluster: str | None = None,
    ) -> None:
        if stages != 1 or cluster is not None:
            raise InputError(
                "gradients do not cross stages; "
                "to train in several processes, use mpiexec and distributed=True"
            )
        self._ranks: Ranks | None = None
        self._team: Team | None = None
        if distributed:
            from stolon.train.ranks import world

            self._ranks = world()
        with self._together():
            if not isinstance(optimizer := AdamW() if optimizer is None else optimizer, Optimizer):
                raise InputError(
                    f"optimizer must be a stolon.SGD, stolon.Adam or stolon.AdamW, not {optimizer!r}"
                )
            if threads is None and self._ranks:
                threads = self._ranks.cores
            self._shared = new_shared(device, threads, memory_limit, None)
            self._programs, self._place = programs_for(model, self._shared, placement, precision), 0
            self._problem = Problem(self._programs.source, loss, output, target, trainable, bool(self._ranks))
            self._run, self._accumulate = uuid.uuid4().hex, check_whole("accumulate", accumulate, 1)
            self._programs.objective = self._problem.objective
            self._stepper: Stepper | None = Stepper(
                self._problem,
                self._programs,
                self._shared,
                optimizer,
                clip_norm=None if clip_norm is None else check_range("clip_norm", clip_norm),
                accumulate=self._accumulate,
                seed=check_whole("seed", seed, 0),
                fallback=fallback,
                rank=self.rank,
            )
            if self._ranks:
                from stolon.train import parallel

                options = {
                    "loss": loss,
                    "output": self._problem.objective.output,
                    "trainable": list(self._problem.dtypes),
                    "optimizer": replace(optimizer, lr=0),
                    "clip_norm": clip_norm,
                    "accumulate": self._accumulate,
                    "seed": self._stepper.seed,
                    "precision": precision,
                }
                self._team = parallel.Team(self._ranks, self._problem, self._stepper, options)

    @property
    def rank(self) -> int:
        """This process's number among those that train together."""
        return self._ranks.rank if self._ranks else 0

    @property
    def ranks(self) -> int:
        """How many processes train together."""
        return self._ranks.count if self._ranks else 1

    @property
    def inputs(self) -> list[Port]:
        """What a batch holds."""
        return list(self._problem.batch)

    @property
    def steps(self) -> int:
        """How many have been taken, those before a restored checkpoint included."""
        return self._open().steps

    @property
    def learning_rate(self) -> float:
        """That of the last update, or of the first if there has been none."""
        return self._open().optimizer.learning_rate(max(self._open().updates - 1, 0))

    @property
    def gradient_norm(self) -> float:
        """That of the last update, before clipping."""
        return self._open().gradient_norm

    def gradients(self, batch: Batch) -> dict[str, Array]:
        """By initializer. It changes nothing, and is for this rank's batch alone."""
        arrays = self._problem.take(batch)
        if self._team:
            self._team.differentiate_alone(arrays)
        else:
            self._open().differentiate(arrays)
        return self._copy_of(GRADIENTS)

    def step(self, batch: Batch) -> float:
        """Returns the loss before the update."""
        if not self._team:
            return self._open().step(self._problem.take(batch))
        with self._together():
            loss = self._team.step(self._problem.take(batch))
        assert loss is not None
        return loss

    def fit(
        self,
        batches: Iterable[Batch],
        epochs: int = 1,
        *,
        sink_size: int | None = None,
        resume: str | os.PathLike[str] | None = None,
        callbacks: Sequence[object] = (),
        timeout: float | None = 300,
        progress: bool = True,
    ) -> list[float]:
        """Returns the losses of the steps that it ran. Callbacks are called after every `sink_size` of them.

        `resume` is a folder of checkpoints: the latest is restored, and the batches before it are skipped.
        """
        with self._together():
            epochs = check_whole("epochs", epochs, 0)
            sink_size = 1 if sink_size is None else check_whole("sink_size", sink_size, 1)
            hooks, team = hooks_of(callbacks, self.rank), self._team
            check_timeout(timeout)
            over_epochs(batches, epochs, 0)  # refuses a wrong source before anything is restored
            self._begin(epochs, resume)
            length = team.most("starting to fit", length_of(batches)) if team else length_of(batches)
            losses: list[float] = []

            def report(count: int) -> bool:
                return True in [hook(self, losses[-count:]) is True for hook in hooks["on_steps"]]

            for hook in hooks["on_start"]:
                hook(self)
            with (
                progress_bar(length * epochs, self._place, progress and not self.rank, self.ranks) as show,
                closing(self._steps(batches, epochs, timeout)) as steps,
            ):
                for loss in steps:
                    self._place += 1
                    losses.append(loss)
                    show(loss)
                    stop = len(losses) % sink_size == 0 and report(sink_size)
                    if team.most("between two steps of fit", stop) if team else stop:
                        break
                if len(losses) % sink_size:
                    report(len(losses) % sink_size)
            for hook in hooks["on_end"]:
                hook(self)
            if self._ranks:  # so that all hear of a failure, and find the last checkpoint written
                self._ranks.meet("at the end of fit")
            return losses

    def weights(self) -> dict[str, Array]:
        """Copies of those that are trained, by initializer and in the model's own types."""
        return self._copy_of(WEIGHTS)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the original model with the new weights. Of several ranks, only rank 0 does."""
        from stolon.train.export import export

        if self.rank == 0:
            export(self._problem.source, self._open().on_host(WEIGHTS), path)

    def summary(self, shapes: Mapping[str, Sequence[int]] | None = None) -> Summary:
        """What a step on a batch of these shapes needs. Its weights include gradients and optimizer state."""
        stepper, limit = self._open(), self._shared.limit
        facts = describe(stepper.inputs(self._problem.feeder.stand_ins(shapes or {})[0]))
        room = None if limit is None else max(limit.budget.limit - stepper.state_bytes, 0)
        step = summarise(stepper.variants.choose(facts, ()), facts, room)
        return replace(
            step,
            weight_bytes=step.weight_bytes + stepper.state_bytes,
            min_memory_bytes=step.min_memory_bytes + stepper.state_bytes,
            output_shapes={},
        )

    def memory_stats(self) -> MemoryStats:
        return self._shared.pool_on(self._shared.device).stats()

    def close(self) -> None:
        self._stepper = self._team = None
        self._shared.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _together(self) -> AbstractContextManager[None]:
        return self._ranks.failing_together() if self._ranks else nullcontext()

    def _begin(self, epochs: int, resume: str | os.PathLike[str] | None) -> None:
        self._open()
        self._place = 0
        if self._team:
            self._team.places.fill(0)
            self._team.agree("starting to fit", {"epochs": epochs, "wish to resume": resume is not None})
        if resume is not None:
            from stolon.train.checkpoints import restore_latest

            def restore() -> Snapshot:
                saved = restore_latest(resume, self._snapshot())
                self._open().restore(saved.arrays)
                return saved

            self._resume(self._team.resume(restore) if self._team else restore())

    def _steps(
        self, batches: Iterable[Batch], epochs: int, timeout: float | None
    ) -> Generator[float, None, None]:
        stepper, team = self._open(), self._team
        remaining = over_epochs(
            batches, epochs, int(team.places[self.rank]) if team else self._place, bool(team)
        )

        def run(batch: list[Array]) -> Iterable[Any]:
            return team.end_epoch() if team and batch is END_OF_EPOCH else [(team or stepper).step(batch)]

        with closing(
            queued(remaining, self._prepare, run, stepper.runner.resources, PREFETCH, timeout)
        ) as runs:
            yield from chain.from_iterable(runs)

    def _prepare(self, batch: Batch) -> tuple[int, Callable[[], Any]]:
        if batch is END_OF_EPOCH:
            return 0, lambda: END_OF_EPOCH
        stepper, arrays = self._open(), self._problem.take(batch)
        inputs = stepper.inputs(arrays)
        nbytes = sum(array.nbytes for array in arrays)
        claim = stepper.runner.make_room(stepper.variants, (inputs, ()), arrays, never, self._problem)
        return nbytes, lambda: stepper.runner.upload(stepper.variants, dict(enumerate(arrays)), claim)

    def _copy_of(self, buffer: str) -> dict[str, Array]:
        parts = self._open().on_host(buffer)
        return {name: part.astype(self._problem.dtypes[name]) for name, part in parts.items()}

    def _snapshot(self) -> Snapshot:
        stepper = self._open()
        arrays = {name: stepper.on_host(name) for name in stepper.lasting}
        counts = stepper.steps, stepper.updates, stepper.pending, stepper.seed, self._place
        model, optimizer = self._programs.model_digest(), type(stepper.optimizer).__name__
        places = " ".join(map(str, self._team.places)) if self._team else ""
        return Snapshot(model, optimizer, self._accumulate, self._run, arrays, *counts, places)

    def _resume(self, saved: Snapshot) -> None:
        stepper, self._place = self._open(), saved.place
        stepper.steps, stepper.updates, stepper.pending = saved.steps, saved.updates, saved.pending
        stepper.seed, self._run = saved.seed, saved.run

    def _open(self) -> Stepper:
        if self._stepper is None:
            raise StolonError("the trainer is closed")
        return self._stepper

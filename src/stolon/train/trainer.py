"""Trains an ONNX model's own weights."""

import gc
import os
import reprlib
import traceback
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from functools import partial
from typing import Any, Self

from stolon.backends.discovery import DeviceLike
from stolon.cache import Cache
from stolon.core.dtypes import Array
from stolon.core.errors import InputError, StolonError
from stolon.core.memo import cached_property
from stolon.core.ports import Port
from stolon.loading.linking import new_shared, programs_for
from stolon.loading.sources import ModelLike
from stolon.memory.pool import MemoryStats
from stolon.runtime.calls.destinations import positions_of
from stolon.runtime.calls.summary import Summary
from stolon.runtime.executor.request import check_timeout
from stolon.storage.scratch import Scratch
from stolon.system.files import as_path
from stolon.system.interrupts import deferred
from stolon.train.checkpoints import latest
from stolon.train.checks import check_range, check_whole
from stolon.train.data.batches import BatchReader
from stolon.train.data.decoders import DecoderFeeds, FolderCopy, open_folder
from stolon.train.data.texts import TextEncoder, padded_batch
from stolon.train.epochs import check_batches, hooks_of, is_true, length_of, progress_bar
from stolon.train.evaluation import scores_of, sum_over
from stolon.train.export import export
from stolon.train.loop import Loop
from stolon.train.losses.named import CrossEntropy
from stolon.train.model.adapters import LoRA
from stolon.train.optimizers import AdamW, Optimizer
from stolon.train.parallel.group import RankGroup
from stolon.train.parallel.ranks import world
from stolon.train.problem import Batch, LossFunction, Problem, TrainingTask
from stolon.train.state import GRADIENTS, WEIGHTS
from stolon.train.stepper import Stepper


class Trainer:
    """A batch holds the model's inputs, and the loss's target. Use a trainer from one thread at a time.

    `model` may also be a language model's folder, where `file` chooses among several. `loss` is a name, a
    `CrossEntropy`, or a NumPy function of the outputs and the batch. `trainable` are globs over the names of
    weights, or of the nodes and modules that use them: by default all, or with `lora` only its adapters.
    `clip_norm` bounds the norm of all gradients together. With `accumulate`, that many steps make one update,
    by their mean. `seed` is for the adapters and the model's random operators. With `distributed`, the
    processes of an `mpiexec` train one model on their joined batches. The other options are those of `load`.
    """

    def __init__(
        self,
        model: ModelLike,
        loss: str | CrossEntropy | LossFunction | None = "cross_entropy",
        optimizer: Optimizer | None = None,
        *,
        trainable: str | Sequence[str] | None = None,
        lora: LoRA | None = None,
        file: str | os.PathLike[str] | None = None,
        output: str | None = None,
        target: str = "target",
        clip_norm: float | None = None,
        accumulate: int = 1,
        seed: int = 0,
        distributed: bool = False,
        device: DeviceLike = "cpu",
        threads: int | None = None,
        precision: str = "exact",
        memory_limit: int | str | None = None,
        fallback: bool = True,
        placement: Mapping[str, DeviceLike] | None = None,
        stages: int = 1,
        cluster: str | None = None,
        transport: str = "socket",
    ) -> None:
        if (stages, cluster, transport) != (1, None, "socket"):
            raise InputError(
                "gradients do not cross stages; "
                "to train in several processes, use mpiexec and distributed=True"
            )
        self._ranks = ranks = world() if distributed else None
        with self._together():
            if not isinstance(optimizer := AdamW() if optimizer is None else optimizer, Optimizer):
                raise InputError(
                    f"optimizer must be a stolon.SGD, stolon.Adam or stolon.AdamW, not {optimizer!r}"
                )
            if threads is None and ranks:
                threads = ranks.cores
            self._shared = new_shared(device, threads, memory_limit, None)
            folder = open_folder(model, file)
            self._programs = programs = programs_for(
                folder.model if folder else model, self._shared, placement, precision
            )
            self._folder, self._folder_copy = folder, folder and FolderCopy(folder)
            seed = check_whole("seed", seed, 0)
            task = TrainingTask(loss, output, target, trainable, lora, seed, is_part=bool(ranks))
            self._new_problem = partial(Problem, programs.source, task)
            self._problem = self._new_problem()
            self._decoder = DecoderFeeds.of(self._problem.signature, folder)
            programs.copy_source()  # a run is long, and its export needs the model as it was
            self._new_stepper = partial(
                Stepper,
                programs=programs,
                shared=self._shared,
                optimizer=optimizer,
                clip_norm=None if clip_norm is None else check_range("clip_norm", clip_norm),
                accumulate=check_whole("accumulate", accumulate, 1),
                seed=seed,
                fallback=fallback,
                rank=self.rank,
            )
            self._precision = precision
            self._loop: Loop | None = self._new_loop(self._problem)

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
        """What a batch must hold."""
        return self._open().stepper.reader.inputs

    @property
    def steps(self) -> int:
        """How many have been taken, those before a restored checkpoint included."""
        return self._open().stepper.steps

    @property
    def learning_rate(self) -> float:
        """That of the last update, or of the first if there has been none."""
        stepper = self._open().stepper
        return stepper.optimizer.learning_rate(max(stepper.updates - 1, 0))

    @property
    def gradient_norm(self) -> float:
        """That of the last update, before clipping."""
        return self._open().stepper.gradient_norm

    def encode(self, examples: Sequence[Any], max_length: int | None = None) -> dict[str, Array]:
        """A batch of texts or chats, for a language model that came in a folder. Longer ones are cut."""
        if not isinstance(examples, list | tuple) or not examples:
            raise InputError(
                f"encode takes a list of one or more texts or chats, not {reprlib.repr(examples)}"
            )
        length, texts = None if max_length is None else check_whole("max_length", max_length, 2), []
        encoder = self._text_encoder
        for number, example in enumerate(examples):
            try:
                texts.append(encoder.encode(example, length))
            except InputError as error:
                raise InputError(f"example {number}: {error}") from error
        return padded_batch(texts)

    def gradients(self, batch: Batch) -> dict[str, Array]:
        """By initializer. It changes nothing, and is for this rank's batch alone."""
        loop = self._open()
        differentiate = loop.group.differentiate_alone if loop.group else loop.stepper.differentiate
        differentiate(loop.stepper.reader.read(batch))
        return self._copy_of(GRADIENTS)

    def step(self, batch: Batch) -> float:
        """Returns the loss before the update."""
        loop = self._open()
        with self._together():
            loss = (loop.group or loop.stepper).step(loop.stepper.reader.read(batch))
        assert loss is not None
        return loss

    def predict(self, feeds: Batch, outputs: Sequence[str] | None = None) -> dict[str, Any]:
        """As `Model.run`, with today's weights and in inference mode."""
        stepper, ports = self._open().stepper, self._problem.signature.outputs
        wanted = None if outputs is None else positions_of(outputs, ports)
        return stepper.infer(stepper.reader.read_feeds(feeds), wanted)

    def evaluate(self, batches: Iterable[Batch]) -> dict[str, float]:
        """The loss over all of this rank's batches in inference mode, and for a classifier the accuracy."""
        check_batches(batches, 1)
        return scores_of(sum_over(self._open().stepper, batches))

    def fit(
        self,
        batches: Iterable[Batch],
        epochs: int = 1,
        *,
        validation: Iterable[Batch] | None = None,
        sink_size: int | None = None,
        resume: str | os.PathLike[str] | None = None,
        callbacks: Sequence[object] = (),
        timeout: float | None = 300,
        progress: bool = True,
    ) -> list[float]:
        """Returns the losses of the steps that it ran. Callbacks are called after every `sink_size` of them.

        `resume` is a folder of checkpoints: the latest is restored, and the batches before it are skipped.
        The batches of `validation` are evaluated after each epoch.
        """
        with self._together():
            epochs = check_whole("epochs", epochs, 0)
            sink_size = 1 if sink_size is None else check_whole("sink_size", sink_size, 1)
            hooks = hooks_of(callbacks, self.rank)
            check_timeout(timeout)
            check_batches(batches, epochs)
            if validation is not None:
                check_batches(validation, epochs, "validation batches")
            loop = self._begin(epochs, resume, validation is not None)
            length = self._most("starting to fit", length_of(batches))
            losses: list[float] = []

            def report(count: int) -> bool:
                return True in [is_true(hook(self, losses[-count:])) for hook in hooks["on_steps"]]

            for hook in hooks["on_start"]:
                hook(self)
            with (
                progress_bar(length * epochs, loop.place, progress and not self.rank, self.ranks) as show,
                closing(loop.steps(batches, epochs, timeout)) as steps,
            ):
                for loss in steps:
                    if loss is not None:
                        losses.append(loss)
                        show(loss)
                        stop = len(losses) % sink_size == 0 and report(sink_size)
                    elif validation is None:
                        continue
                    else:
                        show(scores := self._validate(validation))
                        stop = True in [is_true(hook(self, dict(scores))) for hook in hooks["on_validation"]]
                    if self._most("between two steps of fit", stop):
                        break
                    self._open()  # a callback may have closed it
                if loop.place == length * epochs:  # also if a callback has stopped it at the last batch
                    loop.finish()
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

    @deferred()  # Ctrl-C can end the writing of the weights, but not the rest of a folder
    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the model with the new weights, for inference. Of several ranks, only rank 0 does.

        A model that came in a folder leaves in one, unless `path` ends in `.onnx`.
        """
        if self.rank == 0:
            stepper, problem = self._open().stepper, self._problem
            self._programs.check_unchanged()
            tensors, scratch = stepper.statistics.arrays | stepper.on_host(WEIGHTS), Scratch(Cache().folder)

            def write(place: str | os.PathLike[str]) -> None:
                export(problem.source, tensors, place, problem.model, problem.adapters, scratch)

            if self._folder_copy and as_path("path", path).suffix != ".onnx":
                self._folder_copy.write(path, write)
            else:
                write(path)

    def summary(self, shapes: Mapping[str, Sequence[int]] | None = None) -> Summary:
        """What a step on a batch of these shapes needs. Its weights include gradients and optimizer state."""
        return self._open().stepper.summary(shapes or {})

    def memory_stats(self) -> MemoryStats:
        return self._shared.pool_on(self._shared.device).stats()

    @deferred()
    def close(self) -> None:
        self._loop = None
        self._shared.close()
        self._programs.source.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def _text_encoder(self) -> TextEncoder:
        if not (self._folder and self._decoder):
            raise InputError(
                "texts need a language model's folder, with its tokenizer and inputs for a cache"
            )
        return TextEncoder(self._folder)

    def _new_loop(self, problem: Problem) -> Loop:
        stepper = self._new_stepper(problem, BatchReader(problem, self._decoder))
        group = RankGroup(self._ranks, stepper, self._precision) if self._ranks else None
        return Loop(stepper, group, self._programs.model_digest)

    def _validate(self, batches: Iterable[Batch]) -> dict[str, float]:
        sums = sum_over(self._open().stepper, batches)
        return scores_of(self._ranks.meet("validating", *sums).sum(axis=0) if self._ranks else sums)

    def _begin(self, epochs: int, resume: str | os.PathLike[str] | None, validates: bool) -> Loop:
        since = self._open().stepper.problem.since
        if self._ranks:
            wishes = {"wish to resume": resume is not None, "wish to validate": validates}
            self._ranks.agree("starting to fit", {"epochs": epochs, **wishes})
        if resume is not None:
            saved = None if self.rank else latest(resume)
            since = int(self._most("resuming", saved.since if saved else 0)) or since
        if since == self._problem.since:
            self._open().begin(resume)
        else:
            self._resume_with(self._new_problem(since), resume)
        return self._open()

    @deferred()
    def _resume_with(self, problem: Problem, folder: str | os.PathLike[str] | None) -> None:
        """A run keeps the weights that it began with, also if this release would choose others."""
        if self.steps:
            raise InputError(
                f"cannot resume from {folder}: another release began that run. Use a new trainer"
            )
        self._loop = None  # first, as a memory limit may not hold both
        gc.collect()
        try:
            with self._together():
                (loop := self._new_loop(problem)).begin(folder)
        except Exception as error:
            loop = None
            traceback.clear_frames(error.__traceback__)
            self._loop = self._new_loop(self._problem)
            raise
        self._problem, self._loop = problem, loop

    def _together(self) -> AbstractContextManager[None]:
        return self._ranks.failing_together() if self._ranks else nullcontext()

    def _most(self, activity: str, figure: float) -> float:
        """The largest of the ranks' figures."""
        return float(self._ranks.meet(activity, figure).max()) if self._ranks else figure

    def _copy_of(self, buffer: str) -> dict[str, Array]:
        parts = self._open().stepper.on_host(buffer)
        return {name: part.astype(self._problem.dtypes[name]) for name, part in parts.items()}

    def _open(self) -> Loop:
        if self._loop is None:
            raise StolonError("the trainer is closed")
        return self._loop

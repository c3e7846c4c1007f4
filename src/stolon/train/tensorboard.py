"""Logs a run for TensorBoard."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from stolon.core.errors import InputError, StolonError
from stolon.system.extras import pip_install
from stolon.system.files import as_path
from stolon.train.callbacks import Cadence, Callback
from stolon.train.state import WEIGHTS
from stolon.train.trainer import Trainer


class TensorBoard(Callback):
    """Logs the loss, the learning rate and the gradient's norm, and less often histograms of the weights.

    `images` takes the trainer and returns arrays by tag: HW or HWC, and uint8 or from 0 to 1.
    """

    _writes_files = True

    def __init__(
        self,
        folder: str | os.PathLike[str],
        every: int = 1,
        *,
        histograms_every: int | None = 100,
        images: Callable[[Trainer], Mapping[str, Any]] | None = None,
        images_every: int = 100,
    ) -> None:
        if images is not None and not callable(images):
            raise InputError(f"images must be a function of the trainer, not {type(images).__name__}")
        for module in ("tensorboardX", *["PIL"] * (images is not None)):
            if find_spec(module) is None:
                raise StolonError(f"TensorBoard needs {module}: {pip_install('stolon[tensorboard]')}")
        self._folder, self._scalars = as_path("folder", folder), Cadence("every", every)
        self._rarer: dict[Cadence, Callable[[Trainer], None]] = {}
        if histograms_every is not None:
            self._rarer[Cadence("histograms_every", histograms_every)] = self._log_histograms
        if images is not None:
            self._rarer[Cadence("images_every", images_every)] = lambda x: self._log_images(x, images(x))

    def on_start(self, trainer: Trainer) -> None:
        from stolon.train.events import EventFile

        self._file = EventFile(self._folder, trainer.steps + 1)
        self._logged_at = dict.fromkeys(self._rarer, trainer.steps)
        for cadence in (self._scalars, *self._rarer):
            cadence.start(trainer.steps)

    def on_steps(self, trainer: Trainer, losses: Sequence[float]) -> None:
        if self._scalars.is_due(last := trainer.steps):
            numbered = enumerate(losses, last - len(losses) + 1)
            scalars = {step: {"loss": loss} for step, loss in numbered if step % self._scalars.every == 0}
            if not math.isnan(norm := trainer.gradient_norm):  # there has been an update
                scalars.setdefault(last, {}).update(learning_rate=trainer.learning_rate, gradient_norm=norm)
            self._file.add_scalars(scalars)
        for cadence, log in self._rarer.items():
            if cadence.is_due(last):
                log(trainer)
                self._logged_at[cadence] = last

    def on_validation(self, trainer: Trainer, scores: Mapping[str, float]) -> None:
        self._file.add_scalars({trainer.steps: {f"validation/{name}": x for name, x in scores.items()}})

    def on_end(self, trainer: Trainer) -> None:
        for cadence, log in self._rarer.items():
            if self._logged_at[cadence] != trainer.steps:
                log(trainer)

    def _log_histograms(self, trainer: Trainer) -> None:
        for name, weight in trainer._open().stepper.on_host(WEIGHTS).items():
            self._file.add_histogram(trainer.steps, f"weights/{name}", weight)

    def _log_images(self, trainer: Trainer, images: object) -> None:
        if not isinstance(images, Mapping):
            raise InputError(f"images must return a dict of arrays by tag, not {type(images).__name__}")
        for tag, image in images.items():
            self._file.add_image(trainer.steps, str(tag), image)

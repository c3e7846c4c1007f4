"""What `fit` calls between steps."""

import os
from collections.abc import Mapping, Sequence
from typing import ClassVar

from stolon.system.files import as_path
from stolon.train import checkpoints
from stolon.train.checks import check_whole
from stolon.train.trainer import Trainer


class Callback:
    """Override any of these. Another object with some of them does too, and a function is an `on_steps`."""

    _writes_files: ClassVar[bool] = False  # and so is left to rank 0

    def on_start(self, trainer: Trainer) -> None:
        """Before the first step, and after any checkpoint was restored."""

    def on_steps(self, trainer: Trainer, losses: Sequence[float]) -> bool | None:
        """With the losses since the last call. Returning True ends the training."""

    def on_validation(self, trainer: Trainer, scores: Mapping[str, float]) -> bool | None:
        """With what `evaluate` gave at the end of an epoch. Returning True ends the training."""

    def on_end(self, trainer: Trainer) -> None:
        """After the last step, unless an error ended the training."""


class Cadence:
    """Every so many steps. Callbacks may not come after each, so it looks for a multiple that was crossed."""

    def __init__(self, name: str, every: int) -> None:
        self.every, self._seen = check_whole(name, every, 1), 0

    def start(self, steps: int) -> None:
        self._seen = steps

    def is_due(self, steps: int) -> bool:
        before, self._seen = self._seen, steps
        return steps // self.every > before // self.every


class Checkpoint(Callback):
    """Saves the run every so many steps and at its end, for `fit(resume=folder)`. `keep=None` keeps all."""

    _writes_files = True

    def __init__(self, folder: str | os.PathLike[str], every: int = 100, keep: int | None = 3) -> None:
        self._folder, self._cadence = as_path("folder", folder), Cadence("every", every)
        self._keep = None if keep is None else check_whole("keep", keep, 1)

    def on_start(self, trainer: Trainer) -> None:
        self._cadence.start(trainer.steps)
        checkpoints.prepare(self._folder, trainer._open().snapshot())

    def on_steps(self, trainer: Trainer, losses: Sequence[float]) -> None:
        if self._cadence.is_due(trainer.steps):
            checkpoints.save(self._folder, trainer._open().snapshot(), self._keep)

    def on_end(self, trainer: Trainer) -> None:
        checkpoints.save(self._folder, trainer._open().snapshot(), self._keep)

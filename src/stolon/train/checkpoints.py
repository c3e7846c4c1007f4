"""A folder of checkpoints, which belongs to one run."""

import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError

from stolon.core.errors import InputError
from stolon.system.files import as_path, replacing, sync, writing
from stolon.system.interrupts import deferred
from stolon.train import checkpoint_file
from stolon.train.callbacks import Cadence, Callback
from stolon.train.checks import check_whole
from stolon.train.state import Snapshot

if TYPE_CHECKING:
    from stolon.train.trainer import Trainer

TEMPORARY_PREFIX = ".stolon-checkpoint-"
_NAME = re.compile(r"step-([0-9]{9,})\.safetensors")


class Checkpoint(Callback):
    """Saves the run every so many steps and at its end, for `fit(resume=folder)`. `keep=None` keeps all."""

    _writes_files = True

    def __init__(self, folder: str | os.PathLike[str], every: int = 100, keep: int | None = 3) -> None:
        self._folder, self._cadence = as_path("folder", folder), Cadence("every", every)
        self._keep = None if keep is None else check_whole("keep", keep, 1)

    @deferred()
    def on_start(self, trainer: "Trainer") -> None:
        self._cadence.start(trainer.steps)
        self._saved_steps(trainer._open().snapshot())
        with writing(self._folder):  # better to fail now than after hours
            if not self._folder.exists():
                self._folder.mkdir(parents=True, exist_ok=True)
                sync(self._folder.parent)
            for litter in self._folder.glob(f"{TEMPORARY_PREFIX}*"):
                shutil.rmtree(litter, ignore_errors=True)
            tempfile.TemporaryDirectory(prefix=TEMPORARY_PREFIX, dir=self._folder).cleanup()

    def on_steps(self, trainer: "Trainer", losses: Sequence[float]) -> None:
        if self._cadence.is_due(trainer.steps):
            self._save(trainer._open().snapshot())

    def on_end(self, trainer: "Trainer") -> None:
        self._save(trainer._open().snapshot())

    @deferred()
    def _save(self, snapshot: Snapshot) -> None:
        if self._saved_steps(snapshot) < snapshot.steps:
            path = self._folder / f"step-{snapshot.steps:09}.safetensors"
            with writing(path, SafetensorError), replacing(path, TEMPORARY_PREFIX) as temporary:
                checkpoint_file.write(temporary, snapshot)
        for old in _checkpoints(self._folder)[: -self._keep] if self._keep else ():
            with suppress(InputError, OSError):  # what cannot be shown to be this run's stays
                if checkpoint_file.describe(old).run == snapshot.run:
                    old.unlink()

    def _saved_steps(self, current: Snapshot) -> int:
        """Those of the latest checkpoint. If it is not from this run's past, a resume would go astray."""
        if not (paths := _checkpoints(self._folder)):
            return 0
        last = checkpoint_file.describe(paths[-1])
        if last.run == current.run and last.steps <= current.steps:
            return last.steps
        found, advice = "another model", "Save"
        if last.model == current.model:
            found = "another run" if last.run != current.run else "a later step"
            advice = f"Go on from it with resume={str(self._folder)!r}, or save"
        raise InputError(f"{paths[-1]} is a checkpoint of {found}. {advice} to another folder, or delete it")


def latest(folder: str | os.PathLike[str]) -> Snapshot | None:
    """All but its arrays."""
    paths = _checkpoints(as_path("resume", folder))
    return checkpoint_file.describe(paths[-1]) if paths else None


def restore_latest(folder: str | os.PathLike[str], current: Snapshot, finished: int) -> Snapshot:
    """Fill `current.arrays` from the folder's latest checkpoint, if it has any.

    `finished` steps belong to fits that ran to their ends, and so to other batches than those to come.
    """
    if not (paths := _checkpoints(as_path("resume", folder))):
        return current
    saved = checkpoint_file.describe(paths[-1])
    if saved.place and saved.steps <= finished:
        raise InputError(
            f"cannot resume from {paths[-1]}: this trainer has already finished a fit at step {finished}, "
            f"and would skip {saved.place} of the new batches. "
            "Leave out resume=, or give each fit a folder of its own"
        )
    return checkpoint_file.restore(paths[-1], current)


def _checkpoints(folder: Path) -> list[Path]:
    """The oldest first."""
    try:
        steps = {path: int(match[1]) for path in folder.iterdir() if (match := _NAME.fullmatch(path.name))}
    except FileNotFoundError:
        return []
    except OSError as error:
        raise InputError(f"cannot use {folder} as a folder of checkpoints: {error.strerror}") from error
    return sorted(steps, key=steps.__getitem__)

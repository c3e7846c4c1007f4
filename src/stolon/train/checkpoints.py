"""A folder of checkpoints, which belongs to one run."""

import os
import re
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError

from stolon.core.errors import InputError
from stolon.system.files import as_path, replacing, sync, writing
from stolon.system.interrupts import deferred
from stolon.train import checkpoint_file
from stolon.train.state import Snapshot

TEMPORARY_PREFIX = ".stolon-checkpoint-"
_NAME = re.compile(r"step-([0-9]{9,})\.safetensors")


@deferred()
def prepare(folder: Path, current: Snapshot) -> None:
    """Fails now, and not after hours, if the run cannot be saved there."""
    _saved_steps(folder, current)
    with writing(folder):
        if not folder.exists():
            folder.mkdir(parents=True, exist_ok=True)
            sync(folder.parent)
        for litter in folder.glob(f"{TEMPORARY_PREFIX}*"):
            shutil.rmtree(litter, ignore_errors=True)
        tempfile.TemporaryDirectory(prefix=TEMPORARY_PREFIX, dir=folder).cleanup()


@deferred()
def save(folder: Path, snapshot: Snapshot, keep: int | None) -> None:
    if _saved_steps(folder, snapshot) < snapshot.steps:
        path = folder / f"step-{snapshot.steps:09}.safetensors"
        with writing(path, SafetensorError), replacing(path, TEMPORARY_PREFIX) as temporary:
            checkpoint_file.write(temporary, snapshot)
    for old in _checkpoints(folder)[:-keep] if keep else ():
        with suppress(InputError, OSError):  # what cannot be shown to be this run's stays
            if checkpoint_file.describe(old).run == snapshot.run:
                old.unlink()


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


def _saved_steps(folder: Path, current: Snapshot) -> int:
    """Those of the latest checkpoint. If it is not from this run's past, a resume would go astray."""
    if not (paths := _checkpoints(folder)):
        return 0
    last = checkpoint_file.describe(paths[-1])
    if last.run == current.run and last.steps <= current.steps:
        return last.steps
    found, advice = "another model", "Save"
    if last.model == current.model:
        found = "another run" if last.run != current.run else "a later step"
        advice = f"Go on from it with resume={str(folder)!r}, or save"
    raise InputError(f"{paths[-1]} is a checkpoint of {found}. {advice} to another folder, or delete it")


def _checkpoints(folder: Path) -> list[Path]:
    """The oldest first."""
    try:
        steps = {path: int(match[1]) for path in folder.iterdir() if (match := _NAME.fullmatch(path.name))}
    except FileNotFoundError:
        return []
    except OSError as error:
        raise InputError(f"cannot use {folder} as a folder of checkpoints: {error.strerror}") from error
    return sorted(steps, key=steps.__getitem__)

"""Refuses, before any work is done, an output that cannot be written or would destroy an input."""

import os
from collections.abc import Iterable, Mapping
from contextlib import closing
from pathlib import Path

from stolon.core.errors import InputError
from stolon.loading.sources import local_file, open_source
from stolon.system.files import check_writable, expanded

_RESULT_SUFFIXES = ".npz", ".json", ".html", ".onnx"


def check_outputs(
    outputs: Mapping[str, Path | None], source: str, inputs: Iterable[Path], *, updates_model: bool = False
) -> None:
    """`outputs` are by flag. With `updates_model`, one may take the place of the model's own file."""
    taken = {_real(path): "an input" for path in inputs}
    for flag, path in outputs.items():
        if path is None:
            continue
        check_writable(path, through_link=not updates_model)
        if (file := _real(path)).is_file():
            if not updates_model:
                taken[_real(local_file(source))] = "the model"
            if path.suffix not in _RESULT_SUFFIXES:  # reading the model is slow, and weights have other names
                taken |= dict.fromkeys(_weight_files(source), "the model's weights")
        if file in taken:
            raise InputError(f"{flag} {path} would overwrite {taken[file]}")
        taken[file] = f"the file of {flag}"


def _real(path: Path) -> Path:
    return Path(os.path.realpath(expanded(path)))


def _weight_files(source: str) -> list[Path]:
    from stolon.frontend.model_file import ModelFile

    with closing(open_source(source)) as opened:
        ModelFile(opened).open_weights()
        return [_real(Path(str(file.name))) for file in opened.weight_files.values()]

"""The forms in which a model can be given."""

import glob
import os
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, TypeAlias

from stolon.core.errors import InputError, ModelError
from stolon.core.files import expanded
from stolon.core.source import Source

if TYPE_CHECKING:
    import onnx

ModelLike: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto"


def open_source(model: ModelLike) -> Source:
    if isinstance(model, str | os.PathLike):
        return Source(local_file(os.fsdecode(model)))
    if isinstance(model, bytes | bytearray | memoryview):
        return Source(bytes(model))
    if type(model).__name__ == "ModelProto":
        return Source(model.SerializeToString())
    raise InputError(
        f"a model is a path, an hf:// address, bytes or a ModelProto, not {type(model).__name__}"
    )


def local_file(name: str) -> Path:
    """The file that a path or an `hf://` address stands for."""
    if name.startswith("hf://"):
        return _download(name)
    if name.startswith(("http://", "https://")):
        raise InputError(f"cannot load {name}: download it first, or give hf://owner/repository/file.onnx")
    if not name:
        raise InputError("the model's path is empty")
    path = expanded(name)
    with suppress(OSError):  # opening it gives the reason
        if path.is_dir():
            models = sorted([*path.glob("*.onnx"), *path.glob("onnx/*.onnx")])
            advice = f", such as {models[0]}" if models else ""
            raise ModelError(f"{name} is a folder: give an .onnx file{advice}")
        if path.exists() and not path.is_file():
            raise ModelError(f"{name} is a pipe or a device: save the model in a file first")
    return path


def _download(name: str) -> Path:
    """Fetches the files of external data that are named after the model too."""
    parts = name.removeprefix("hf://").split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise InputError(f"{name!r} should have the form hf://owner/repository/file.onnx")
    from huggingface_hub import snapshot_download

    repository, file = "/".join(parts[:2]), PurePosixPath(parts[2])
    try:
        folder = snapshot_download(repository, allow_patterns=[f"{glob.escape(str(file))}*"])
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot download {name}: {str(error).strip().splitlines()[0]}") from error
    if not Path(folder, file).is_file():
        raise ModelError(f"the repository {repository} has no file {file}")
    return Path(folder, file)

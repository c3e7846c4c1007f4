"""The forms in which a model can be given."""

import glob
import os
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, TypeAlias

from stolon.core.errors import InputError, ModelError
from stolon.core.source import Source

if TYPE_CHECKING:
    import onnx

ModelLike: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto"


def open_source(model: ModelLike) -> Source:
    if isinstance(model, str | os.PathLike):
        return Source(local_file(os.fspath(model)))
    if isinstance(model, bytes | bytearray | memoryview):
        return Source(bytes(model))
    if type(model).__name__ == "ModelProto":
        return Source(model.SerializeToString())
    raise InputError(
        f"a model is a path, an hf:// address, bytes or a ModelProto, not {type(model).__name__}"
    )


def local_file(name: str) -> Path:
    """Downloads `hf://owner/repository/file`, with the files of external data that are named after it."""
    if not name.startswith("hf://"):
        return Path(name)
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

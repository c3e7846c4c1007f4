"""The forms in which a model can be given."""

import os
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from stolon.core.errors import InputError, ModelError
from stolon.loading import hub
from stolon.storage.source import Source
from stolon.system.files import expanded

if TYPE_CHECKING:
    import onnx

ModelLike: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto"


def open_source(model: ModelLike) -> Source:
    if isinstance(model, str | os.PathLike):
        name = os.fsdecode(model)
        return hub.HubSource(name) if name.startswith(hub.SCHEME) else Source(local_file(name))
    if isinstance(model, bytes | bytearray | memoryview):
        return Source(bytes(model))
    if type(model).__name__ == "ModelProto":
        return Source(model.SerializeToString())
    raise InputError(
        f"a model is a path, an hf:// address, bytes or a ModelProto, not {type(model).__name__}"
    )


def local_file(name: str) -> Path:
    """The file that a path or an `hf://` address stands for."""
    if name.startswith(hub.SCHEME):
        with closing(hub.HubSource(name)) as source:
            return Path(str(source))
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

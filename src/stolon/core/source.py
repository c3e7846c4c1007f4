"""Where a model comes from."""

import mmap
import os
from io import FileIO
from pathlib import Path

from stolon.core.errors import ModelError


class Source:
    """A model's bytes, or its file and those of its external data.

    Files stay open, so that a variant can still be compiled after they were replaced or deleted.
    """

    def __init__(self, content: Path | bytes) -> None:
        self.weight_files: dict[str, FileIO] = {}  # by the location that the model gives
        self._path = content.absolute() if isinstance(content, Path) else None
        self.content = _open(content) if isinstance(content, Path) else content

    def __str__(self) -> str:
        return str(self._path or "the model")

    def read(self) -> memoryview:
        return memoryview(self.content) if isinstance(self.content, bytes) else _map(self.content)

    def read_weights(self, location: str) -> memoryview:
        return _map(self.weights_file(location))

    def weights_file(self, location: str) -> FileIO:
        if location not in self.weight_files:
            self.weight_files[location] = _open(self._locate(location))
        return self.weight_files[location]

    def close(self) -> None:
        for file in (self.content, *self.weight_files.values()):
            if isinstance(file, FileIO):
                file.close()

    def _locate(self, location: str) -> Path:
        if self._path is None:
            raise ModelError(f"the model keeps weights in {location!r}, so load it by its path")
        folder = self._path.parent
        file = (folder / location).resolve()
        # In the Hugging Face cache, the model and its weights are both links into one folder of blobs.
        if not any(file.is_relative_to(home) for home in (folder.resolve(), self._path.resolve().parent)):
            raise ModelError(f"{self} keeps weights in {location!r}, which lies outside its folder")
        if not file.is_file():
            raise ModelError(f"{self} keeps weights in {location!r}, which is missing from {folder}")
        return file


def _open(path: Path) -> FileIO:
    try:
        return FileIO(path)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error


def _map(file: FileIO) -> memoryview:
    size = os.fstat(file.fileno()).st_size
    return memoryview(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ) if size else b"")

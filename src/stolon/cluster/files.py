"""A stage's files, as its worker keeps them. They have no names, so nothing is left however it ends."""

import os
import tempfile
from io import FileIO

from stolon.cache import Cache
from stolon.core.errors import ModelError, StolonError
from stolon.core.source import Source


class ReceivedSource(Source):
    """The first file that arrives is the model, and the others are its external data."""

    def __init__(self, label: str) -> None:
        super().__init__(b"")
        self._label = label
        self._files: dict[str, FileIO] = {}

    def __str__(self) -> str:
        return self._label

    def append(self, name: str, piece: bytes | memoryview) -> None:
        folder = Cache().folder  # the system's temporary folder is often memory
        try:
            if name not in self._files:
                with tempfile.TemporaryFile(dir=folder if os.access(folder, os.W_OK) else None) as file:
                    self._files[name] = FileIO(os.dup(file.fileno()), "r+")
            rest = memoryview(piece)
            while rest:
                rest = rest[self._files[name].write(rest) :]
        except OSError as error:
            raise StolonError(
                f"cannot store {self}: {error.strerror}. Free some space, "
                "or set STOLON_CACHE_DIR to another folder"
            ) from error

    def complete(self) -> None:
        for file in self._files.values():
            file.seek(0)
        self.content = next(iter(self._files.values()))

    def weights_file(self, location: str) -> FileIO:
        if location not in self._files:
            raise ModelError(f"{self} keeps weights in {location!r}, which did not come with it")
        return self.weight_files.setdefault(location, self._files[location])

"""A stage's files, as its worker keeps them. They have no names, so nothing is left however it ends."""

import os
from io import FileIO

from stolon.cache import Cache
from stolon.core.errors import ModelError, StolonError
from stolon.storage.source import Source
from stolon.system import nameless
from stolon.system.file_io import write_at


class ReceivedSource(Source):
    """The first file that arrives is the model, and the others are its external data."""

    def __init__(self, label: str) -> None:
        super().__init__(b"")
        self._label = label
        self._files: dict[str, FileIO] = {}
        self._in_memory: list[FileIO] = []  # those that no disk could take

    def __str__(self) -> str:
        return self._label

    def append(self, name: str, piece: bytes | memoryview) -> None:
        try:
            if name not in self._files:
                if (file := nameless.on_disk(Cache().folder)) is None:
                    self._in_memory.append(file := nameless.in_memory())
                self._files[name] = file
                self.content = next(iter(self._files.values()))
            descriptor = self._files[name].fileno()
            write_at(descriptor, memoryview(piece), os.fstat(descriptor).st_size)
        except OSError as error:
            raise StolonError(
                f"cannot store {self}: {error.strerror}. Free some space, "
                "or set STOLON_CACHE_DIR to another folder"
            ) from error

    def bytes_in_memory(self) -> int:
        return sum(os.fstat(file.fileno()).st_size for file in self._in_memory)

    def weights_file(self, location: str) -> FileIO:
        if location not in self._files:
            raise ModelError(f"{self} keeps weights in {location!r}, which did not come with it")
        return self.weight_files.setdefault(location, self._files[location])

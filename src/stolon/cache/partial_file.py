"""Files that appear whole or not at all."""

import errno
import os
from collections.abc import Callable
from io import FileIO
from pathlib import Path
from typing import Self, TypeAlias

from stolon.cache import locks
from stolon.cache.folder import Folder
from stolon.system import nameless
from stolon.system.file_access import close_locked, open_locked, replace
from stolon.system.file_io import write_at

# Counts bytes towards a memory limit for as long as its result lives, or raises if they do not fit.
Charge: TypeAlias = Callable[[int], object]


class PartialFile:
    """A file being written. It is locked, which tells it from one that a killed writer left."""

    def __init__(self, file: FileIO, path: Path | None, charge: Charge | None = None) -> None:
        self.file, self.size, self._path, self._charge = file, 0, path, charge
        self.claim: object = None  # on a memory limit, for a file that lies in memory

    @classmethod
    def inside(cls, folder: Folder) -> Self:
        folder.create()
        path = folder.file(os.urandom(16).hex(), "partial")
        try:
            return cls(open_locked(path, "x+", shared=True, wait=True), path)
        except OSError:
            locks.remove(path)
            raise

    @classmethod
    def anywhere(cls, folder: Folder, charge: Charge | None) -> Self:
        """One in the folder or, if that is read-only, one that can be mapped but never published."""
        try:
            return cls.inside(folder)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
        if file := nameless.on_disk():
            return cls(file, None)
        return cls(nameless.in_memory(), None, charge)

    @property
    def publishable(self) -> bool:
        return self._path is not None

    def write(self, data: bytes | memoryview) -> None:
        if self._charge:
            self.claim = None  # or it would count twice
            self.claim = self._charge(self.size + len(data))
        write_at(self.file.fileno(), memoryview(data), self.size)
        self.size += len(data)

    def publish(self, path: Path) -> None:
        assert self._path is not None
        replace(self._path, path)
        self._path = None

    def close(self) -> None:
        if self._path is not None:
            locks.remove(self._path)
        close_locked(self.file)
        self.claim = None

"""Files that appear whole or not at all."""

import errno
import fcntl
import os
import sys
from io import FileIO
from pathlib import Path
from typing import Self

from stolon.cache import locks
from stolon.cache.folder import Folder


class Draft:
    """A file being written. It is locked, which tells it from the draft of a killed writer."""

    def __init__(self, file: FileIO, path: Path | None) -> None:
        self.file = file
        self._path = path

    @classmethod
    def inside(cls, folder: Folder) -> Self:
        folder.create()
        path = folder.file(os.urandom(16).hex(), "draft")
        try:
            return cls(locks.open_locked(path, "x+", fcntl.LOCK_SH), path)
        except OSError:
            locks.remove(path)
            raise

    @classmethod
    def anywhere(cls, folder: Folder) -> Self:
        """A draft in the folder or, if that is read-only, one that can be mapped but never published."""
        try:
            return cls.inside(folder)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
        return cls(_nameless_file(), None)

    @property
    def publishable(self) -> bool:
        return self._path is not None

    def write(self, data: bytes | memoryview) -> None:
        remaining = memoryview(data)
        while remaining:
            remaining = remaining[self.file.write(remaining) :]

    def publish(self, path: Path) -> None:
        assert self._path is not None
        self._path.replace(path)
        self._path = None

    def close(self) -> None:
        if self._path is not None:
            locks.remove(self._path)
        locks.release(self.file)


def _nameless_file() -> FileIO:
    import tempfile  # Slow to import, and a warm start never needs it.

    try:
        with tempfile.TemporaryFile() as file:
            return FileIO(os.dup(file.fileno()), "r+")
    except OSError:
        if sys.platform == "linux":  # A read-only container may have no temporary folder either.
            return FileIO(os.memfd_create("stolon"), "r+")
        raise

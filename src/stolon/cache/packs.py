"""Packs: files of weights, each named by its own SHA-256.

A pack is its tensors, each aligned; then a JSON index, `{tensor's digest: offset}`; then the index's length.
"""

import hashlib
import json
import mmap
import os
from contextlib import ExitStack
from io import FileIO
from pathlib import Path

import numpy as np

from stolon.cache import digests, locks
from stolon.cache.drafts import Draft
from stolon.cache.folder import DamagedError, Folder

ALIGNMENT = 64
_LENGTH_BYTES = 8


def open_pack(folder: Folder, name: str) -> FileIO:
    """Open a pack that is proven whole. One that is not is removed, so that nothing refers to it again."""
    path = folder.file(name, "pack")
    with ExitStack() as on_failure:
        try:
            file = on_failure.enter_context(locks.use(path))
            if digests.digest(folder, file) != name:
                raise DamagedError(path)
        except (DamagedError, FileNotFoundError) as error:
            locks.remove(path)
            raise DamagedError(path) from error
        on_failure.pop_all()
    return file


def map_pack(file: FileIO) -> np.ndarray:
    """A pack's bytes, read-only. The mapping lives as long as any view of it."""
    return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)


def read_index(path: Path) -> dict[str, int]:
    """What a pack claims to hold: only a hint until `open_pack` has accepted it."""
    try:
        with path.open("rb") as file:
            end = file.seek(-_LENGTH_BYTES, os.SEEK_END)
            length = int.from_bytes(file.read(), "little")
            file.seek(end - length)
            return dict(json.loads(file.read(length)))
    except (OSError, ValueError, TypeError):
        return {}


class PackBuilder:
    """Writes a new pack, one tensor at a time."""

    def __init__(self, draft: Draft) -> None:
        self.draft = draft
        self.index: dict[str, int] = {}
        self._sha256 = hashlib.sha256()

    def begin_tensor(self, digest: str) -> None:
        self.write(bytes(-self.draft.file.tell() % ALIGNMENT))
        self.index[digest] = self.draft.file.tell()

    def write(self, data: bytes | memoryview) -> None:
        self._sha256.update(data)
        self.draft.write(data)

    def finish(self) -> str:
        """Complete the file and return the pack's name."""
        index = json.dumps(self.index).encode()
        self.write(index + len(index).to_bytes(_LENGTH_BYTES, "little"))
        if self.draft.publishable:
            os.fsync(self.draft.file)  # Or, after a power cut, a memo could vouch for bytes that were lost.
        return self._sha256.hexdigest()

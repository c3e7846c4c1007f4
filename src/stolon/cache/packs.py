"""Packs: files of weights, each named after its contents.

A pack is its tensors, each aligned; then a JSON index, `{tensor's digest: offset}`; then the index's length.
Its name is the SHA-256 of that index and of the whole file's checksum. So no weight is hashed a second time.
"""

import hashlib
import json
import os
import weakref
from collections.abc import Iterable
from contextlib import ExitStack
from io import FileIO
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stolon.cache import digests, locks
from stolon.cache.folder import DamagedError, Folder
from stolon.cache.partial_file import PartialFile
from stolon.core.errors import DeviceError
from stolon.memory.arrays import RawMemory
from stolon.system.file_access import close_locked, open_file
from stolon.system.file_io import flush, read_at, start_writing_back
from stolon.system.finalisers import finalise
from stolon.system.pages import BareMapping

ALIGNMENT = 64
_LENGTH_BYTES = 8
_WRITE_BACK_BYTES = 8 << 20


def open_pack(folder: Folder, name: str) -> FileIO:
    """Open a pack that is proven whole. One that is not is removed, so that nothing refers to it again."""
    path = folder.file(name, "pack")
    with ExitStack() as on_failure:
        try:
            file = on_failure.enter_context(locks.use(path))
            if digests.pack_digest(folder, file, _name_of) != name:
                raise DamagedError(path)
        except (DamagedError, FileNotFoundError) as error:
            locks.remove(path)
            raise DamagedError(path) from error
        on_failure.pop_all()
    return file


class Pack:
    """A pack's bytes: mapped, for as long as any view of them lives, and to be read through `descriptor`."""

    def __init__(self, name: str, file: FileIO) -> None:
        self.name, self.descriptor = name, os.dup(file.fileno())
        finalise(self, os.close, self.descriptor, at_exit=False)
        mapping = BareMapping(self.descriptor)
        self.memory = np.asarray(RawMemory(mapping.address, mapping.size, mapping, read_only=True))
        self.claim: object = None  # on a memory limit, if no disk could take the file


class Mapped:
    """The packs that one model's variants use. With a mapping each, a page would be resident many times."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._packs: weakref.WeakValueDictionary[str, Pack] = weakref.WeakValueDictionary()

    def open(self, name: str) -> Pack:
        """The caller holds an entry that needs the pack, which keeps it from eviction."""
        if pack := self._packs.get(name):
            return pack
        file = open_pack(self._folder, name)
        try:
            return self.of_file(name, file)
        finally:
            close_locked(file)

    def of_file(self, name: str, file: FileIO) -> Pack:
        return self._packs.get(name) or self._packs.setdefault(name, Pack(name, file))


class Place(NamedTuple):
    """Where a weight's bytes lie."""

    pack: Pack
    offset: int
    size: int

    def mapped(self) -> np.ndarray:
        return self.pack.memory[self.offset : self.offset + self.size]

    def read_into(self, buffer: np.ndarray) -> None:
        """Unlike a look at the mapping, this makes no page of the file resident."""
        try:
            read_at(self.pack.descriptor, buffer.reshape(-1).view(np.uint8)[: self.size].data, self.offset)
        except OSError as error:
            raise DeviceError(f"cannot read weights from the compile cache: {error.strerror}") from error


def read_index(path: Path) -> dict[str, int]:
    """What a pack claims to hold: only a hint until `open_pack` has accepted it."""
    try:
        with open_file(path) as file:
            return dict(json.loads(_index_of(file)))
    except (OSError, ValueError, TypeError):
        return {}


def _index_of(file: FileIO) -> bytes:
    """Empty if the file's end is damaged."""
    end = max(os.fstat(file.fileno()).st_size - _LENGTH_BYTES, 0)
    read_at(file.fileno(), memoryview(tail := bytearray(min(end, _LENGTH_BYTES))), end)
    length = int.from_bytes(tail, "little")
    read_at(file.fileno(), memoryview(index := bytearray(length if length <= end else 0)), end - len(index))
    return bytes(index)


def _name_of(file: FileIO) -> str:
    return _name(_index_of(file), digests.checksum(file))


def _name(index: bytes, checksum: str) -> str:
    return hashlib.sha256(index + checksum.encode()).hexdigest()


class PackBuilder:
    """Writes a new pack, one tensor at a time."""

    def __init__(self, partial: PartialFile) -> None:
        self.partial = partial
        self._index: dict[str, int] = {}
        self._checksum = digests.new_checksum()
        self._written_back = 0

    def add(self, digest: str, chunks: Iterable[memoryview]) -> int:
        """Returns the tensor's offset. One that is here already is not written again."""
        if digest not in self._index:
            self.write(bytes(-self.partial.size % ALIGNMENT))
            self._index[digest] = self.partial.size
            for chunk in chunks:
                self.write(chunk)
            if self.partial.publishable and self.partial.size - self._written_back >= _WRITE_BACK_BYTES:
                start_writing_back(self.partial.file.fileno())
                self._written_back = self.partial.size
        return self._index[digest]

    def write(self, data: bytes | memoryview) -> None:
        self._checksum.update(data)
        self.partial.write(data)

    def finish(self) -> str:
        """Complete the file and return the pack's name."""
        index = json.dumps(self._index).encode()
        self.write(index + len(index).to_bytes(_LENGTH_BYTES, "little"))
        if self.partial.publishable:
            flush(self.partial.file.fileno())  # Or, after a power cut, a memo could vouch for lost bytes.
        return _name(index, self._checksum.hexdigest())

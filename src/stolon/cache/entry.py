"""Entries: one compiled model each.

An entry's file has three lines and then the payload. The lines are a checksum of the rest, the names of
the packs that it needs, and a JSON list that gives each weight's pack (by position), offset and size.
Its mtime is the time of its last use.
"""

import hashlib
import json
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from io import BufferedReader, FileIO
from pathlib import Path
from typing import NamedTuple

from stolon.cache import locks
from stolon.cache.folder import DamagedError
from stolon.cache.packs import Pack, Place
from stolon.system.file_access import open_file
from stolon.system.file_io import touch
from stolon.system.finalisers import finalise

_FORMAT = 1


class PackRange(NamedTuple):
    """A `Place` in a pack that is known only by its name."""

    pack: str
    offset: int
    size: int


class Entry:
    """A payload and its weights. Neither is evicted until the entry is closed or collected.

    Its places give read-only, aligned `uint8` views of mapped files, valid as long as they are referenced.
    """

    def __init__(self, payload: bytes, places: list[Place], locked: FileIO | None) -> None:
        self.payload, self.places = payload, places
        # Closed and never unlocked: after a fork, the entry is in use until both processes let go.
        self._release = finalise(self, locked.close) if locked else None

    def close(self) -> None:
        if self._release:
            self._release()


def encode(family: str, spans: Sequence[PackRange], payload: bytes) -> bytes:
    packs = sorted({span.pack for span in spans})
    table = json.dumps([(packs.index(pack), offset, size) for pack, offset, size in spans])
    body = f"{' '.join(packs)}\n{table}\n".encode() + payload
    return _checksum(family, body) + b"\n" + body


def read(path: Path, family: str, mapped: Callable[[str], Pack]) -> Entry:
    """Open an entry, given a way to map a pack by its name."""
    with ExitStack() as on_failure:
        file = on_failure.enter_context(locks.use(path))
        checksum, _, body = file.readall().partition(b"\n")
        if checksum != _checksum(family, body):
            raise DamagedError(path)
        names, table, payload = body.split(b"\n", 2)
        packs = [mapped(name) for name in names.decode().split()]
        places = [Place(packs[pack], offset, size) for pack, offset, size in json.loads(table)]
        touch(file.fileno())
        on_failure.pop_all()
    return Entry(payload, places, file)


def packs_needed(path: Path) -> set[str]:
    """The packs that an entry names, without reading or checking its payload."""
    with BufferedReader(open_file(path)) as file:
        file.readline()
        return set(file.readline().decode(errors="replace").split())


def _checksum(family: str, body: bytes) -> bytes:
    sha256 = hashlib.sha256(f"{_FORMAT} {family}\n".encode())
    sha256.update(body)
    return sha256.hexdigest().encode()

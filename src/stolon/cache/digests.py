"""Digests of files, remembered on disk for as long as a file is provably unchanged."""

import hashlib
import os
import stat
import time
from collections.abc import Callable
from contextlib import closing, suppress
from io import FileIO
from pathlib import Path
from typing import TYPE_CHECKING

from stolon.cache import locks
from stolon.cache.folder import DamagedError, Folder
from stolon.cache.partial_file import PartialFile
from stolon.system.file_access import open_file
from stolon.system.file_io import change_time, chunks, set_mtime, touch, write_back
from stolon.system.interrupts import deferred

if TYPE_CHECKING:
    import xxhash

# A file changed twice within one tick of its file system's clock keeps its times (git's "racily clean").
_FINE_TICK_NS = 50_000_000
_COARSE_TICK_NS = 2_000_000_000
_HEX_LENGTH = 64


def digest(folder: Folder, file: FileIO) -> str:
    """The SHA-256 of a file, in hex."""

    def witness() -> str:
        return "written back" if write_back(file.fileno()) else checksum(file)

    return _digest(folder, file, witness, _read_and_hash)


def pack_digest(folder: Folder, file: FileIO, compute: Callable[[FileIO], str]) -> str:
    """Nothing maps a pack for writing, so its times tell whether it has changed."""
    return _digest(folder, file, lambda: "", compute)


def new_checksum() -> "xxhash.xxh3_128":
    """Several times as fast as SHA-256. It detects accidents, but a collision can be made on purpose."""
    import xxhash  # a warm start seldom needs it

    return xxhash.xxh3_128()


def checksum(file: FileIO) -> str:
    running = new_checksum()
    for chunk in chunks(file.fileno()):
        running.update(chunk)
    return running.hexdigest()


def _digest(
    folder: Folder, file: FileIO, witness: Callable[[], str], compute: Callable[[FileIO], str]
) -> str:
    """`witness` gives what must be unchanged beside the file's status."""
    started = time.time_ns()
    evidence, status = witness(), os.fstat(file.fileno())
    if remembered := _recall(folder, status, evidence):
        return remembered
    sha256 = compute(file)
    # Any change from `started` on then moves the ctime, and so voids the memo: even one made while hashing.
    changed = change_time(status)
    tick = _FINE_TICK_NS if changed % 1_000_000_000 else _COARSE_TICK_NS
    if stat.S_ISREG(status.st_mode) and changed + tick < started and witness() == evidence:
        _remember(folder, status, evidence, sha256)
    return sha256


def vouch_for(folder: Folder, path: Path, sha256: str) -> None:
    """Remember the digest of a file that was just written and synced, without waiting for a tick."""
    past = time.time_ns() - 2 * _COARSE_TICK_NS
    with suppress(OSError), open_file(path) as file:
        set_mtime(file.fileno(), past)  # However soon a write follows, it moves the mtime.
        _remember(folder, os.fstat(file.fileno()), "", sha256)


def memo_path(folder: Folder, status: os.stat_result) -> Path:
    return folder.file(f"{status.st_dev:x}-{status.st_ino:x}", "digest")


def _read_and_hash(file: FileIO) -> str:
    sha256 = hashlib.sha256()
    for chunk in chunks(file.fileno()):
        sha256.update(chunk)
    return sha256.hexdigest()


def _memo(status: os.stat_result, evidence: str, sha256: bytes) -> bytes:
    """The digest, then a checksum that fails if either the memo or the file has changed."""
    stamp = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns, evidence)
    return sha256 + hashlib.sha256(sha256 + repr(stamp).encode()).digest()


@deferred()
def _recall(folder: Folder, status: os.stat_result, evidence: str) -> str | None:
    with suppress(OSError, DamagedError), locks.use(memo_path(folder, status)) as file:
        memo = file.readall()
        sha256 = memo[:_HEX_LENGTH]
        if memo == _memo(status, evidence, sha256):
            touch(file.fileno())  # Memos expire when unused.
            return sha256.decode()
    return None


@deferred()
def _remember(folder: Folder, status: os.stat_result, evidence: str, sha256: str) -> None:
    with suppress(OSError), closing(PartialFile.inside(folder)) as partial:
        partial.write(_memo(status, evidence, sha256.encode()))
        partial.publish(memo_path(folder, status))

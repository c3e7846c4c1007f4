"""Digests of files, remembered on disk so that an unchanged file is read only once."""

import hashlib
import os
import stat
import time
from contextlib import closing, suppress
from io import FileIO
from pathlib import Path

from stolon.cache import locks
from stolon.cache.drafts import Draft
from stolon.cache.folder import DamagedError, Folder

# A file changed twice within one tick of its file system's clock keeps its times (git's "racily clean").
_FINE_TICK_NS = 50_000_000
_COARSE_TICK_NS = 2_000_000_000
_HEX_LENGTH = 64
_CHUNK_BYTES = 256 << 10


def digest(folder: Folder, file: FileIO) -> str:
    """The SHA-256 of a file, in hex."""
    started = time.time_ns()
    status = os.fstat(file.fileno())
    if remembered := _recall(folder, status):
        return remembered
    sha256 = _read_and_hash(file)
    # Any change from `started` on then moves the ctime, and so voids the memo: even one made while hashing.
    tick = _FINE_TICK_NS if status.st_ctime_ns % 1_000_000_000 else _COARSE_TICK_NS
    if stat.S_ISREG(status.st_mode) and status.st_ctime_ns + tick < started:
        _remember(folder, status, sha256)
    return sha256


def vouch_for(folder: Folder, file: FileIO, sha256: str) -> None:
    """Remember the digest of a file that was just written and synced, without waiting for a tick."""
    past = time.time_ns() - 2 * _COARSE_TICK_NS
    with suppress(OSError):
        os.utime(file.fileno(), ns=(past, past))  # However soon a write follows, it moves the mtime.
        _remember(folder, os.fstat(file.fileno()), sha256)


def memo_path(folder: Folder, status: os.stat_result) -> Path:
    return folder.file(f"{status.st_dev:x}-{status.st_ino:x}", "digest")


def _read_and_hash(file: FileIO) -> str:
    """Unlike `hashlib.file_digest`, this does not use the file's position, which threads and forks share."""
    sha256, chunk, offset = hashlib.sha256(), memoryview(bytearray(_CHUNK_BYTES)), 0
    while count := os.preadv(file.fileno(), [chunk], offset):
        sha256.update(chunk[:count])
        offset += count
    return sha256.hexdigest()


def _memo(status: os.stat_result, sha256: bytes) -> bytes:
    """The digest, then a checksum that fails if either the memo or the file has changed."""
    stamp = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return sha256 + hashlib.sha256(sha256 + repr(stamp).encode()).digest()


def _recall(folder: Folder, status: os.stat_result) -> str | None:
    with suppress(OSError, DamagedError), locks.use(memo_path(folder, status)) as file:
        memo = file.readall()
        sha256 = memo[:_HEX_LENGTH]
        if memo == _memo(status, sha256):
            with suppress(OSError):
                os.utime(file.fileno())  # Memos expire when unused.
            return sha256.decode()
    return None


def _remember(folder: Folder, status: os.stat_result, sha256: str) -> None:
    with suppress(OSError), closing(Draft.inside(folder)) as draft:
        draft.write(_memo(status, sha256.encode()))
        draft.publish(memo_path(folder, status))

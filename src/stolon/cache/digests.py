"""Digests of files, remembered on disk for as long as a file is provably unchanged."""

import fcntl
import hashlib
import os
import stat
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from io import FileIO
from pathlib import Path

from stolon.cache import locks
from stolon.cache.folder import DamagedError, Folder
from stolon.cache.partial_file import PartialFile
from stolon.system.interrupts import deferred

# A file changed twice within one tick of its file system's clock keeps its times (git's "racily clean").
_FINE_TICK_NS = 50_000_000
_COARSE_TICK_NS = 2_000_000_000
_HEX_LENGTH = 64
_CHUNK_BYTES = 256 << 10
_FS_IOC_FIEMAP, _FIEMAP_FLAG_SYNC = 0xC020660B, 1


def digest(folder: Folder, file: FileIO) -> str:
    """The SHA-256 of a file, in hex."""
    return _digest(folder, file, lambda: "written back" if _write_back(file) else _checksum(file))


def pack_digest(folder: Folder, file: FileIO) -> str:
    """Nothing maps a pack for writing, so its times tell whether it has changed."""
    return _digest(folder, file, lambda: "")


def _write_back(file: FileIO) -> bool:
    """Sees to it that the file's next change moves its times, and returns whether it could.

    A write through a mapping moves them only if it faults, and it faults only on a clean page. Asking for
    the file's extents cleans all its pages. Unlike fsync, it fails where that proves nothing: on tmpfs, whose
    pages are never clean, and on NFS and FUSE, whose times come from elsewhere.
    """
    request = struct.pack("=QQIIII", 0, 1, _FIEMAP_FLAG_SYNC, 0, 0, 0)  # counts the first byte's extents
    try:
        fcntl.ioctl(file, _FS_IOC_FIEMAP, request)
    except OSError:
        return False
    return True


def _checksum(file: FileIO) -> str:
    """Reads the whole file, but several times as fast as SHA-256."""
    import xxhash  # most file systems never need it

    checksum = xxhash.xxh3_128()
    for chunk in _chunks(file):
        checksum.update(chunk)
    return checksum.hexdigest()


def _digest(folder: Folder, file: FileIO, witness: Callable[[], str]) -> str:
    """`witness` gives what must be unchanged beside the file's status."""
    started = time.time_ns()
    evidence, status = witness(), os.fstat(file.fileno())
    if remembered := _recall(folder, status, evidence):
        return remembered
    sha256 = _read_and_hash(file)
    # Any change from `started` on then moves the ctime, and so voids the memo: even one made while hashing.
    tick = _FINE_TICK_NS if status.st_ctime_ns % 1_000_000_000 else _COARSE_TICK_NS
    if stat.S_ISREG(status.st_mode) and status.st_ctime_ns + tick < started and witness() == evidence:
        _remember(folder, status, evidence, sha256)
    return sha256


def vouch_for(folder: Folder, file: FileIO, sha256: str) -> None:
    """Remember the digest of a file that was just written and synced, without waiting for a tick."""
    past = time.time_ns() - 2 * _COARSE_TICK_NS
    with suppress(OSError):
        os.utime(file.fileno(), ns=(past, past))  # However soon a write follows, it moves the mtime.
        _remember(folder, os.fstat(file.fileno()), "", sha256)


def memo_path(folder: Folder, status: os.stat_result) -> Path:
    return folder.file(f"{status.st_dev:x}-{status.st_ino:x}", "digest")


def _read_and_hash(file: FileIO) -> str:
    sha256 = hashlib.sha256()
    for chunk in _chunks(file):
        sha256.update(chunk)
    return sha256.hexdigest()


def _chunks(file: FileIO) -> Iterator[memoryview]:
    """Unlike `hashlib.file_digest`, this does not use the file's position, which threads and forks share."""
    chunk, offset = memoryview(bytearray(_CHUNK_BYTES)), 0
    while count := os.preadv(file.fileno(), [chunk], offset):
        yield chunk[:count]
        offset += count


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
            with suppress(OSError):
                os.utime(file.fileno())  # Memos expire when unused.
            return sha256.decode()
    return None


@deferred()
def _remember(folder: Folder, status: os.stat_result, evidence: str, sha256: str) -> None:
    with suppress(OSError), closing(PartialFile.inside(folder)) as partial:
        partial.write(_memo(status, evidence, sha256.encode()))
        partial.publish(memo_path(folder, status))

"""Work on open files, by their descriptors. None of it uses the position, which threads and forks share."""

import errno
import os
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from ctypes import c_int64

from stolon.system.native import files as native

_CHUNK_BYTES = 256 << 10
_SYNC_FILE_RANGE_WRITE = 2

flush, write_back, set_mtime = native.flush, native.write_back, native.set_mtime
reserve, grow_sparsely = native.reserve, native.grow_sparsely


def read_at(descriptor: int, into: memoryview, offset: int) -> None:
    """Fill all of `into`."""
    while into:
        if not (count := native.read_some(descriptor, into, offset)):
            raise OSError(errno.EIO, "a file was cut short")
        into, offset = into[count:], offset + count


def write_at(descriptor: int, data: memoryview, offset: int) -> None:
    while data:
        count = native.write_some(descriptor, data, offset)
        data, offset = data[count:], offset + count


def chunks(descriptor: int) -> Iterator[memoryview]:
    """The whole file. Each chunk overwrites the one before."""
    chunk, offset = memoryview(bytearray(_CHUNK_BYTES)), 0
    while count := native.read_some(descriptor, chunk, offset):
        yield chunk[:count]
        offset += count


def prefetch(descriptor: int, offset: int, size: int) -> None:
    if sys.platform == "linux" and size:  # a size of 0 would mean the rest of the file
        os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_WILLNEED)


def change_time(status: os.stat_result) -> int:
    """The ctime, in whose place Windows gives the time of creation."""
    return status.st_mtime_ns if sys.platform == "win32" else status.st_ctime_ns


def touch(descriptor: int) -> None:
    """Set the mtime, where that is allowed, by a finer clock than the file system's own."""
    with suppress(OSError):
        set_mtime(descriptor, time.time_ns())


def start_writing_back(descriptor: int) -> None:
    """Set the disk to work on the file's changes without waiting, so that a later flush has less to do."""
    if sys.platform == "linux":
        from stolon.system.posix.libc import LIBC

        LIBC.sync_file_range(descriptor, c_int64(0), c_int64(0), _SYNC_FILE_RANGE_WRITE)

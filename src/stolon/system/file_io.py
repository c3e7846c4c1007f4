"""Work on open files, by their descriptors. None of it uses the position, which threads and forks share."""

import errno
import fcntl
import os
import struct
import time
from collections.abc import Iterator
from contextlib import suppress
from ctypes import c_int64

from stolon.system.libc import LIBC, WILL_NEED

_CHUNK_BYTES = 256 << 10
_FS_IOC_FIEMAP, _FIEMAP_FLAG_SYNC = 0xC020660B, 1
_SYNC_FILE_RANGE_WRITE = 2


def read_at(descriptor: int, into: memoryview, offset: int) -> None:
    """Fill all of `into`."""
    while into:
        if not (count := os.preadv(descriptor, [into], offset)):
            raise OSError(errno.EIO, "a file was cut short")
        into, offset = into[count:], offset + count


def write_at(descriptor: int, data: memoryview, offset: int) -> None:
    while data:
        count = os.pwrite(descriptor, data, offset)
        data, offset = data[count:], offset + count


def chunks(descriptor: int) -> Iterator[memoryview]:
    """The whole file. Each chunk overwrites the one before."""
    chunk, offset = memoryview(bytearray(_CHUNK_BYTES)), 0
    while count := os.preadv(descriptor, [chunk], offset):
        yield chunk[:count]
        offset += count


def prefetch(descriptor: int, offset: int, size: int) -> None:
    if size and WILL_NEED is not None:  # a size of 0 would mean the rest of the file
        os.posix_fadvise(descriptor, offset, size, WILL_NEED)


def reserve(descriptor: int, size: int) -> None:
    """Have the disk set room aside, so that no later write finds it full."""
    os.posix_fallocate(descriptor, 0, size)


def touch(descriptor: int) -> None:
    """Set the mtime, where that is allowed, by a finer clock than the file system's own."""
    with suppress(OSError):
        set_mtime(descriptor, time.time_ns())


def set_mtime(descriptor: int, nanoseconds: int) -> None:
    os.utime(descriptor, ns=(nanoseconds, nanoseconds))


def start_writing_back(descriptor: int) -> None:
    """Set the disk to work on the file's changes without waiting, so that a later fsync has less to do."""
    if start := getattr(LIBC, "sync_file_range", None):  # only a hint, and only on Linux
        start(descriptor, c_int64(0), c_int64(0), _SYNC_FILE_RANGE_WRITE)


def write_back(descriptor: int) -> bool:
    """Sees to it that the file's next change moves its times, and returns whether it could.

    A write through a mapping moves them only if it faults, and it faults only on a clean page. Asking for
    the file's extents cleans all its pages. Unlike fsync, it fails where that proves nothing: on tmpfs, whose
    pages are never clean, and on NFS and FUSE, whose times come from elsewhere.
    """
    request = struct.pack("=QQIIII", 0, 1, _FIEMAP_FLAG_SYNC, 0, 0, 0)  # counts the first byte's extents
    try:
        fcntl.ioctl(descriptor, _FS_IOC_FIEMAP, request)
    except OSError:
        return False
    return True

"""Files with no name, of which nothing is left however the process ends."""

import ctypes
import errno
import os
import sys
import tempfile
from io import FileIO
from pathlib import Path

from stolon.system.native import files as native

SPARE_FOLDERS = (None, "/var/tmp")  # the temporary folder, which is often memory, and one that seldom is
_MEMORY_FILE_SYSTEMS = (0x01021994, 0x858458F6)  # tmpfs and ramfs
_CLOSE_ON_EXEC = 1


def on_disk(folder: Path | None = None) -> FileIO | None:
    """In the cache's `folder` if it can be. None if no disk can be written, as in a read-only container."""
    for candidate in (folder, *SPARE_FOLDERS) if folder else SPARE_FOLDERS:
        try:
            file = native.nameless_file(candidate or tempfile.gettempdir())
            if isinstance(candidate, Path) or not _is_memory(file.fileno()):
                return file
            file.close()
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
    return None


def in_memory() -> FileIO:
    """The system cannot take its pages back, so a memory limit has to count them."""
    if sys.platform != "linux":
        raise OSError(errno.EROFS, "no folder can be written")
    from stolon.system.posix.libc import LIBC

    # A Python that was built for old systems, as conda's is, has no `os.memfd_create`.
    if (descriptor := LIBC.memfd_create(b"stolon", _CLOSE_ON_EXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return FileIO(descriptor, "r+")


def _is_memory(descriptor: int) -> bool:
    if sys.platform != "linux":
        return False
    from stolon.system.posix.libc import LIBC

    status = (ctypes.c_ulong * 32)()  # a `struct statfs`, which begins with the type
    return not LIBC.fstatfs(descriptor, status) and status[0] in _MEMORY_FILE_SYSTEMS

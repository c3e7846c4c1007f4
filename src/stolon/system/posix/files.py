"""Files on Linux and macOS."""

import errno
import fcntl
import os
import stat
import struct
import sys
import tempfile
from io import FileIO
from pathlib import Path

_FS_IOC_FIEMAP, _FIEMAP_FLAG_SYNC = 0xC020660B, 1

write_some = os.pwrite
grow_sparsely = os.ftruncate
remove = os.unlink
replace = os.replace


def open_file(path: Path, mode: str = "r") -> FileIO:
    """It can be replaced or removed while it is open. A new one is private."""
    return FileIO(path, mode, opener=lambda name, flags: os.open(name, flags, 0o600))


def nameless_file(folder: Path | str) -> FileIO:
    with tempfile.TemporaryFile(dir=folder) as file:
        return FileIO(os.dup(file.fileno()), "r+")


def lock(descriptor: int, shared: bool, wait: bool) -> None:
    fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))


def unlock(descriptor: int) -> None:
    fcntl.flock(descriptor, fcntl.LOCK_UN)


def read_some(descriptor: int, into: memoryview, offset: int) -> int:
    return os.preadv(descriptor, [into[: 1 << 30]], offset)  # macOS refuses 2 GiB


def set_mtime(descriptor: int, nanoseconds: int) -> None:
    os.utime(descriptor, ns=(nanoseconds, nanoseconds))


def reserve(descriptor: int, size: int) -> None:
    """Have the disk set room aside, so that no later write finds it full. macOS only sets the size."""
    if sys.platform == "linux":
        os.posix_fallocate(descriptor, 0, size)
    else:
        os.ftruncate(descriptor, size)


def flush(descriptor: int) -> None:
    try:
        if sys.platform == "darwin":  # whose fsync leaves the data in the drive's cache
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        else:
            os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOTTY):  # some file systems cannot
            raise
        if sys.platform == "darwin":
            os.fsync(descriptor)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        flush(descriptor)
    finally:
        os.close(descriptor)


def write_back(descriptor: int) -> bool:
    """Sees to it that the file's next change moves its times, and returns whether it could.

    A write through a mapping moves them only if it faults, and it faults only on a clean page. Asking for
    the file's extents cleans all its pages. Unlike fsync, it fails where that proves nothing: on tmpfs, whose
    pages are never clean, and on NFS and FUSE, whose times come from elsewhere.
    """
    if sys.platform != "linux":
        return False
    request = struct.pack("=QQIIII", 0, 1, _FIEMAP_FLAG_SYNC, 0, 0, 0)  # counts the first byte's extents
    try:
        fcntl.ioctl(descriptor, _FS_IOC_FIEMAP, request)
    except OSError:
        return False
    return True


def others_can_write(file: Path | int) -> bool:
    """Whether anyone but this user and root can change a file, given by its path or descriptor."""
    status = os.fstat(file) if isinstance(file, int) else file.stat()
    exposed = (
        status.st_uid not in (0, os.geteuid())
        or status.st_mode & stat.S_IWOTH
        or (status.st_mode & stat.S_IWGRP and not _has_private_group(status))
    )
    return bool(exposed) and not os.statvfs(file).f_flag & os.ST_RDONLY


def _has_private_group(status: os.stat_result) -> bool:
    # Many systems give each user a group of one and a umask of 002, so a plain `mkdir` is group-writable.
    import grp
    import pwd

    try:
        owner, group = pwd.getpwuid(status.st_uid), grp.getgrgid(status.st_gid)
    except KeyError:
        return False
    return group.gr_name == owner.pw_name and set(group.gr_mem) <= {owner.pw_name}

"""Files on Windows, made to behave as they do elsewhere: one that is open can be replaced or removed."""

import ctypes
import errno
import os
from contextlib import suppress
from ctypes import byref, c_int64, c_uint32, c_uint64
from io import FileIO
from msvcrt import get_osfhandle, open_osfhandle
from pathlib import Path

import numpy as np

from stolon.system.windows.api import attempt, call, last_error, obtain
from stolon.system.windows.security import others_can_write as others_can_write

_GENERIC_READ, _GENERIC_WRITE, _FILE_WRITE_ATTRIBUTES = 1 << 31, 1 << 30, 0x100
_SHARE_ALL = 7  # reading, writing and deleting
_CREATE_NEW, _OPEN_EXISTING, _OPEN_ALWAYS = 1, 3, 4
_FILE_FLAG_DELETE_ON_CLOSE = 0x04000000
_LOCKFILE_FAIL_IMMEDIATELY, _LOCKFILE_EXCLUSIVE_LOCK = 1, 2
_ERROR_LOCK_VIOLATION, _ERROR_HANDLE_EOF = 33, 38
_FSCTL_SET_SPARSE, _FILE_END_OF_FILE_INFO = 0x900C4, 6
_LOCKED_BYTE = 1 << 62  # locks here keep others from the bytes that they cover, so it lies beyond them all
_MOST_MOVED_BYTES = 1 << 30
_NANOSECONDS_FROM_1601 = 11_644_473_600 * 10**9  # to 1970

flush = os.fsync


def open_file(path: Path, mode: str = "r") -> FileIO:
    return _open(path, mode, 0)


def nameless_file(folder: Path | str) -> FileIO:
    """It has a name, until its last handle closes. `tempfile` would try for ever if the folder refused it."""
    return _open(Path(folder, f"stolon-{os.urandom(16).hex()}"), "x+", _FILE_FLAG_DELETE_ON_CLOSE)


def remove(path: Path) -> None:
    """An open file may keep its name until it is closed, so the name is taken from it first."""
    _delete(_moved_aside(path))


def replace(source: Path, target: Path) -> None:
    try:
        source.replace(target)
    except PermissionError:  # the target is open. It can still be renamed, if whoever has it allows that
        if not target.is_file():
            raise
        aside = _moved_aside(target)
        try:
            source.replace(target)
        except OSError:
            aside.rename(target)
            raise
        _delete(aside)


def lock(descriptor: int, shared: bool, wait: bool) -> None:
    flags = (0 if shared else _LOCKFILE_EXCLUSIVE_LOCK) | (0 if wait else _LOCKFILE_FAIL_IMMEDIATELY)
    if not attempt("LockFileEx", get_osfhandle(descriptor), flags, 0, 1, 0, _at(_LOCKED_BYTE)):
        error = last_error()
        is_taken = error.winerror == _ERROR_LOCK_VIOLATION
        raise BlockingIOError(errno.EAGAIN, error.strerror) if is_taken else error


def unlock(descriptor: int) -> None:
    call("UnlockFileEx", get_osfhandle(descriptor), 0, 1, 0, _at(_LOCKED_BYTE))


def read_some(descriptor: int, into: memoryview, offset: int) -> int:
    return _move("ReadFile", descriptor, into, offset)


def write_some(descriptor: int, data: memoryview, offset: int) -> int:
    return _move("WriteFile", descriptor, data, offset)


def set_mtime(descriptor: int, nanoseconds: int) -> None:
    time = byref(c_int64((nanoseconds + _NANOSECONDS_FROM_1601) // 100))
    handle = obtain("ReOpenFile", get_osfhandle(descriptor), _FILE_WRITE_ATTRIBUTES, _SHARE_ALL, 0)
    try:
        call("SetFileTime", handle, None, time, time)
    finally:
        call("CloseHandle", handle)


def reserve(descriptor: int, size: int) -> None:
    """`os.ftruncate` would write all the zeros."""
    end = byref(c_int64(size))
    call("SetFileInformationByHandle", get_osfhandle(descriptor), _FILE_END_OF_FILE_INFO, end, 8)


def grow_sparsely(descriptor: int, size: int) -> None:
    handle = get_osfhandle(descriptor)
    attempt("DeviceIoControl", handle, _FSCTL_SET_SPARSE, None, 0, None, 0, byref(c_uint32()), None)
    reserve(descriptor, size)


def sync(path: Path) -> None:
    """A folder's changes are in the file system's journal, and only a writer may flush a file."""
    if not path.is_dir():
        with suppress(PermissionError), open_file(path, "r+") as file:
            flush(file.fileno())


def write_back(descriptor: int) -> bool:
    """A write through a mapping need never move a file's times."""
    return False


def _open(path: Path, mode: str, flags: int) -> FileIO:
    """Python's own way would not share the right to delete."""
    if "\0" in str(path):
        raise ValueError("embedded null character")
    access = _GENERIC_READ | (0 if mode == "r" else _GENERIC_WRITE)
    disposition = {"r": _OPEN_EXISTING, "x": _CREATE_NEW, "a": _OPEN_ALWAYS}[mode[0]]

    def opener(name: str, _: int) -> int:
        handle = obtain("CreateFileW", name, access, _SHARE_ALL, None, disposition, flags, None)
        return open_osfhandle(handle, os.O_NOINHERIT)

    if path.is_dir():  # which Windows reports as a want of permission
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
    return FileIO(str(path), mode, opener=opener)


def _moved_aside(path: Path) -> Path:
    """To a name that the cache takes for litter, since a mapped file may refuse to go."""
    return path.rename(path.with_name(f"{os.urandom(16).hex()}.stolon-partial"))


def _delete(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def _move(function: str, descriptor: int, memory: memoryview, offset: int) -> int:
    address, moved = np.frombuffer(memory, np.uint8).ctypes.data, c_uint32()
    size = min(memory.nbytes, _MOST_MOVED_BYTES)
    succeeded = attempt(function, get_osfhandle(descriptor), address, size, byref(moved), _at(offset))
    if not succeeded and ctypes.get_last_error() != _ERROR_HANDLE_EOF:
        raise last_error()
    return moved.value


def _at(offset: int) -> ctypes.Array[c_uint64]:
    """An `OVERLAPPED`."""
    return (c_uint64 * 4)(0, 0, offset, 0)

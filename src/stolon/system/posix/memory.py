"""Virtual memory on Linux and macOS."""

import ctypes
import mmap
import os
import sys
from contextlib import suppress
from ctypes import c_int, c_int64, c_size_t, c_void_p
from functools import cache
from pathlib import Path

from stolon.system.posix.libc import LIBC

_MAP_FIXED = 0x10
_FRESH = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS

_mmap = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_size_t, c_int, c_int, c_int, c_int64, use_errno=True)(
    ("mmap", LIBC)
)


def map_fresh(size: int) -> int:
    return _map(None, size, *_FRESH, -1)


def map_file(descriptor: int, size: int) -> int:
    return _map(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor)


def map_to_write(descriptor: int, offset: int, size: int) -> int:
    return _map(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, descriptor, offset)


def unmap_fresh(address: int, size: int) -> None:
    LIBC.munmap(c_void_p(address), c_size_t(size))


unmap_file = unmap_fresh


def prefer_huge_pages(address: int, size: int, are_wanted: bool) -> None:
    if sys.platform == "linux":
        with suppress(AttributeError):  # this Python was built without them
            _advise(address, size, mmap.MADV_HUGEPAGE if are_wanted else mmap.MADV_NOHUGEPAGE)


def discard(address: int, size: int) -> None:
    """Fresh pages only. They return, zeroed, when they are next touched."""
    if sys.platform == "linux":
        _advise(address, size, mmap.MADV_DONTNEED)
    else:  # there that advice keeps the contents, and so the memory
        _map(address, size, _FRESH[0], _FRESH[1] | _MAP_FIXED, -1)


def page_out(address: int, size: int) -> None:
    """A file's pages only. It does nothing if the process has locked its memory."""
    _advise(address, size, mmap.MADV_DONTNEED)


def trim_heap() -> None:
    if trim := getattr(LIBC, "malloc_trim", None):  # glibc keeps freed memory resident
        trim(0)


@cache
def code_of(library: str) -> list[tuple[int, int]]:
    """The address and size of each of its executable parts. macOS does not count those against a process."""
    maps = Path("/proc/self/maps")
    mappings = (line.split() for line in maps.read_bytes().splitlines()) if maps.exists() else ()
    spans = (
        [int(address, 16) for address in span.split(b"-")]
        for span, access, *_, file in mappings
        if access == b"r-xp" and file.endswith(f"/lib{library}.so".encode())
    )
    return [(start, end - start) for start, end in spans]


def _map(
    address: int | None, size: int, protection: int, flags: int, descriptor: int, offset: int = 0
) -> int:
    start: int = _mmap(address, size, protection, flags, descriptor, offset)
    if start == c_void_p(-1).value:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return start


def _advise(address: int, size: int, advice: int) -> None:
    LIBC.madvise(c_void_p(address), c_size_t(size), advice)

"""Virtual memory: mappings, and which of their pages stay resident."""

import ctypes
import mmap
import os
from contextlib import suppress
from ctypes import c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import Self

from stolon.system.finalisers import finalise
from stolon.system.libc import LIBC

PAGE = mmap.PAGESIZE
HUGE_PAGE = 2 << 20


class Pages:
    """An allocator of the operating system's memory. A page costs nothing until it is touched."""

    def __init__(self) -> None:
        self._mappings: dict[int, tuple[mmap.mmap, int]] = {}

    def allocate(self, nbytes: int, alignment: int) -> int:
        slack = HUGE_PAGE if nbytes >= HUGE_PAGE else 0
        try:
            mapping = mmap.mmap(-1, nbytes + slack, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except (OSError, OverflowError) as error:
            raise MemoryError from error
        start = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
        address = start + -start % (slack or 1)
        if slack:
            with suppress(AttributeError, OSError):  # only a hint, and only on Linux
                mapping.madvise(mmap.MADV_NOHUGEPAGE)  # a huge page at the end would pass what was asked for
                mapping.madvise(mmap.MADV_HUGEPAGE, address - start, nbytes - nbytes % HUGE_PAGE)
        self._mappings[address] = mapping, start
        return address

    def free(self, address: int) -> None:
        self._mappings.pop(address)[0].close()

    def release(self, region: int, address: int, nbytes: int) -> None:
        """Give whole pages of a region back. They return, zeroed, when they are next touched."""
        mapping, start = self._mappings[region]
        mapping.madvise(mmap.MADV_DONTNEED, address - start, nbytes)


class FileMapping(mmap.mmap):
    """A whole file, to read. Its pages can be dropped at any time: they come back from the file."""

    def __new__(cls, descriptor: int) -> Self:
        return super().__new__(cls, descriptor, 0, access=mmap.ACCESS_READ)

    def page_out(self, start: int, end: int) -> None:
        """Those bytes and their neighbours, which a fault maps too, up to a huge page away."""
        start = max(0, start - HUGE_PAGE) // PAGE * PAGE
        with suppress(OSError):  # which it is if the process has locked its memory
            self.madvise(mmap.MADV_DONTNEED, start, end + HUGE_PAGE - start)


class BareMapping:
    """A whole file, to read. Python's own `mmap` would hold a second descriptor, and not lend it out."""

    def __init__(self, descriptor: int) -> None:
        self.size, LIBC.mmap.restype = os.fstat(descriptor).st_size, c_void_p
        size = c_size_t(self.size)
        self.address: int = LIBC.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, c_size_t(0))
        if self.address == c_void_p(-1).value:
            raise OSError(code := ctypes.get_errno(), os.strerror(code))
        finalise(self, LIBC.munmap, c_void_p(self.address), size, at_exit=False)


def trim_heap() -> None:
    if trim := getattr(LIBC, "malloc_trim", None):  # glibc keeps freed memory resident
        trim(0)


def page_out_code(library: str) -> None:
    """Code is never written, so its pages simply come back from the file if the library is used again."""
    for start, end in _code_of(library):
        LIBC.madvise(c_void_p(start), c_size_t(end - start), mmap.MADV_DONTNEED)


@cache
def _code_of(library: str) -> list[list[int]]:
    maps = Path("/proc/self/maps")
    mappings = (line.split() for line in maps.read_bytes().splitlines()) if maps.exists() else ()
    return [
        [int(address, 16) for address in span.split(b"-")]
        for span, access, *_, file in mappings
        if access == b"r-xp" and file.endswith(f"/lib{library}.so".encode())
    ]

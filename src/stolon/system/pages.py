"""Virtual memory: mappings, and which of their pages stay resident."""

import mmap
import os
import sys
from typing import Self

import numpy as np

from stolon.system.finalisers import finalise
from stolon.system.native import memory as native

PAGE = mmap.PAGESIZE  # 16 KiB on Apple's processors
HUGE_PAGE = 2 << 20
MAPPINGS_PIN_FILES = sys.platform == "win32"  # nobody can shorten or overwrite a file while it is mapped
CAN_SHARE_PAGES = sys.platform == "linux"  # through `posix/shared_files.py`

trim_heap = native.trim_heap


class Pages:
    """An allocator of the operating system's memory. A page costs nothing until it is touched."""

    def __init__(self) -> None:
        self._mappings: dict[int, tuple[int, int]] = {}
        finalise(self, _unmap_all, self._mappings, at_exit=False)

    def allocate(self, nbytes: int, alignment: int) -> int:
        slack = HUGE_PAGE if nbytes >= HUGE_PAGE else 0
        if (size := nbytes + slack) > sys.maxsize:
            raise MemoryError
        try:
            start = native.map_fresh(size)
        except OSError as error:
            raise MemoryError from error
        address = start + -start % (slack or 1)
        self._mappings[address] = start, size
        if slack:
            native.prefer_huge_pages(start, size, False)  # one at the end would pass what was asked for
            native.prefer_huge_pages(address, nbytes - nbytes % HUGE_PAGE, True)
        return address

    def free(self, address: int) -> None:
        native.unmap_fresh(*self._mappings.pop(address))

    def release(self, address: int, nbytes: int) -> None:
        """Give whole pages back. They return, zeroed, when they are next touched."""
        native.discard(address, nbytes)


def _unmap_all(mappings: dict[int, tuple[int, int]]) -> None:
    for mapping in mappings.values():
        native.unmap_fresh(*mapping)


def pinnable_pages(nbytes: int) -> np.ndarray:
    """A fork does not make them copy-on-write, which would part them from a card that has pinned them."""
    return np.frombuffer(mmap.mmap(-1, nbytes), np.uint8)


class FileMapping(mmap.mmap):
    """A whole file, to read. Its pages can be dropped at any time: they come back from the file."""

    def __new__(cls, descriptor: int) -> Self:
        return super().__new__(cls, descriptor, 0, access=mmap.ACCESS_READ)

    def page_out(self, low: int, high: int) -> None:
        """The bytes between two addresses, and their neighbours up to a huge page, which a fault maps too."""
        origin = np.frombuffer(self, np.uint8).ctypes.data
        start = max(origin, low - HUGE_PAGE) // PAGE * PAGE
        native.page_out(start, min(high + HUGE_PAGE, origin + len(self)) - start)


class BareMapping:
    """A whole file, to read. Python's own `mmap` would hold a second descriptor, and not lend it out."""

    def __init__(self, descriptor: int) -> None:
        self.size = os.fstat(descriptor).st_size
        self.address = native.map_file(descriptor, self.size)
        finalise(self, native.unmap_file, self.address, self.size, at_exit=False)


def page_out_code(library: str) -> None:
    """Code is never written, so its pages simply come back from the file if the library is used again."""
    for part in native.code_of(library):
        native.page_out(*part)

"""Where a pool gets its regions."""

import ctypes
import mmap
from contextlib import suppress
from typing import Protocol

from stolon.memory.planner import aligned

HUGE_PAGE = 2 << 20


class Allocator(Protocol):
    def allocate(self, nbytes: int, alignment: int, /) -> int:
        """The address of that many bytes. Raising `MemoryError` or returning 0 refuses them."""

    def free(self, address: int, /) -> None: ...


class Pages:
    """The operating system's memory. A page costs nothing until it is touched."""

    def __init__(self) -> None:
        self._mappings: dict[int, tuple[mmap.mmap, int]] = {}

    def allocate(self, nbytes: int, alignment: int) -> int:
        slack = HUGE_PAGE if nbytes >= HUGE_PAGE else 0
        try:
            mapping = mmap.mmap(-1, nbytes + slack, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except (OSError, OverflowError) as error:
            raise MemoryError from error
        start = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
        address = aligned(start, slack or 1)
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

"""The memory that runs work in. Each run in flight has a workspace to itself."""

import ctypes
import mmap
from contextlib import suppress

from stolon.memory.planner import aligned

HUGE_PAGE = 2 << 20


class Workspace:
    def __init__(self, size: int) -> None:
        self.size = size
        try:
            self._pages = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except OSError as error:
            raise MemoryError(f"cannot reserve a workspace of {size:,} bytes") from error
        self.address = aligned(ctypes.addressof(ctypes.c_char.from_buffer(self._pages)), HUGE_PAGE)
        with suppress(AttributeError, OSError):  # only a hint, and only on Linux
            self._pages.madvise(mmap.MADV_HUGEPAGE if size > HUGE_PAGE else mmap.MADV_NORMAL)


class Workspaces:
    """Needs no lock, since `pop` and `append` are atomic; so a fork cannot catch it holding one."""

    def __init__(self) -> None:
        self._idle: list[Workspace] = []

    def take(self, size: int) -> Workspace:
        with suppress(IndexError):
            if (workspace := self._idle.pop()).size >= size:
                return workspace
        return Workspace(aligned(2 * size, HUGE_PAGE))  # pages cost nothing until they are touched

    def give_back(self, workspace: Workspace) -> None:
        self._idle.append(workspace)

    def clear(self) -> None:
        self._idle.clear()

"""Where the pages of key-value caches lie, and how a program is told of them."""

from dataclasses import dataclass
from typing import Any

from stolon.core.dtypes import I64, U8, Array
from stolon.core.errors import MemoryLimitError
from stolon.memory.arrays import Lease
from stolon.memory.pool import paged
from stolon.runtime.executor.resources import SharedResources
from stolon.system.finalisers import finalise

OWNER = "a key-value cache"


@dataclass(eq=False)
class Page:
    """It is free once nobody refers to it."""

    place: int  # what the table of pages has for it
    memory: object = None


class HostPages:
    """Each page is a block of the pool, and the table has their addresses."""

    def __init__(self, shared: SharedResources, page_bytes: int) -> None:
        self._shared, self._page_bytes = shared, page_bytes

    def new(self, copy_of: Page | None = None) -> Page:
        page = self._allocate()
        if copy_of:
            self._bytes(page)[...] = self._bytes(copy_of)
        return page

    def feed(self, table: Array) -> Any:
        return table

    def _allocate(self) -> Page:
        pool, limit = self._shared.pool, self._shared.limit
        lease = Lease(pool, pool.allocate(self._page_bytes, OWNER))
        lease.claim = limit and limit.budget.keep(paged(self._page_bytes))
        return Page(lease.block.address, lease)

    def _bytes(self, page: Page) -> Any:
        assert isinstance(page.memory, Lease)
        return page.memory.array(U8, [self._page_bytes])


class GpuPages(HostPages):
    """The pages and then the table lie in one array, which doubles when it is full. It never shrinks."""

    def __init__(self, shared: SharedResources, page_bytes: int) -> None:
        super().__init__(shared, page_bytes)
        self._array, self._end = self._empty(0), 0  # of the pages
        self._free: list[int] = []

    def feed(self, table: Array) -> Any:
        """The kernels find a page by its distance from the table."""
        self._reserve(self._end + table.nbytes)
        on_device = self._array[self._end : self._end + table.nbytes].view(I64).reshape(table.shape)
        on_device[...] = table - self._end
        return on_device

    def _allocate(self) -> Page:
        if not self._free:
            self._reserve(self._end + self._page_bytes)
            self._free.append(self._end)
            self._end += self._page_bytes
        page = Page(self._free.pop())
        finalise(page, self._free.append, page.place, at_exit=False)
        return page

    def _bytes(self, page: Page) -> Any:
        return self._array[page.place : page.place + self._page_bytes]

    def _reserve(self, nbytes: int) -> None:
        if nbytes > self._array.nbytes:
            try:
                larger = self._empty(2 * nbytes)
            except MemoryLimitError:
                larger = self._empty(nbytes)
            larger[: self._end][...] = self._array[: self._end]
            self._array = larger

    def _empty(self, nbytes: int) -> Any:
        device = self._shared.device
        return device.empty(self._shared.pool_on(device), [nbytes], U8, OWNER, persistent=True)

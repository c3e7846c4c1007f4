"""The memory that a pool has from its allocator, and which parts are free. The pool does the locking."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

from stolon.core.errors import DeviceError
from stolon.memory.free_list import FreeList, Span
from stolon.memory.planner import ALIGNMENT, aligned
from stolon.system.pages import HUGE_PAGE, PAGE, Pages

MOST_IDLE_REGIONS = 32


class Allocator(Protocol):
    def allocate(self, nbytes: int, alignment: int, /) -> int:
        """The address of that many bytes. Raising `MemoryError` or returning 0 refuses them."""

    def free(self, address: int, /) -> None: ...


@dataclass
class _Region:
    size: int
    free: FreeList
    released: list[tuple[int, int]]  # ranges of addresses


class Regions:
    """Persistent spans have regions of their own, so that what lives long cannot keep what comes and goes
    from merging. A region for the others is `headroom` times what was asked for, if that can be had.
    """

    def __init__(self, allocator: Allocator, headroom: float) -> None:
        self._allocator, self._headroom = allocator, headroom
        self._by_address: dict[int, _Region] = {}
        self._common, self._persistent = FreeList(), FreeList()
        self.reserved = 0
        self.last_refusal = ""  # in the allocator's words

    @property
    def released(self) -> int:
        return sum(last - first for region in self._by_address.values() for first, last in region.released)

    def take_best_fit(self, nbytes: int, persistent: bool) -> Span | None:
        """From a new region if need be. None if the allocator refuses that."""
        if span := self._free_list(persistent).remove_best_fit(nbytes):
            return self._touched(span)
        self.drop_idle()  # or growing shapes would pile up regions that were too small
        is_roomy = not persistent and self._headroom > 1
        roomy = aligned(int(self._headroom * nbytes), HUGE_PAGE) if is_roomy else nbytes
        return self.take_new(nbytes, persistent, roomy, nbytes)

    def take_idle(self, nbytes: int, persistent: bool, region_size: int) -> Span | None:
        """The start of an unused region of just that size."""
        free = self._free_list(persistent)
        idle = self._idle(free)
        if span := next((span for span in idle if span.size == region_size), None):
            free.remove(span)
            self.give_back(span, keep=[(0, nbytes)])
            return self._touched(span._replace(size=nbytes))
        if len(idle) > MOST_IDLE_REGIONS:
            self.drop_idle()
        return None

    def take_new(self, nbytes: int, persistent: bool, *region_sizes: int) -> Span | None:
        """The start of a new region, of the first of those sizes that can be had."""
        for size in dict.fromkeys(region_sizes):
            try:
                address = self._allocator.allocate(size, ALIGNMENT)
            except MemoryError as error:
                self.last_refusal = str(error)
                continue
            if not address:
                continue
            if address % ALIGNMENT:
                self._allocator.free(address)
                raise DeviceError(f"the allocator's address {address:#x} is not aligned to {ALIGNMENT} bytes")
            self._by_address[address] = _Region(size, self._free_list(persistent), [])
            self.reserved += size
            self.give_back(Span(size, address, address), keep=[(0, nbytes)])
            return Span(nbytes, address, address)
        return None

    def give_back(self, span: Span, keep: Sequence[tuple[int, int]]) -> None:
        """All but the parts in `keep`, which are ascending (offset, size)."""
        position, free = 0, self._by_address[span.region].free
        for offset, size in (*keep, (span.size, 0)):
            if offset > position:
                free.add(Span(offset - position, span.address + position, span.region))
            position = offset + size

    def drop_idle(self) -> None:
        for free in (self._common, self._persistent):
            for span in self._idle(free):
                free.remove(span)
                self.reserved -= self._by_address.pop(span.region).size
                self._allocator.free(span.region)

    def trim(self) -> None:
        """Give whole regions back to the allocator, and other whole pages to the system."""
        self.drop_idle()
        if not isinstance(self._allocator, Pages):
            return
        for region in self._by_address.values():
            region.released = []
        for size, address, region_address in (*self._common, *self._persistent):
            first, last = aligned(address, PAGE), _page_of(address + size)
            if first < last:
                self._allocator.release(first, last - first)
                self._by_address[region_address].released.append((first, last))

    def rebuild(self, taken: Collection[Span]) -> None:
        """Everything else is free."""
        self._common.clear()
        self._persistent.clear()
        for address, region in self._by_address.items():
            parts = sorted((x.address - address, x.size) for x in taken if x.region == address)
            self.give_back(Span(region.size, address, address), parts)
        self.reserved = sum(region.size for region in self._by_address.values())

    def _free_list(self, persistent: bool) -> FreeList:
        return self._persistent if persistent else self._common

    def _idle(self, free: FreeList) -> list[Span]:
        return [span for span in free if span.size == self._by_address[span.region].size]

    def _touched(self, span: Span) -> Span:
        """Its pages no longer count as released."""
        region = self._by_address[span.region]
        first, last = _page_of(span.address), aligned(span.address + span.size, PAGE)
        cut = (part for a, b in region.released for part in ((a, min(b, first)), (max(a, last), b)))
        region.released = [(a, b) for a, b in cut if a < b]
        return span


def _page_of(address: int) -> int:
    return address - address % PAGE

"""Unused ranges of addresses, found by best fit and merged with their neighbours."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from typing import NamedTuple


class Span(NamedTuple):
    """Spans of different regions never merge, even where the regions happen to touch."""

    size: int
    address: int
    region: int


class FreeList:
    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._by_size: list[Span] = []
        self._by_start: dict[tuple[int, int], Span] = {}
        self._by_end: dict[tuple[int, int], Span] = {}

    def __iter__(self) -> Iterator[Span]:
        return iter(list(self._by_size))

    def add(self, span: Span) -> None:
        size, address, region = span
        if after := self._by_start.get((region, address + size)):
            self.remove(after)
            size += after.size
        if before := self._by_end.get((region, address)):
            self.remove(before)
            size, address = size + before.size, before.address
        merged = Span(size, address, region)
        self._by_start[region, address] = self._by_end[region, address + size] = merged
        insort(self._by_size, merged)

    def remove_best_fit(self, size: int) -> Span | None:
        """The start of the smallest span that is large enough."""
        index = bisect_left(self._by_size, (size,))
        if index == len(self._by_size):
            return None
        span = self._by_size[index]
        self.remove(span)
        if span.size > size:
            self.add(Span(span.size - size, span.address + size, span.region))
        return span._replace(size=size)

    def remove(self, span: Span) -> None:
        del self._by_size[bisect_left(self._by_size, span)]
        del self._by_start[span.region, span.address], self._by_end[span.region, span.address + span.size]

"""Ways to give buffers offsets in one pass. A buffer's rivals are those that are alive together with it."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Sequence
from heapq import heappop, heapreplace

Rivals = Sequence[Sequence[int]]


def into_gaps(order: Sequence[int], rivals: Rivals, sizes: Sequence[int]) -> list[int]:
    """Each in `order` goes into the lowest gap that its rivals leave."""
    offsets = [-1] * len(sizes)
    for buffer in order:
        size, offset = sizes[buffer], 0
        for start, length in sorted([(offsets[r], sizes[r]) for r in rivals[buffer] if offsets[r] >= 0]):
            if start - offset >= size:
                break
            if start + length > offset:
                offset = start + length
        offsets[buffer] = offset
    return offsets


def from_the_floor(order: Sequence[int], rivals: Rivals, sizes: Sequence[int]) -> list[int]:
    """The buffer that can lie lowest, on top of its rivals so far, goes next. `order` breaks the ties."""
    offsets, floors = [0] * len(sizes), [0] * len(sizes)
    waiting = [(0, rank, buffer) for rank, buffer in enumerate(order)]
    while waiting:
        floor, rank, buffer = waiting[0]
        if floors[buffer] > floor:
            heapreplace(waiting, (floors[buffer], rank, buffer))
            continue
        heappop(waiting)
        offsets[buffer], top = floor, floor + sizes[buffer]
        for rival in rivals[buffer]:
            if floors[rival] < top:
                floors[rival] = top
    return offsets


def in_turn(events: Iterable[tuple[int, bool]], sizes: Sequence[int]) -> list[int]:
    """As an allocator would, which needs no rivals. An event is a buffer, and whether it is being born."""
    offsets, arena = [0] * len(sizes), _Arena()
    for buffer, is_born in events:
        if sizes[buffer] and is_born:
            offsets[buffer] = arena.allocate(sizes[buffer])
        elif sizes[buffer]:
            arena.free(offsets[buffer], offsets[buffer] + sizes[buffer])
    return offsets


class _Arena:
    """Hands out the smallest gap that fits, or grows. With a `FreeList`, a plan would take twice as long."""

    def __init__(self) -> None:
        self.height = 0
        self._by_size: list[tuple[int, int]] = []
        self._ends: dict[int, int] = {}  # of the gaps, by their starts
        self._starts: dict[int, int] = {}

    def allocate(self, size: int) -> int:
        fit = bisect_left(self._by_size, (size, 0))
        start = (
            self._by_size[fit][1] if fit < len(self._by_size) else self._starts.get(self.height, self.height)
        )
        if start + size < (end := self._claim(start)):
            self.free(start + size, end)
        self.height = max(self.height, start + size)
        return start

    def free(self, start: int, end: int) -> None:
        start, end = self._starts.get(start, start), self._claim(end)
        self._claim(start)
        self._ends[start], self._starts[end] = end, start
        insort(self._by_size, (end - start, start))

    def _claim(self, start: int) -> int:
        """Remove the gap that begins at `start`, if any, and return its end."""
        end = self._ends.pop(start, start)
        if end != start:
            del self._starts[end], self._by_size[bisect_left(self._by_size, (end - start, start))]
        return end

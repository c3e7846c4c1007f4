"""Places buffers in one arena, so that those which are alive together never overlap."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from heapq import heappop, heappush
from itertools import accumulate

ALIGNMENT = 64
MOST_RIVALS = 128  # alive at once, on average. The tighter plan takes time in proportion to that


class Planner:
    """Made once for the lifetimes, inclusive ranges of steps, and then asked about many sets of sizes."""

    def __init__(self, lifetimes: Sequence[tuple[int, int]]) -> None:
        self._lifetimes = lifetimes
        self._rivals: list[list[int]] = [[] for _ in lifetimes]
        self._by_birth = sorted(range(len(lifetimes)), key=lifetimes.__getitem__)
        deaths = sorted(last for _, last in lifetimes)
        pairs = sum(i - bisect_left(deaths, lifetimes[buffer][0]) for i, buffer in enumerate(self._by_birth))
        self._is_crowded = pairs > MOST_RIVALS * len(lifetimes)
        alive: list[int] = []
        for buffer in () if self._is_crowded else self._by_birth:
            alive = [other for other in alive if lifetimes[other][1] >= lifetimes[buffer][0]]
            for other in alive:
                self._rivals[other].append(buffer)
            self._rivals[buffer] += alive
            alive.append(buffer)

    def place(self, sizes: Sequence[int]) -> tuple[list[int], int]:
        """An offset for each buffer, and the arena's size."""
        return self._place_in_turn(sizes) if self._is_crowded else self._place_largest_first(sizes)

    def _place_in_turn(self, sizes: Sequence[int]) -> tuple[list[int], int]:
        offsets, arena = [0] * len(sizes), _Arena()
        alive: list[tuple[int, int]] = []
        for buffer in filter(sizes.__getitem__, self._by_birth):
            first, last = self._lifetimes[buffer]
            while alive and alive[0][0] < first:
                _, dead = heappop(alive)
                arena.free(offsets[dead], offsets[dead] + sizes[dead])
            offsets[buffer] = arena.take(sizes[buffer])
            heappush(alive, (last, buffer))
        return offsets, arena.height

    def _place_largest_first(self, sizes: Sequence[int]) -> tuple[list[int], int]:
        """Each goes into the lowest gap that its rivals leave."""
        offsets, height = [-1] * len(sizes), 0
        for buffer in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
            size, offset = sizes[buffer], 0
            for start, length in sorted(
                [(offsets[r], sizes[r]) for r in self._rivals[buffer] if offsets[r] >= 0]
            ):
                if start - offset >= size:
                    break
                offset = max(offset, start + length)
            offsets[buffer], height = offset, max(height, offset + size)
        return offsets, height

    def lower_bound(self, sizes: Sequence[int]) -> int:
        """The most that is alive at once, which no plan can beat."""
        changes = sorted(
            change
            for (first, last), size in zip(self._lifetimes, sizes, strict=True)
            for change in ((first, size), (last + 1, -size))
        )
        return max(accumulate(size for _, size in changes), default=0)


class _Arena:
    """Hands out the smallest gap that fits, or grows. Neighbouring gaps merge."""

    def __init__(self) -> None:
        self.height = 0
        self._by_size: list[tuple[int, int]] = []
        self._ends: dict[int, int] = {}  # of the gaps, by their starts
        self._starts: dict[int, int] = {}

    def take(self, size: int) -> int:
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


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return -(-size // alignment) * alignment


def rounded(size: int) -> int:
    """`size`, up by at most a thirty-second, so that a plan also serves the next few lengths."""
    return aligned(size, max(ALIGNMENT, 1 << max(size.bit_length() - 6, 0)))

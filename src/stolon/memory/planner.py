"""Places buffers in one arena, so that those which are alive together never overlap."""

from collections.abc import Sequence
from itertools import accumulate

ALIGNMENT = 64


class Planner:
    """Made once for the lifetimes, inclusive ranges of steps, and then asked about many sets of sizes."""

    def __init__(self, lifetimes: Sequence[tuple[int, int]]) -> None:
        self._lifetimes = lifetimes
        self._rivals: list[list[int]] = [[] for _ in lifetimes]
        alive: list[int] = []
        for buffer in sorted(range(len(lifetimes)), key=lifetimes.__getitem__):
            alive = [other for other in alive if lifetimes[other][1] >= lifetimes[buffer][0]]
            for other in alive:
                self._rivals[other].append(buffer)
            self._rivals[buffer] += alive
            alive.append(buffer)

    def place(self, sizes: Sequence[int]) -> tuple[list[int], int]:
        """An offset for each buffer, and the arena's size. The largest go first, each into the lowest gap."""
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


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return -(-size // alignment) * alignment


def rounded(size: int) -> int:
    """`size`, up by at most a thirty-second, so that a plan also serves the next few lengths."""
    return aligned(size, max(ALIGNMENT, 1 << max(size.bit_length() - 6, 0)))

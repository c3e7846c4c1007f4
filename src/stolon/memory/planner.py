"""Places buffers in one arena, so that those which are alive together never overlap."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate
from operator import add
from random import Random

from stolon.memory.placing import from_the_floor, in_turn, into_gaps

ALIGNMENT = 64
MOST_RIVALS = 128  # alive at once, on average. The tighter plans take time in proportion to that
NEAR_ENOUGH = 1.01  # times the lower bound

# Effort is counted in looks at a rival, each about a tenth of a microsecond, so that plans can be repeated.
EFFORT_PER_BUFFER = 12
MOST_DEFAULT_EFFORT = 2_000_000
WASTE_PER_EFFORT = 2  # bytes that might be saved
TRAFFIC_PER_EFFORT = 2048  # bytes that a run writes, so that it takes several times as long as its plan


class Timeline:
    """The births and deaths of buffers whose lifetimes are inclusive ranges of steps."""

    def __init__(self, lifetimes: Sequence[tuple[int, int]]) -> None:
        changes = [(first, True, buffer) for buffer, (first, _) in enumerate(lifetimes)]
        changes += [(last + 1, False, buffer) for buffer, (_, last) in enumerate(lifetimes)]
        self.events = [(buffer, is_born) for _, is_born, buffer in sorted(changes)]

    def peak(self, sizes: Sequence[int]) -> int:
        """The most that is alive at once."""
        return max(accumulate([sizes[b] if is_born else -sizes[b] for b, is_born in self.events]), default=0)

    def count_pairs(self) -> int:
        """Of buffers that are alive together."""
        crowds = accumulate(1 if is_born else -1 for _, is_born in self.events)
        return sum(crowd - 1 for crowd, (_, is_born) in zip(crowds, self.events, strict=True) if is_born)

    def rivals(self) -> list[list[int]]:
        """For each buffer, those that are alive together with it."""
        rivals: list[list[int]] = [[] for _ in range(len(self.events) // 2)]
        alive: dict[int, None] = {}
        for buffer, is_born in self.events:
            if is_born:
                for other in alive:
                    rivals[other].append(buffer)
                rivals[buffer] += alive
                alive[buffer] = None
            else:
                del alive[buffer]
        return rivals

    def validate(self, offsets: Sequence[int], sizes: Sequence[int]) -> None:
        """An overlap would be a silent wrong answer, so no plan is taken on trust."""
        starts: list[int] = []  # of the live buffers, in order
        ends: list[int] = []
        for buffer, is_born in self.events:
            if not sizes[buffer]:
                continue
            start = offsets[buffer]
            place = bisect_left(starts, start)
            if not is_born:
                del starts[place], ends[place]
                continue
            end = start + sizes[buffer]
            if start < (ends[place - 1] if place else 0) or (place < len(starts) and starts[place] < end):
                raise AssertionError(f"the planner put buffer {buffer} at {start}, where there is no room")
            starts.insert(place, start)
            ends.insert(place, end)


class Planner:
    """Made once for the lifetimes, inclusive ranges of steps, and then asked about many sets of sizes."""

    def __init__(self, lifetimes: Sequence[tuple[int, int]]) -> None:
        self._timeline = Timeline(lifetimes)
        self._lengths = [last + 1 - first for first, last in lifetimes]
        pairs = self._timeline.count_pairs()
        self._rivals = self._timeline.rivals() if pairs <= MOST_RIVALS * len(lifetimes) else []
        self._effort_per_plan = EFFORT_PER_BUFFER * len(lifetimes) + 2 * pairs

    def place(self, sizes: Sequence[int], effort: int | None = None) -> tuple[list[int], int]:
        """An offset for each buffer, and the arena's size.

        `effort` bounds the search for a better plan than the first. By default it follows what is at stake.
        """
        if self._rivals:
            offsets = self._improve(into_gaps(_largest_first(sizes), self._rivals, sizes), sizes, effort)
        else:
            offsets = in_turn(self._timeline.events, sizes)
        self._timeline.validate(offsets, sizes)
        return offsets, _height(offsets, sizes)

    def lower_bound(self, sizes: Sequence[int]) -> int:
        """The most that is alive at once, which no plan can beat."""
        return self._timeline.peak(sizes)

    def _improve(self, best: list[int], sizes: Sequence[int], effort: int | None) -> list[int]:
        lowest, bound = _height(best, sizes), self.lower_bound(sizes)
        if effort is None:
            waste, traffic = lowest - bound, sum(sizes)
            effort = min(waste // WASTE_PER_EFFORT, traffic // TRAFFIC_PER_EFFORT, MOST_DEFAULT_EFFORT)
        plans = self._plans(sizes, bound)
        for _ in range(effort // self._effort_per_plan):
            if lowest <= NEAR_ENOUGH * bound:
                break
            if (height := _height(offsets := next(plans), sizes)) < lowest:
                best, lowest = offsets, height
        return best

    def _plans(self, sizes: Sequence[int], bound: int) -> Iterator[list[int]]:
        """A few orderings, and then the best of them for ever, with what stuck out last moved forward."""
        areas = [size * length for size, length in zip(sizes, self._lengths, strict=True)]
        tried = []
        for order in map(_largest_first, (areas, self._lengths, sizes)):
            yield (offsets := from_the_floor(order, self._rivals, sizes))
            tried.append((_height(offsets, sizes), order, offsets))
        for _, order, _ in tried[:-1]:  # the last gave the first plan of all
            yield into_gaps(order, self._rivals, sizes)
        lowest, order, offsets = min(tried)
        chance = Random(0).random
        while True:
            ceiling = (bound + lowest) // 2
            ranks = {
                buffer: rank * chance() if offsets[buffer] + sizes[buffer] > ceiling else rank
                for rank, buffer in enumerate(order)
            }
            order = sorted(order, key=ranks.__getitem__)
            yield (offsets := from_the_floor(order, self._rivals, sizes))
            lowest = min(lowest, _height(offsets, sizes))


def _largest_first(values: Sequence[int]) -> list[int]:
    return sorted(range(len(values)), key=values.__getitem__, reverse=True)


def _height(offsets: Sequence[int], sizes: Sequence[int]) -> int:
    return max(map(add, offsets, sizes), default=0)


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return -(-size // alignment) * alignment


def rounded(size: int) -> int:
    """`size`, up by at most a thirty-second, so that a plan also serves the next few lengths."""
    return aligned(size, max(ALIGNMENT, 1 << max(size.bit_length() - 6, 0)))

"""What a segment's sizes come to in a run, and where its temporaries then lie. It is alike on all devices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import ge, itemgetter
from typing import NamedTuple

import numpy as np

from stolon.backends.cpu.abi import THREADS
from stolon.core.dims import Dim, evaluate, evaluate_all, symbols_in
from stolon.core.dtypes import Array
from stolon.core.limits import MOST_ELEMENTS
from stolon.core.memo import Memo, cached_property
from stolon.memory.planner import Planner, rounded
from stolon.program.program import Lifetime, Segment, Slot
from stolon.program.sharing import share_in_place

KEPT_PLANS = 256


@dataclass(frozen=True, eq=False)
class Sized:
    """A table for one set of sizes. Each device adds what it launches from."""

    workspace_bytes: int
    counts: tuple[int, ...]  # the elements of each slot that the segment creates


class ArenaEntry(NamedTuple):
    """Where a temporary lies in its arena, in bytes."""

    life: Lifetime
    offset: int
    size: int


class LaunchTable:
    """A device's table numbers the expressions of its launches, and fills in their values for new sizes."""

    header_bytes: int  # at the start of the workspace

    def __init__(self, segment: Segment, slots: Sequence[Slot], threads: int) -> None:
        self.segment, self.threads = segment, threads
        self._dims: dict[Dim, int] = {}  # the distinct expressions, numbered
        self._buffers, self._homes = share_in_place(segment, slots)
        self._planner = Planner([(life.first, life.last) for life in self._buffers])
        self._sizes = [self._number(slots[b.slot].size * slots[b.slot].dtype.itemsize) for b in self._buffers]
        self._distinct_sizes = sorted(set(self._sizes))
        self._counts = [self._number(slots[slot].size) for slot in segment.creates]
        self._scratch = [self._number(size) for size in segment.scratch]
        self._reserved: dict[tuple[int, ...], tuple[Array, int]] = {}
        self._largest: tuple[int, list[int]] | None = None
        self._forget_sizes()

    @cached_property
    def symbols(self) -> list[str]:
        return sorted(symbols_in(*self._dims) - {str(THREADS)})

    def sized(self, bindings: Mapping[str, int]) -> Sized:
        return self._sized.get(tuple([bindings[name] for name in self.symbols]), lambda: self._size(bindings))

    def reserve(self, bindings: Mapping[str, int]) -> None:
        """From now on, smaller sizes need no larger an arena than these. A greedy plan alone may."""
        sizes = self._rounded(self._values(bindings))
        self._reserved = self._reserved | {sizes: self._place(sizes)}
        self._forget_sizes()

    def lower_bound(self, bindings: Mapping[str, int]) -> int:
        """The workspace's size if its arena had no gaps."""
        values = self._values(bindings)
        arena = self._planner.lower_bound([values[number] for number in self._sizes])
        return self.header_bytes + arena + self.threads * max(values[number] for number in self._scratch)

    def placements(self) -> list[ArenaEntry] | None:
        """The arena for the largest sizes that this segment has met, if it has met any."""
        if self._largest is None:
            return None
        _, values = self._largest
        offsets, _ = self._place(self._rounded(values))
        placements: list[ArenaEntry] = []
        latest: dict[int, int] = {}
        for life in sorted(self.segment.temporaries, key=lambda life: life.first):
            home = self._homes[life.slot]
            if home in latest:  # a launch that works in place is shown with its result alone
                old = placements[latest[home]]
                placements[latest[home]] = old._replace(life=old.life._replace(last=life.first - 1))
            latest[home] = len(placements)
            placements.append(ArenaEntry(life, int(offsets[home]), values[self._sizes[home]]))
        return placements

    def flops(self, bindings: Mapping[str, int]) -> list[int]:
        """For one turn of each launch."""
        return [evaluate(launch.flops, bindings) for launch in self.segment.launches]

    def _fill_in(self, values: list[int], offsets: Array, height: int, counts: tuple[int, ...]) -> Sized:
        """From the expressions' values, each buffer's offset in the arena, and the arena's size."""
        raise NotImplementedError

    def _size(self, bindings: Mapping[str, int]) -> Sized:
        values = self._values(bindings)
        if max(values[number] for number in (*self._sizes, *self._counts, *self._scratch)) > MOST_ELEMENTS:
            raise MemoryError("a tensor is larger than any memory")  # and its offsets might overflow
        sizes = self._rounded(values)
        offsets, height = self._arenas.get(sizes, lambda: self._place(sizes))
        if self._largest is None or height > self._largest[0]:
            self._largest = height, values
        return self._fill_in(values, offsets, height, tuple(values[number] for number in self._counts))

    def _place(self, distinct: tuple[int, ...]) -> tuple[Array, int]:
        sizes = dict(zip(self._distinct_sizes, distinct, strict=True))
        offsets, height = self._planner.place([sizes[number] for number in self._sizes])
        roomier = (plan for larger, plan in self._reserved.items() if all(map(ge, larger, distinct)))
        return min([(np.array(offsets, np.int64), height), *roomier], key=itemgetter(1))

    def _forget_sizes(self) -> None:
        self._sized: Memo[tuple[int, ...], Sized] = Memo(KEPT_PLANS)
        self._arenas: Memo[tuple[int, ...], tuple[Array, int]] = Memo(KEPT_PLANS)

    def _evaluate(self, bindings: Mapping[str, int]) -> list[int]:
        return evaluate_all(self._dims, bindings)

    def _values(self, bindings: Mapping[str, int]) -> list[int]:
        values = self._evaluate({**bindings, str(THREADS): self.threads})
        for number in self._distinct_sizes:  # a summary may ask about inputs that are too small to run
            values[number] = max(values[number], 0)
        return values

    def _rounded(self, values: Sequence[int]) -> tuple[int, ...]:
        return tuple(rounded(values[number]) for number in self._distinct_sizes)

    def _number(self, dim: Dim) -> int:
        return self._dims.setdefault(dim, len(self._dims))

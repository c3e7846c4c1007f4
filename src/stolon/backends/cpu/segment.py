"""A segment as the table that the native driver walks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import ge, itemgetter
from typing import NamedTuple, TypeVar

import numpy as np

from stolon.backends.cpu.abi import Base, Jump, Plan, Record
from stolon.backends.cpu.code import Code
from stolon.backends.cpu.threads import ThreadPool
from stolon.core.dims import Dim, evaluate, minimum, symbols_in
from stolon.core.dtypes import Array
from stolon.core.limits import MOST_ELEMENTS
from stolon.memory.planner import Planner, aligned, rounded
from stolon.program.program import Address, Launch, Lifetime, Segment, Slot
from stolon.program.sharing import share_in_place

KEPT_PLANS = 256
_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class SizedSegment:
    words: Array
    address: int
    workspace_bytes: int
    counts: tuple[int, ...]  # the elements of each slot that the segment creates


class Placement(NamedTuple):
    """Where a temporary lies in its arena, in bytes."""

    life: Lifetime
    offset: int
    size: int


class SegmentTable:
    """Everything that no size affects is laid out once. New sizes only evaluate and fill in."""

    def __init__(
        self, segment: Segment, slots: Sequence[Slot], weights: Sequence[Array], code: Code, pool: ThreadPool
    ) -> None:
        self.segment, self.pool = segment, pool
        self._pointed_into = weights, code
        self._dims: dict[Dim, int] = {}  # the distinct expressions, numbered
        buffers, self._homes = share_in_place(segment, slots)
        self._planner = Planner([(life.first, life.last) for life in buffers])
        self._sizes = [self._number(slots[b.slot].size * slots[b.slot].dtype.itemsize) for b in buffers]
        self._distinct_sizes = sorted(set(self._sizes))
        self._counts = [self._number(slots[slot].size) for slot in segment.creates]
        self._scratch = [self._number(size) for size in segment.scratch]
        self.launches: dict[int, Launch] = {}  # by the position of their records

        arrays = {slot: Base.ARRAYS + i for i, slot in enumerate((*segment.reads, *segment.creates))}
        words: list[int] = []
        bases: dict[int, int] = {}
        dims: dict[int, int] = {}
        offsets: dict[int, int] = {}
        for launch, record in _records(segment, code):
            if launch is not None:
                self.launches[len(words)] = launch
            for item in record:
                position, word = len(words), 0
                number = item.start if isinstance(item, Address) else item
                if isinstance(number, int):
                    word = number
                else:
                    dims[position] = self._number(number)
                if isinstance(item, Address):
                    if item.slot in self._homes:
                        bases[position], offsets[position] = Base.WORKSPACE, self._homes[item.slot]
                    elif (weight := slots[item.slot].weight) is not None:
                        word += weights[weight].ctypes.data
                    else:
                        bases[position] = arrays[item.slot]
                words.append(word)

        self._bases = np.array(
            [bases.get(position, Base.NOTHING) for position in range(len(words))], np.int32
        )
        self._template = np.array(
            [pool.address, len(arrays), self._bases.ctypes.data, len(words), 0, 0, *words], np.int64
        )
        self._dim_words, self._offset_words = _patches(dims), _patches(offsets)
        self._header_bytes = aligned(8 * (len(words) + Base.ARRAYS + len(arrays)))
        self.symbols = sorted(symbols_in(*self._dims))
        self._sized: dict[tuple[int, ...], SizedSegment] = {}
        self._arenas: dict[tuple[int, ...], tuple[Array, int]] = {}
        self._reserved: dict[tuple[int, ...], tuple[Array, int]] = {}

    def sized(self, facts: Mapping[str, int]) -> SizedSegment:
        return _recall(self._sized, tuple([facts[name] for name in self.symbols]), self._size)

    def reserve(self, facts: Mapping[str, int]) -> None:
        """From now on, smaller sizes need no larger an arena than these. A greedy plan alone may."""
        values = [evaluate(dim, facts) for dim in self._dims]
        sizes = tuple(rounded(values[number]) for number in self._distinct_sizes)
        self._reserved = self._reserved | {sizes: self._place(sizes)}
        self._sized, self._arenas = {}, {}

    def lower_bound(self, facts: Mapping[str, int]) -> int:
        """The workspace's size if its arena had no gaps."""
        values = [evaluate(dim, facts) for dim in self._dims]
        arena = self._planner.lower_bound([values[number] for number in self._sizes])
        return (
            self._header_bytes + arena + self.pool.threads * max(values[number] for number in self._scratch)
        )

    def placements(self) -> list[Placement] | None:
        """The arena for the largest sizes that this segment has met, if it has met any."""
        if not (met := self._sized.copy()):
            return None
        facts = dict(zip(self.symbols, max(met, key=lambda key: met[key].workspace_bytes), strict=True))
        values = [evaluate(dim, facts) for dim in self._dims]
        offsets, _ = self._place(tuple(rounded(values[number]) for number in self._distinct_sizes))
        placements: list[Placement] = []
        latest: dict[int, int] = {}
        for life in sorted(self.segment.temporaries, key=lambda life: life.first):
            home = self._homes[life.slot]
            if home in latest:  # a launch that works in place is shown with its result alone
                old = placements[latest[home]]
                placements[latest[home]] = old._replace(life=old.life._replace(last=life.first - 1))
            latest[home] = len(placements)
            placements.append(Placement(life, int(offsets[home]), values[self._sizes[home]]))
        return placements

    def flops(self, facts: Mapping[str, int]) -> list[int]:
        """For each launch. As with time, a repeat's first launch is charged with all turns but the last."""
        flops = [evaluate(launch.flops, facts) for launch in self.segment.launches]
        for first, last, times in self.segment.repeats:
            flops[first] += (evaluate(times, facts) - 1) * sum(flops[first : last + 1])
        return flops

    def _size(self, symbols: tuple[int, ...]) -> SizedSegment:
        facts = dict(zip(self.symbols, symbols, strict=True))
        values = [evaluate(dim, facts) for dim in self._dims]
        if max(values[number] for number in (*self._sizes, *self._counts, *self._scratch)) > MOST_ELEMENTS:
            raise MemoryError("a tensor is larger than any memory")  # and its offsets might overflow
        sizes = tuple(rounded(values[number]) for number in self._distinct_sizes)
        offsets, height = _recall(self._arenas, sizes, self._place)
        stride = aligned(max(values[number] for number in self._scratch), 128)
        words = self._template.copy()
        words[self._dim_words[0]] += np.array(values, np.int64)[self._dim_words[1]]
        words[self._offset_words[0]] += offsets[self._offset_words[1]]
        # Scratch goes first, where it stays warm whatever the sizes are.
        words[Plan.SCRATCH], words[Plan.SCRATCH_STRIDE] = self._header_bytes, stride
        words[self._offset_words[0]] += (start := self._header_bytes + stride * self.pool.threads)
        return SizedSegment(words, words.ctypes.data, start + height, tuple(values[n] for n in self._counts))

    def _place(self, distinct: tuple[int, ...]) -> tuple[Array, int]:
        sizes = dict(zip(self._distinct_sizes, distinct, strict=True))
        offsets, height = self._planner.place([sizes[number] for number in self._sizes])
        roomier = (plan for larger, plan in self._reserved.items() if all(map(ge, larger, distinct)))
        return min([(np.array(offsets, np.int64), height), *roomier], key=itemgetter(1))

    def _number(self, dim: Dim) -> int:
        return self._dims.setdefault(dim, len(self._dims))


def _records(segment: Segment, code: Code) -> Iterator[tuple[Launch | None, list[Address | Dim]]]:
    """The launches' records. One jump before a repeat skips it if it is empty, and one after it goes back."""
    repeats = {repeat.first: repeat for repeat in segment.repeats}
    position = index = 0
    while index < len(segment.launches):
        repeat = repeats.get(index)
        run = segment.launches[index : (repeat.last if repeat else index) + 1]
        index += len(run)
        top = position = position + (Jump.MOVES if repeat else 0)
        records: list[tuple[Launch | None, list[Address | Dim]]] = []
        moves: list[Dim] = []
        for launch in run:
            for place, argument in enumerate(launch.arguments, position + Record.ARGUMENTS):
                if isinstance(argument, Address) and argument.step != 0:
                    moves += place, argument.step
            records.append(
                (launch, _record(code[launch.kernel], launch.units, launch.grain, launch.arguments))
            )
            position += len(records[-1][1])
        if repeat:
            records.append((None, _record(0, repeat.times - 1, top, moves)))
            position += len(records[-1][1])
            yield None, _record(0, 1 - minimum(repeat.times, 1), position, ())
        yield from records


def _record(kernel: int, units: Dim, grain: Dim, arguments: Sequence[Address | Dim]) -> list[Address | Dim]:
    return [kernel, Record.ARGUMENTS + len(arguments), units, grain, 0, *arguments]


def _recall(
    kept: dict[tuple[int, ...], _T], key: tuple[int, ...], make: Callable[[tuple[int, ...]], _T]
) -> _T:
    """A bounded memo. `lru_cache` on a method is a cycle, which would keep a closed model's memory."""
    if (found := kept.get(key)) is None:
        if len(kept) >= KEPT_PLANS:
            kept.clear()
        found = kept[key] = make(key)
    return found


def _patches(sources: dict[int, int]) -> tuple[Array, Array]:
    """Which words to fill, and from where."""
    return np.array(list(sources), np.intp) + Plan.WORDS, np.array(list(sources.values()), np.intp)

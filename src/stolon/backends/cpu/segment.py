"""A segment as the table that the native driver walks."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from stolon.backends.cpu.abi import Base, Jump, Record, TableField
from stolon.backends.cpu.code import LinkedCode
from stolon.backends.cpu.threads import ThreadPool
from stolon.backends.layout import LaunchTable, Sized
from stolon.core.dims import Dim, evaluate, minimum
from stolon.core.dtypes import Array
from stolon.core.memo import cached_property
from stolon.memory.planner import aligned
from stolon.program.program import Address, Launch, Segment, Slot, lifetimes


@dataclass(frozen=True, eq=False)
class SizedSegment(Sized):
    words: Array
    address: int


class SegmentTable(LaunchTable):
    """Everything that no size affects is laid out once. New sizes only evaluate and fill in."""

    def __init__(
        self,
        segment: Segment,
        slots: Sequence[Slot],
        weights: Sequence[Array],
        code: LinkedCode,
        thread_pool: ThreadPool,
    ) -> None:
        super().__init__(segment, slots, thread_pool.threads)
        self.thread_pool, self._pointed_into = thread_pool, (weights, code)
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
            [thread_pool.address, len(arrays), self._bases.ctypes.data, len(words), 0, 0, *words], np.int64
        )
        self._dim_words, self._offset_words = _patches(dims), _patches(offsets)
        self.header_bytes = aligned(8 * (len(words) + Base.ARRAYS + len(arrays)))

    @cached_property
    def ends(self) -> dict[int, int]:
        """For each slot that it creates, a position from which the driver no longer touches it."""
        following = [*self.launches, len(self._template)][1:]
        lives = lifetimes(self.segment.launches, self.segment.repeats)
        return {slot: following[lives[slot].last if slot in lives else -1] for slot in self.segment.creates}

    def flops(self, bindings: Mapping[str, int]) -> list[int]:
        """As with time, a repeat's first launch is charged with all turns but the last."""
        flops = super().flops(bindings)
        for first, last, times in self.segment.repeats:
            flops[first] += (evaluate(times, bindings) - 1) * sum(flops[first : last + 1])
        return flops

    def _fill_in(self, values: list[int], offsets: Array, height: int, counts: tuple[int, ...]) -> Sized:
        stride = aligned(max(values[number] for number in self._scratch), 128)
        start = self.header_bytes + stride * self.threads
        words = self._template.copy()
        words[self._dim_words[0]] += np.array(values, np.int64)[self._dim_words[1]]
        words[self._offset_words[0]] += start + offsets[self._offset_words[1]]
        # Scratch goes first, where it stays warm whatever the sizes are.
        words[TableField.SCRATCH], words[TableField.SCRATCH_STRIDE] = self.header_bytes, stride
        return SizedSegment(start + height, counts, words, words.ctypes.data)


def _records(segment: Segment, code: LinkedCode) -> Iterator[tuple[Launch | None, list[Address | Dim]]]:
    """The launches' records. One jump before a repeat skips it if it is empty, and one after it goes back."""
    position = 0
    for block, times in segment.blocks():
        top = position = position + (0 if times is None else Jump.MOVES)
        records: list[tuple[Launch | None, list[Address | Dim]]] = []
        moves: list[Dim] = []
        for launch in segment.launches[block.start : block.stop]:
            for place, argument in enumerate(launch.arguments, position + Record.ARGUMENTS):
                if isinstance(argument, Address) and argument.step != 0:
                    moves += place, argument.step
            record = _record(code[launch.kernel], launch.units, launch.grain, launch.arguments)
            records.append((launch, record))
            position += len(record)
        if times is not None:
            records.append((None, _record(0, times - 1, top, moves)))
            position += len(records[-1][1])
            yield None, _record(0, 1 - minimum(times, 1), position, ())
        yield from records


def _record(kernel: int, units: Dim, grain: Dim, arguments: Sequence[Address | Dim]) -> list[Address | Dim]:
    return [kernel, Record.ARGUMENTS + len(arguments), units, grain, 0, *arguments]


def _patches(sources: dict[int, int]) -> tuple[Array, Array]:
    """Which words to fill, and from where."""
    start = int(TableField.WORDS)  # NumPy would probe an enum, and swallow a Ctrl-C that came meanwhile
    return np.array(list(sources), np.intp) + start, np.array(list(sources.values()), np.intp)

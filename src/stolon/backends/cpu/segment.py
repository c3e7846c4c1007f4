"""A segment as the table that the native driver walks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from stolon.backends.cpu.abi import Base, TableField
from stolon.backends.cpu.code import LinkedCode
from stolon.backends.cpu.encoding import Encoding
from stolon.backends.cpu.instructions import Instruction, instructions_of
from stolon.backends.cpu.threads import ThreadPool
from stolon.backends.layout import LaunchTable, Sized
from stolon.core.dtypes import I64, Array
from stolon.core.memo import cached_property
from stolon.memory.arrays import view
from stolon.memory.planner import aligned
from stolon.program.program import Address, Segment, Slot, lifetimes


@dataclass(frozen=True, eq=False)
class SizedSegment(Sized):
    words: Array
    address: int
    arena: int  # where that starts in the workspace
    offsets: Array  # of its buffers
    values: list[int]  # of the table's expressions


class SegmentTable(LaunchTable):
    """Everything that no size affects is laid out once. New sizes only evaluate and fill in."""

    def __init__(
        self,
        segment: Segment,
        slots: Sequence[Slot],
        weights: Sequence[Array],
        code: LinkedCode | Mapping[str, int],
        thread_pool: ThreadPool,
        instructions: Sequence[Instruction] = (),
    ) -> None:
        super().__init__(segment, slots, thread_pool.threads)
        self.thread_pool, self._pointed_into = thread_pool, (weights, code)
        encoding = Encoding(instructions or [*instructions_of(segment)], code.__getitem__)
        self.launches, self.registers = encoding.launches, encoding.registers
        self._halts, self._computed = encoding.halts, encoding.computed

        arrays = {slot: Base.ARRAYS + i for i, slot in enumerate((*segment.reads, *segment.creates))}
        words: list[int] = []
        bases: dict[int, int] = {}
        dims: dict[int, int] = {}
        offsets: dict[int, int] = {}
        for position, item in enumerate(encoding.words):
            word, number = 0, item.start if isinstance(item, Address) else item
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

    def registers_in(self, workspace: int) -> dict[str, int]:
        """Their values in a run that has paused or ended."""
        words = view(workspace, I64, [len(self._bases)])
        return {name: int(words[position]) for name, position in self.registers.items()}

    def _fill_in(self, values: list[int], offsets: Array, height: int, counts: tuple[int, ...]) -> Sized:
        stride = aligned(max(values[number] for number in self._scratch), 128)
        start = self.header_bytes + stride * self.threads
        words = self._template.copy()
        words[self._dim_words[0]] += np.array(values, np.int64)[self._dim_words[1]]
        words[self._offset_words[0]] += start + offsets[self._offset_words[1]]
        # Scratch goes first, where it stays warm whatever the sizes are.
        words[TableField.SCRATCH], words[TableField.SCRATCH_STRIDE] = self.header_bytes, stride
        return SizedSegment(start + height, counts, words, words.ctypes.data, start, offsets, values)


def _patches(sources: dict[int, int]) -> tuple[Array, Array]:
    """Which words to fill, and from where."""
    start = int(TableField.WORDS)  # NumPy would probe an enum, and swallow a Ctrl-C that came meanwhile
    return np.array(list(sources), np.intp) + start, np.array(list(sources.values()), np.intp)

"""A merge sort on vectors, and the search for a row's smallest keys that is built on it.

An entry is a key with its position, so no two are equal and ties go to the first. It is one word if the key
has 32 bits, and else two. Entries lie in blocks, which have a vector for each word.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from stolon.codegen.builder.llvm import CpuPointer, LlvmFunction
from stolon.codegen.builder.values import Index, Reg, Variable, larger, select, smaller
from stolon.codegen.cpu.kernel import CpuKernel
from stolon.codegen.cpu.point import VectorPoint
from stolon.codegen.cpu.selection.bits import as_bits, each_set_bit
from stolon.codegen.expressions.lazy import Lazy
from stolon.codegen.expressions.terms import Buffer
from stolon.core.dims import Dim, ceil_div, maximum, minimum, product
from stolon.core.dtypes import I32, I64, DType, limits

BLOCK = 16  # entries. A narrower target takes several registers, whose latencies then overlap
SHORTEST_RUN = 2 * BLOCK
WORK_BYTES, FEWEST_AREAS, MOST_AREAS = 4 << 20, 8, 64


class WorkAreas(NamedTuple):
    """Memory to work on rows in. Scratch would be there for each thread, even if there is just one row."""

    buffer: Buffer
    number: Dim
    words: Dim  # of each

    @staticmethod
    def for_rows(rows: Dim, words: Dim) -> "WorkAreas":
        number = minimum(rows, maximum(minimum(WORK_BYTES // (8 * words), MOST_AREAS), FEWEST_AREAS))
        return WorkAreas(Buffer(I64, number * words), number, words)

    @contextmanager
    def share(self, k: CpuKernel, rows: Sequence[Dim], cost: Dim) -> Iterator[tuple[list[Index], CpuPointer]]:
        """Loops over the rows of this call's areas, and gives each with its area."""
        with k.share([self.number], ceil_div(product(rows), maximum(self.number, 1)) * cost) as (unit,):
            area, total = k.writes(self.buffer) + unit * k.size(self.words), k.index(k.size(product(rows)))
            with k.loop(*(total * end // k.size(maximum(self.number, 1)) for end in (unit, unit + 1))) as row:
                yield k.unravel(row, rows), area


class Entries(NamedTuple):
    address: Reg
    words: int  # of each

    def after(self, count: Index) -> "Entries":
        """`count` is a whole number of blocks."""
        return Entries(self.address + count * (8 * self.words), self.words)

    def load(self, index: Index = 0, lanes: int = 1) -> list[Reg]:
        return [place.load(lanes) for place in self._places(index)]

    def store(self, index: Index, entry: Sequence[Reg]) -> None:
        for place, word in zip(self._places(index), entry, strict=True):
            place.store(word)

    def key(self, index: Index) -> Reg:
        first, *others = self.load(index)
        return first if others else (first >> 32).to(I32)

    def position(self, index: Index) -> Reg:
        first, *others = self.load(index)
        return others[0] if others else first & 0xFFFFFFFF

    def _places(self, index: Index) -> list[CpuPointer]:
        start = CpuPointer.at(self.address, I64) + (index if self.words == 1 else index + (index & -BLOCK))
        return [start + word * BLOCK for word in range(self.words)]


def run_words(dtype: DType, wanted: Dim) -> Dim:
    """`find_smallest` needs three runs of this size, or two for all of a row."""
    return (ceil_div(maximum(wanted, SHORTEST_RUN), BLOCK) + 2) * BLOCK * (dtype.itemsize // 4)


def find_smallest(
    k: CpuKernel,
    keys: Lazy,
    row: Sequence[Index],
    wanted: Reg,
    area: CpuPointer,
    pitch: Index,
    *,
    omit_largest: bool = False,
) -> tuple[Entries, Reg]:
    """The `wanted` smallest entries in order, and how many there are. The runs in `area` are `pitch` apart.

    Keys below the last of the best so far are collected, sorted and merged in. Few are, after a short while.
    `omit_largest` leaves out the keys that have the largest value of their type.
    """
    words, length = keys.dtype.itemsize // 4, k.size(keys.shape[-1])
    largest = k.constant(limits(keys.dtype)[1], keys.dtype)
    fresh, spare, best = (k.variable((area + pitch * run).address) for run in range(3))
    start, held, cutoff = k.variable(0), k.variable(0), k.variable(largest)
    with k.repeat() as finish_if:
        count, collected = k.variable(0), Entries(fresh.get(), words)
        with k.repeat() as leave_if:
            first = start.get()
            leave_if((first >= length) | (count.get() >= larger(wanted, SHORTEST_RUN)))
            block = _keys_at(k, keys, row, first, largest)
            is_filtered = (held.get() > 0) | omit_largest
            with k.when(~is_filtered):
                collected.store(count.get(), _entry(block, first + k.vector(range(BLOCK), I64)))
                count.set(count.get() + smaller(length - first, BLOCK))
            with k.when(is_filtered), each_set_bit(k, as_bits(k, block < cutoff.get())) as lane:
                collected.store(count.get(), _entry(block.lane(lane), first + lane))
                count.set(count.get() + 1)
            start.set(first + BLOCK)
        finish_if(count.get().equals(0))
        _sort(k, fresh, spare, count.get(), words)
        with k.when(held.get() > 0):
            runs = best.get(), _whole_blocks(held.get()), fresh.get(), _whole_blocks(count.get())
            _call(k, _merge, words, *runs, spare.get(), _whole_blocks(wanted))
            _swap(fresh, spare)
        _swap(fresh, best)
        held.set(smaller(held.get() + count.get(), wanted))
        cutoff.set(Entries(best.get(), words).key(held.get() - 1))
    return Entries(best.get(), words), held.get()


def _keys_at(k: CpuKernel, keys: Lazy, row: Sequence[Index], first: Reg, past_the_end: Reg) -> Reg:
    block, left = k.variable(past_the_end.splat(BLOCK)), k.size(keys.shape[-1]) - first
    with k.when(left >= BLOCK):
        block.set(VectorPoint(k, [*row, first], BLOCK).value(keys.term))
    with k.when(left < BLOCK):
        mask = k.first_lanes(left, BLOCK)
        block.set(select(mask, VectorPoint(k, [*row, first], BLOCK, mask).value(keys.term), past_the_end))
    return block.get()


def _entry(key: Reg, position: Reg) -> list[Reg]:
    return [key, position] if key.dtype == I64 else [key.to(I64) << 32 | position]


def _whole_blocks(count: Reg) -> Reg:
    return (count + (BLOCK - 1)) & -BLOCK


def _swap(a: Variable, b: Variable) -> None:
    first, second = a.get(), b.get()
    a.set(second)
    b.set(first)


def _sort(k: CpuKernel, entries: Variable, spare: Variable, count: Reg, words: int) -> None:
    """The two addresses may change places. Two runs merge as soon as both exist, while they are in cache."""
    total, homes = _whole_blocks(count), (entries.get(), spare.get())
    with k.loop(0, total, BLOCK) as first:
        entries.set(homes[0])
        spare.set(homes[1])
        _call(k, _sort_block, words, Entries(homes[0], words).after(first).address, count - first)
        end, width = first + BLOCK, k.variable(BLOCK)
        with k.repeat() as leave_if:
            both = width.get() * 2
            leave_if((width.get() >= total) | (((end & (both - 1)) > 0) & (end < total)))
            start = first & -both
            middle = smaller(start + width.get(), end)
            left, right = (Entries(entries.get(), words).after(at).address for at in (start, middle))
            merged = Entries(spare.get(), words).after(start).address
            _call(k, _merge, words, left, middle - start, right, end - middle, merged, total)
            _swap(entries, spare)
            width.set(both)


def _call(k: CpuKernel, define: Callable[[int, LlvmFunction], None], words: int, *arguments: Index) -> None:
    k.call_helper(f"{define.__name__.lstrip('_')}_of_{words}_words", arguments, partial(define, words))


def _sort_block(words: int, f: LlvmFunction) -> None:
    """`sort_block(entries, count)` is a bitonic network. What lies past `count` becomes the largest entry."""
    entries, is_used = Entries(f.parameters[0], words), f.vector(range(BLOCK), I64) < f.parameters[1]
    block = [select(is_used, word, 2**63 - 1) for word in entries.load(0, BLOCK)]
    for level in range(1, BLOCK.bit_length()):
        for flip in ((1 << level) - 1, *(1 << bit for bit in reversed(range(level - 1)))):
            low, high = _ordered(block, [word.shuffle([i ^ flip for i in range(BLOCK)]) for word in block])
            block = _picked(low, high, [i + BLOCK * (i > i ^ flip) for i in range(BLOCK)])
    entries.store(0, block)


def _merge(words: int, f: LlvmFunction) -> None:
    """`merge(left, length, right, length, result, wanted)` may write a block more than is wanted."""
    left, right, result = (Entries(address, words) for address in f.parameters[::2])
    left_length, right_length, wanted = f.parameters[1::2]
    waiting, taken = [f.variable(word) for word in left.load(0, BLOCK)], f.variable(BLOCK)
    last = smaller(left_length + right_length - BLOCK, wanted)
    with f.loop(0, last, BLOCK) as done:
        i, j = taken.get(), done + BLOCK - taken.get()
        a, b = left.after(i), right.after(j)
        is_left = (j >= right_length) | ((i < left_length) & _precedes(a.load(), b.load()))
        taken.set(i + is_left.to(I64) * BLOCK)
        following = Entries(select(is_left, a.address, b.address), words).load(0, BLOCK)
        low, high = [x.get() for x in waiting], [word.shuffle(range(BLOCK)[::-1]) for word in following]
        for _ in range(BLOCK.bit_length()):  # a bitonic merge, as perfect shuffles
            lanes, ordered = [i // 2 + i % 2 * BLOCK for i in range(2 * BLOCK)], _ordered(low, high)
            low, high = _picked(*ordered, lanes[:BLOCK]), _picked(*ordered, lanes[BLOCK:])
        result.after(done).store(0, low)
        for variable, word in zip(waiting, high, strict=True):
            variable.set(word)
    result.after(last).store(0, [x.get() for x in waiting])


def _precedes(a: Sequence[Reg], b: Sequence[Reg]) -> Reg:
    if len(a) == 1:
        return a[0] < b[0]
    is_tied = a[0].equals(b[0])  # LLVM makes slow AVX2 of logic on such wide masks
    return select(is_tied, a[1], a[0]) < select(is_tied, b[1], b[0])


def _ordered(a: Sequence[Reg], b: Sequence[Reg]) -> tuple[list[Reg], list[Reg]]:
    """The smaller entry of each lane, and the larger."""
    keep, pairs = _precedes(a, b), list(zip(a, b, strict=True))
    return [select(keep, x, y) for x, y in pairs], [select(keep, y, x) for x, y in pairs]


def _picked(a: Sequence[Reg], b: Sequence[Reg], lanes: Sequence[int]) -> list[Reg]:
    return [x.shuffle(lanes, y) for x, y in zip(a, b, strict=True)]

"""The positions of each row's smallest keys, and the order and the repeats of whole rows."""

from stolon.codegen.builder.values import Reg, select, smaller
from stolon.codegen.cpu.kernel import CpuKernel
from stolon.codegen.cpu.point import VectorPoint
from stolon.codegen.cpu.reduction import ROWS_AHEAD
from stolon.codegen.cpu.selection.sorting import WorkAreas, find_smallest, run_words
from stolon.codegen.expressions.lazy import Lazy
from stolon.codegen.expressions.terms import Buffer, accesses, cost
from stolon.core.dims import Dim, ceil_div, minimum
from stolon.core.dtypes import I64, U64, limits

HASH_BITS, GOLDEN_RATIO = 13, 0x9E3779B97F4A7C15


def smallest_by_merging(k: CpuKernel, keys: Lazy, result: Lazy, areas: WorkAreas) -> None:
    *rows, length = keys.shape
    wanted = result.shape[-1]
    with areas.share(k, rows, 128 + length // 2 + 16 * wanted) as (row, area):
        pitch = k.size(run_words(keys.dtype, wanted))
        best, count = find_smallest(k, keys, row, k.index(k.size(wanted)), area, pitch)
        with k.loop(0, count) as rank:
            VectorPoint(k, [*row, rank], 1).write(result.access, best.position(rank))


def smallest_by_insertion(k: CpuKernel, keys: Lazy, result: Lazy, groups: Dim) -> None:
    """Each lane has a row, and keeps its few best keys in registers. It goes backwards, so a tie can win."""
    (_, rows, length), wanted, lanes = keys.shape, result.shape[-1], k.target.lanes_for(keys.dtype)
    assert isinstance(wanted, int)
    with k.share([groups, ceil_div(rows, lanes)], length * (cost(keys.term) + 5 * wanted)) as (group, block):
        first, count = k.block(block, lanes, rows)
        mask, largest = k.first_lanes(count, lanes), k.constant(limits(keys.dtype)[1], keys.dtype, lanes)
        best = [(k.variable(largest), k.variable(largest)) for _ in range(wanted)]
        with k.loop(0, k.size(length)) as done:
            position = k.size(length - 1) - done
            key = VectorPoint(k, [group, first, position], lanes, mask, 1).value(keys.term)
            for x in accesses(keys.term):  # down a column, the hardware does not see the next lines coming
                if x.buffer and not x.lookups and x.strides[1] == 1:
                    k.element(x, [group, first, position - ROWS_AHEAD]).prefetch()
            moving = key, position.to(keys.dtype)
            for kept, place in best:
                held = kept.get(), place.get()
                yields = key <= held[0]
                kept.set(select(yields, moving[0], held[0]))
                place.set(select(yields, moving[1], held[1]))
                moving = select(yields, held[0], moving[0]), select(yields, held[1], moving[1])
        for rank, (_, place) in enumerate(best):
            VectorPoint(k, [group, first, rank], lanes, mask, 1).write(result.access, place.get().to(I64))


def earlier_equal(k: CpuKernel, keys: Lazy, result: Lazy) -> None:
    """Looks in a small hash table of recent rows, in which a newcomer replaces whatever it collides with."""
    with k.share([minimum(keys.shape[0], 1)], 1):
        table = k.scratch(I64, 1 << HASH_BITS)
        k.clear(table, 1 << HASH_BITS)
        with k.loop(0, k.size(keys.shape[0])) as row:
            mixed = k.variable(k.constant(0, U64))
            with k.loop(0, k.size(keys.shape[1])) as column:
                mixed.set((mixed.get() + k.element(keys, [row, column]).load().to(U64)) * GOLDEN_RATIO)
            slot = (mixed.get() >> 64 - HASH_BITS).to(I64)
            twin = table[slot]
            earliest = select(_compare(k, keys, twin, row).equals(0), twin, row)
            table[slot] = k.writes(result.buffer)[row] = earliest


def sort_rows(k: CpuKernel, keys: Lazy, result: Lazy, spare: Buffer) -> None:
    """A merge sort of the rows' numbers. Most comparisons end at the first key."""
    with k.share([minimum(keys.shape[0], 1)], 1):
        length, width = k.size(keys.shape[0]), k.variable(1)
        order, merged = k.writes(result.buffer), k.writes(spare)
        with k.loop(0, length) as index:
            order[index] = index
        with k.repeat() as leave_if:
            leave_if(width.get() >= length)
            with k.loop(0, length, width.get() * 2) as start:
                middle, end = (smaller(start + width.get() * runs, length) for runs in (1, 2))
                taken = k.variable(start)
                with k.loop(start, end) as index:
                    i, j = taken.get(), middle + index - taken.get()
                    a, b = order[i], order[smaller(j, end - 1)]
                    is_left = (j >= end) | ((i < middle) & (_compare(k, keys, a, b) <= 0))
                    merged[index] = select(is_left, a, b)
                    taken.set(i + is_left.to(I64))
                with k.loop(start, end) as index:
                    order[index] = merged[index]
            width.set(width.get() * 2)


def _compare(k: CpuKernel, keys: Lazy, a: Reg, b: Reg) -> Reg:
    """Two rows, as -1, 0 or 1."""
    column, sign = k.variable(0), k.variable(0)
    with k.repeat() as leave_if:
        leave_if((column.get() >= k.size(keys.shape[1])) | ~sign.get().equals(0))
        x, y = (k.element(keys, [row, column.get()]).load() for row in (a, b))
        sign.set((x > y).to(I64) - (x < y).to(I64))
        column.set(column.get() + 1)
    return sign.get()

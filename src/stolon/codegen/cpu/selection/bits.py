"""A mask as bits: packing it, counting what is set, and listing where that is."""

from collections.abc import Iterator
from contextlib import contextmanager

from stolon.codegen.builder.values import Index, Reg
from stolon.codegen.cpu.kernel import CpuKernel
from stolon.codegen.cpu.point import VectorPoint
from stolon.codegen.expressions.lazy import Lazy
from stolon.codegen.expressions.terms import cost
from stolon.core.dims import Shape, ceil_div, minimum
from stolon.core.dtypes import I64, U16
from stolon.ir.primitives.selection import WORD_BITS

LANES = 16
UNIT = 4096  # elements


def as_bits(k: CpuKernel, mask: Reg) -> Reg:
    return k.emit(f"bitcast {mask.splat(LANES)} to i16", U16).to(I64)


@contextmanager
def each_set_bit(k: CpuKernel, word: Reg) -> Iterator[Reg]:
    """Loops over their numbers, from the lowest."""
    left = k.variable(word)
    with k.repeat() as leave_if:
        leave_if(left.get().equals(0))
        yield k.call("llvm.cttz.i64", [left.get(), "i1 true"])
        left.set(left.get() & (left.get() - 1))


def pack_bits(k: CpuKernel, mask: Lazy, words: Lazy) -> None:
    (length,) = mask.shape
    with k.share([ceil_div(length, UNIT)], UNIT // k.lanes * (cost(mask.term) + 2)) as (unit,):
        start, count = k.block(unit, UNIT, length)
        result = k.writes(words.buffer)
        result[(start + count - 1) // WORD_BITS] = 0

        def step(offset: Index, used: Reg | None) -> None:
            flags = VectorPoint(k, [start + offset], LANES, used).value(mask.term)
            flags = flags if used is None else flags & used
            result.view(U16)[(start + offset) // LANES] = as_bits(k, flags).to(U16)

        k.each_vector(count, step, LANES)


def count_bits(k: CpuKernel, words: Lazy, result: Lazy) -> None:
    with k.share([1], 1):
        total = k.variable(0)
        with k.loop(0, k.size(words.shape[0])) as index:
            total.set(total.get() + k.call("llvm.ctpop.i64", [k.element(words, [index]).load()]))
        k.writes(result.buffer)[0] = total.get()


def locate_bits(k: CpuKernel, words: Lazy, result: Lazy, shape: Shape) -> None:
    """Only a bit in another row than the last one costs divisions."""
    *rows, width = shape
    with k.share([minimum(result.shape[1], 1)], 1):
        found, row_start, row = k.variable(0), k.variable(0), [k.variable(0) for _ in rows]
        words_at = k.loop(0, k.size(words.shape[0]))
        with words_at as index, each_set_bit(k, k.element(words, [index]).load()) as bit:
            position = index * WORD_BITS + bit
            if rows:
                with k.when(position - row_start.get() >= k.size(width)):
                    number = position // k.size(width)
                    row_start.set(number * k.size(width))
                    for variable, coordinate in zip(row, k.unravel(number, rows), strict=True):
                        variable.set(coordinate)
            for axis, coordinate in enumerate([*(x.get() for x in row), position - row_start.get()]):
                k.writes(result.buffer)[k.ravel([axis, found.get()], result.shape)] = coordinate
            found.set(found.get() + 1)

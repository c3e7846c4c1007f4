"""The register tile under every product: up to 6 rows by a few vectors of columns.

Each step broadcasts one element of each row and multiplies it into one row of a packed panel. Rows are
given by address, once for each tap of a window, so the same code serves dot, convolution and attention.
It is a function of its own, compiled once however many layers call it.
"""

from dataclasses import dataclass
from typing import NamedTuple

from stolon.backends.cpu.target import Target
from stolon.codegen.builder.llvm import CpuPointer, LlvmFunction, type_name
from stolon.codegen.builder.values import Index, Reg, least
from stolon.codegen.cpu.integers import multiply_add
from stolon.codegen.cpu.kernel import CACHE_LINE, CpuKernel
from stolon.codegen.cpu.sums import BlockedSums, run_length
from stolon.core.dtypes import I64, U8, DType, is_float

ROWS = 6
TABLE_WIDTH = 8  # addresses in the table for each tap: ROWS, rounded up to a vector
UNROLL = 4
STEPS_AHEAD, ROWS_AHEAD = 5, 32


def widest(target: Target) -> int:
    """Vectors across a tile: as many as leave registers for one panel row and a broadcast."""
    return (target.registers - 1) // (ROWS + 1)


def lanes_for(dtype: DType, target: Target) -> int:
    return target.vector_bytes // max(dtype.itemsize, 4)


class Operands(NamedTuple):
    rows: Index
    table: Index  # the address of [taps][TABLE_WIDTH] addresses of rows
    taps: Index
    start: Index  # the first element to take from each row
    depth: Index  # how many to take
    step: Index  # the distance between them
    panel: Index  # the address of [taps][depth][width]
    sums: Index  # the address of [rows][width]
    resume: Index  # non-zero to add to the sums, zero to replace them
    ahead: Index  # an address to prefetch from while computing
    pace: Index  # the bytes by which that moves at each step


@dataclass(frozen=True)
class Tile:
    dtype: DType
    vectors: int
    stored: DType  # the panel's type, which may be a 16-bit float
    step: int | None  # if it is known when compiling
    depth: int | None = None  # a short depth is unrolled whole
    factors: int = 1  # small integers in each 32-bit word; see `integers.py`
    streams: bool = True  # whether the panel comes from memory, so that the next is worth prefetching
    prefetch_gap: int | None = None  # if given, one prefetch a step, in turn from UNROLL runs this far apart
    pitch: int | None = None  # between the panel's rows, if it is read where it lies
    crosswise: bool = False  # whether the rows are neighbours in memory, as a transposed matrix's are

    def lanes(self, target: Target) -> int:
        return lanes_for(self.dtype, target)

    def call(self, k: CpuKernel, operands: Operands) -> None:
        name = "_".join(map(str, ("tile", *vars(self).values())))  # LLVM's names may hold a minus sign
        k.call_helper(name, operands, self._define)

    def _define(self, f: LlvmFunction) -> None:
        operands = Operands(*f.parameters)
        for rows in range(ROWS, 0, -1):
            with f.when(f.index(operands.rows).equals(rows)):
                self._multiply(f, operands, rows)

    def _multiply(self, f: LlvmFunction, given: Operands, rows: int) -> None:
        lanes = self.lanes(f.target)
        width = self.vectors * lanes
        sums = BlockedSums(
            f, CpuPointer.at(f.index(given.sums), self.dtype), rows, self.vectors, lanes, given.resume
        )
        depth, step = self.depth or given.depth, given.step if self.step is None else self.step
        lines = -(-width * self.stored.itemsize // CACHE_LINE)
        prefetches = lines if rows < ROWS - 1 else -(-lines // 2)
        prefetches = prefetches if self.prefetch_gap is None else 1
        pitch = width if self.pitch is None else self.pitch
        level = 1 if rows <= 2 else 2  # so few rows are a stream, and need each line soon
        ahead, gap = f.variable(given.ahead), given.pace // prefetches
        length = run_length(f, f.index(depth), UNROLL)
        with f.loop(0, given.taps) as tap:
            table = CpuPointer.at(f.index(given.table), I64) + tap * TABLE_WIDTH
            left = [
                CpuPointer.at((table + row).load(), self.dtype) + given.start * step for row in range(rows)
            ]
            left = [left[0] + row for row in range(rows)] if self.crosswise else left
            panel = CpuPointer.at(f.index(given.panel), self.stored) + tap * depth * pitch

            def advance(first: Index, count: int) -> None:
                for position in range(count):
                    run = CpuPointer.at(ahead.get(), U8) + position % UNROLL * (self.prefetch_gap or 0)
                    for line in range(prefetches * self.streams):
                        (run + gap * line).prefetch(level)
                    if self.crosswise:
                        _prefetch_crosswise(left[0], first + position, step, far=position % 2 == 0)
                    ahead.set(ahead.get() + given.pace)
                    across = panel + first * pitch + position * pitch
                    right = [(across + vector * lanes).load(lanes) for vector in range(self.vectors)]
                    for row in range(rows):
                        element: Reg = (left[row] + (first + position) * step).load().splat(lanes)
                        for vector in range(self.vectors):
                            total = sums.registers[row, vector]
                            total.set(
                                pinned(f, multiply_add(element, right[vector], total.get(), self.factors))
                            )

            def walk(start: Index, stop: Index) -> None:
                unrolled = stop & -UNROLL if rows == ROWS else start
                if rows == ROWS:
                    with f.loop(start, unrolled, UNROLL) as first:
                        advance(first, UNROLL)
                with f.loop(unrolled, stop) as first:
                    advance(first, 1)

            if self.depth:
                advance(0, self.depth)
            elif is_float(self.dtype):
                with f.loop(0, depth, length) as start:
                    stop = least(start + length, depth)
                    sums.make_room(stop - start)
                    walk(start, stop)
            else:
                walk(0, depth)
        sums.save()


def _prefetch_crosswise(row: CpuPointer, position: Index, step: Index, *, far: bool) -> None:
    """No hardware prefetcher follows so long a stride: fetch for this tile soon, and for later ones too.

    Tiles that start in the two halves of a cache line take the even and the odd steps, which halves the rate.
    """
    (row + (position + STEPS_AHEAD) * step + ROWS // 2).prefetch(1)
    if far:
        half = (row.address // (CACHE_LINE // 2)) & 1
        (row + (position + half) * step + ROWS_AHEAD).prefetch()


def pinned(f: LlvmFunction, value: Reg) -> Reg:
    """Holds an instruction in its place. LLVM would hoist the next steps' loads, and run out of registers."""
    kind = "w" if not f.target.is_x86 else "v" if f.target.registers == 32 else "x"
    result = type_name(value.dtype, value.lanes)
    return f.emit(f'call {result} asm sideeffect "", "={kind},0"({value})', value.dtype, value.lanes)

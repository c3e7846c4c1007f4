"""The register tile under every matmul: a few rows by a few vectors of columns.

Each step broadcasts one element of each row and multiplies it into one row of a packed panel. Rows are
given by address, once for each tap of a window, so the same code serves dot, convolution and attention.
It is a function of its own, compiled once however many layers call it.
"""

from dataclasses import dataclass
from typing import NamedTuple

from stolon.codegen.builder.llvm import CpuPointer, LlvmFunction, type_name
from stolon.codegen.builder.values import Index, Reg, least
from stolon.codegen.cpu.kernel import CACHE_LINE, CpuKernel
from stolon.codegen.cpu.matmul.sums import BlockedSums, run_length
from stolon.codegen.formats.format import TileShape, WeightFormat
from stolon.core.dtypes import F32, I64, U8, is_float

FLOATS = WeightFormat(F32, F32)
UNROLL = 4
STEPS_AHEAD, ROWS_AHEAD = 5, 32


class Operands(NamedTuple):
    rows: Index
    table: Index  # the address of [taps][table_width] addresses of rows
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
    format: WeightFormat
    shape: TileShape
    step: int | None  # if it is known when compiling
    depth: int | None = None  # a short depth is unrolled whole
    streams: bool = True  # whether the panel comes from memory, so that the next is worth prefetching
    prefetch_gap: int | None = None  # if given, one prefetch a step, in turn from UNROLL runs this far apart
    pitch: int | None = None  # between the panel's rows, if it is read where it lies
    crosswise: bool = False  # whether the rows are neighbours in memory, as a transposed matrix's are
    sums_pitch: int | None = None  # between the rows of the sums, if those are part of a wider matrix

    def call(self, k: CpuKernel, operands: Operands) -> None:
        name = "_".join(map(str, ("tile", self.format, *self.shape, *list(vars(self).values())[2:])))
        k.call_helper(name, operands, self._define)

    def _define(self, f: LlvmFunction) -> None:
        operands = Operands(*f.parameters)
        for rows in range(self.shape.rows, 0, -1):
            with f.when(f.index(operands.rows).equals(rows)):
                self._multiply(f, operands, rows)

    def _multiply(self, f: LlvmFunction, given: Operands, rows: int) -> None:
        format, (tallest, vectors, lanes) = self.format, self.shape
        length = format.row_length(self.shape.width)
        out, shape = CpuPointer.at(f.index(given.sums), format.dtype), self.shape._replace(rows=rows)
        sums = BlockedSums(f, out, shape, self.sums_pitch or shape.width, given.resume)
        depth, step = self.depth or given.depth, given.step if self.step is None else self.step
        lines = -(-length * format.stored.itemsize // CACHE_LINE)
        prefetches = lines if rows < tallest - 1 else -(-lines // 2)
        prefetches = prefetches if self.prefetch_gap is None else 1
        pitch = length if self.pitch is None else self.pitch
        level = 1 if rows <= 2 else 2  # so few rows are a stream, and need each line soon
        ahead, gap = f.variable(given.ahead), given.pace // prefetches
        run = run_length(f, f.index(depth), UNROLL)
        with f.loop(0, given.taps) as tap:
            table = CpuPointer.at(f.index(given.table), I64) + tap * self.shape.table_width
            left = [
                CpuPointer.at((table + row).load(), format.dtype) + given.start * step for row in range(rows)
            ]
            left = [left[0] + row for row in range(rows)] if self.crosswise else left
            panel = CpuPointer.at(f.index(given.panel), format.stored) + tap * depth * pitch

            def advance(first: Index, count: int) -> None:
                for position in range(count):
                    line = CpuPointer.at(ahead.get(), U8) + position % UNROLL * (self.prefetch_gap or 0)
                    for number in range(prefetches * self.streams):
                        (line + gap * number).prefetch(level)
                    if self.crosswise:
                        _prefetch_crosswise(left[0], tallest, first + position, step, far=position % 2 == 0)
                    ahead.set(ahead.get() + given.pace)
                    across = panel + first * pitch + position * pitch
                    right = [format.load(across, vector * lanes, lanes) for vector in range(vectors)]
                    for row in range(rows):
                        element: Reg = (left[row] + (first + position) * step).load().splat(lanes)
                        for vector in range(vectors):
                            total = sums.registers[row, vector]
                            total.set(pinned(f, format.multiply_add(element, right[vector], total.get())))

            def walk(start: Index, stop: Index) -> None:
                unrolled = stop & -UNROLL if rows == tallest else start
                if rows == tallest:
                    with f.loop(start, unrolled, UNROLL) as first:
                        advance(first, UNROLL)
                with f.loop(unrolled, stop) as first:
                    advance(first, 1)

            if self.depth:
                advance(0, self.depth)
            elif is_float(format.dtype):
                with f.loop(0, depth, run) as start:
                    stop = least(start + run, depth)
                    sums.make_room(stop - start)
                    walk(start, stop)
            else:
                walk(0, depth)
        sums.save()


def _prefetch_crosswise(row: CpuPointer, rows: int, position: Index, step: Index, *, far: bool) -> None:
    """No hardware prefetcher follows so long a stride: fetch for this tile soon, and for later ones too.

    Tiles that start in the two halves of a cache line take the even and the odd steps, which halves the rate.
    """
    (row + (position + STEPS_AHEAD) * step + rows // 2).prefetch(1)
    if far:
        half = (row.address // (CACHE_LINE // 2)) & 1
        (row + (position + half) * step + ROWS_AHEAD).prefetch()


def pinned(f: LlvmFunction, value: Reg) -> Reg:
    """Holds an instruction in its place. LLVM would hoist the next steps' loads, and run out of registers."""
    kind = "w" if not f.target.is_x86 else "v" if f.target.registers == 32 else "x"
    result = type_name(value.dtype, value.lanes)
    return f.emit(f'call {result} asm sideeffect "", "={kind},0"({value})', value.dtype, value.lanes)

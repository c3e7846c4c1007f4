"""A matmul whose weights stay packed in blocks of a few bits.

A unit is a block of rows by one panel. With float32 rows it widens the panel a short chunk at a time, which
stays in the first cache, and runs the ordinary register tile on that. With rows that were rounded to bytes,
`ByteTile` multiplies the levels as they are. Either way a row's result does not depend on the other rows.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from stolon.codegen.builder.llvm import CpuPointer
from stolon.codegen.builder.values import Index, least
from stolon.codegen.cpu.epilogue import RowEpilogue
from stolon.codegen.cpu.kernel import CACHE_LINE, CpuKernel
from stolon.codegen.cpu.matmul.byte_tile import ByteTile
from stolon.codegen.cpu.matmul.panels import STREAM_DISTANCE
from stolon.codegen.cpu.matmul.tile import ADDRESSES, FLOATS, LONGEST_RUN, Operands, Tile, list_rows
from stolon.codegen.expressions.lazy import Lazy
from stolon.codegen.expressions.terms import Buffer
from stolon.codegen.formats.blocks import BlockFormat
from stolon.codegen.formats.format import is_worth_dividing
from stolon.core.dims import Dim, ceil_div, maximum, minimum
from stolon.core.dtypes import F32, I64

TALLEST_BLOCK = 144  # rows, which share the second cache with a panel


@dataclass(frozen=True)
class PackedMatrix:
    format: BlockFormat
    packed: Buffer
    depth: int
    columns: int

    @property
    def blocks(self) -> int:
        return -(-self.depth // self.format.block)


@dataclass(frozen=True)
class _Unit:
    """`rows` rows from `top` on, by one panel. Its methods count rows from `top`."""

    k: CpuKernel
    epilogue: RowEpilogue
    right: PackedMatrix
    top: Index
    rows: Index
    panel: CpuPointer
    columns: tuple[Index, Index]  # the first, and how many

    def prefetch(self, first: Index, count: Index) -> None:
        self.epilogue.prefetch(self.k, self.top + first, self.columns[0], count, self.right.format.width)

    def finish(self, first: Index, count: Index, sums: CpuPointer) -> None:
        k, width, whole = self.k, self.right.format.width, self.right.columns % self.k.lanes == 0
        with k.loop(0, count) as row:
            self.epilogue.write(k, self.top + first + row, *self.columns, sums + row * width, whole)


def float_matmul(k: CpuKernel, epilogue: RowEpilogue, left: Lazy, right: PackedMatrix) -> None:
    """`left` is [rows, depth], and contiguous along the depth."""
    format, shape = right.format, FLOATS.largest_tile(k.target)
    tile, chunk = Tile(FLOATS, shape, step=1, streams=False), max(LONGEST_RUN // format.block, 1)
    floats = k.scratch(F32, chunk * format.block * format.width)
    table, sums = k.scratch(I64, shape.rows + ADDRESSES), k.scratch(F32, TALLEST_BLOCK * format.width)
    units = _units(k, epilogue, left.shape[0], shape.rows, right)
    with units as unit, k.loop(0, right.blocks, chunk) as first:
        with k.loop(0, least(right.blocks - first, chunk)) as block:
            source = unit.panel + (first + block) * format.block_words
            _widen(k, format, source, floats + block * format.block * format.width)
        start, is_last = first * format.block, first + chunk >= right.blocks
        depth = least(right.depth - start, chunk * format.block)
        with k.loop(0, unit.rows, shape.rows) as row:
            corner = k.element(left, [unit.top + row, 0])
            list_rows(k, table, corner, k.size(left.access.strides[0]), shape.rows)
            height, results = least(unit.rows - row, shape.rows), sums + row * format.width
            with k.when(is_last):
                unit.prefetch(row, height)
            operands = Operands(height, table.address, depth, floats.address, results.address, first, start)
            tile.call(k, operands)
            with k.when(is_last):
                unit.finish(row, height, results)


def byte_matmul(k: CpuKernel, epilogue: RowEpilogue, left: Lazy, right: PackedMatrix) -> None:
    """`left` is [rows, words], as `rounded_rows` gives it."""
    tile, tallest = ByteTile(right.format, right.blocks), ByteTile.shape(k.target).rows
    sums = k.scratch(F32, tallest * right.format.width)
    with _units(k, epilogue, left.shape[0], tallest, right) as unit, k.loop(0, unit.rows, tallest) as row:
        unit.prefetch(row, height := least(unit.rows - row, tallest))
        tile.call(k, height, k.element(left, [unit.top + row, 0]), unit.panel, sums)
        unit.finish(row, height, sums)


@contextmanager
def _units(
    k: CpuKernel, epilogue: RowEpilogue, rows: Dim, height: int, right: PackedMatrix
) -> Iterator[_Unit]:
    width, count = right.format.width, -(-right.columns // right.format.width)
    first_panel, panels = k.in_pieces(right.packed, count) if is_worth_dividing(right.packed) else (0, count)
    blocks, k.flops = ceil_div(rows, TALLEST_BLOCK), 2 * rows * right.columns * right.depth
    tall = minimum(ceil_div(ceil_div(rows, height), maximum(blocks, 1)) * height, TALLEST_BLOCK)
    with k.share([blocks, panels], tall * width // k.lanes * right.depth // 2) as (block, panel):
        words = k.reads(right.packed) + panel * right.blocks * right.format.block_words
        columns = k.block(first_panel + panel, width, right.columns)
        yield _Unit(k, epilogue, right, *k.block(block, tall, rows), words, columns)


def _widen(k: CpuKernel, format: BlockFormat, block: CpuPointer, floats: CpuPointer) -> None:
    with k.loop(0, format.block_words, CACHE_LINE // 4) as word:
        (block + word + STREAM_DISTANCE // 4).prefetch()
    with k.loop(0, format.width, k.lanes) as column:
        parameters = format.parameters(block, column, k.lanes)
        with k.loop(0, format.level_rows) as row:
            words, place = format.levels(block + column, row, k.lanes), floats + column
            for position in range(format.per_word):
                step = row * format.per_word + position
                (place + step * format.width).store(format.weights(words, position, *parameters(step)))

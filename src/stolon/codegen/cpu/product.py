"""Dot and convolution, which are one kernel: a convolution's rows are its output pixels, read in place.

A unit is a block of rows by one panel of columns. It runs register tiles down the block, a chunk of
the depth at a time, and prefetches the next chunk of weights meanwhile. The depth is never split
between threads, so every sum has one order.
"""

import math
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from stolon.codegen.cpu.epilogue import Epilogue
from stolon.codegen.cpu.kernel import Kernel
from stolon.codegen.cpu.panels import Panels
from stolon.codegen.cpu.point import Point
from stolon.codegen.cpu.tile import ROWS, TABLE_WIDTH, Operands, Tile
from stolon.codegen.lazy import Lazy
from stolon.codegen.llvm.pointer import Pointer
from stolon.codegen.llvm.registers import Index, Reg, least, select
from stolon.core.dims import Dim, Shape, bounds, ceil_div, maximum, minimum
from stolon.core.dims import product as volume
from stolon.core.dtypes import I64, U64
from stolon.ir.window import Window

BLOCK_TILES = 24  # the most tiles in a block of rows
CHUNK_BYTES = 128 << 10  # of a panel: this chunk and the next share the L2 cache with the block's rows
STREAM_DISTANCE = 4096  # how far ahead a single tile prefetches


@dataclass(frozen=True)
class Rows:
    """The left side of a product. `data` is [*batch, *rows, depth].

    With a window, the last of the row axes are the spatial ones, and the rows are the window's positions.
    """

    data: Lazy
    batch_rank: int
    window: Window | None = None

    @property
    def extents(self) -> Shape:
        shape = self.data.shape[self.batch_rank : -1]
        if self.window is None:
            return shape
        spatial = len(self.window.sizes)
        return (*shape[:-spatial], *self.window.positions(shape[-spatial:]))

    @property
    def taps(self) -> int:
        return math.prod(self.window.sizes) if self.window else 1


def product(k: Kernel, epilogue: Epilogue, left: Rows, right: Panels, grouped: bool) -> None:
    """The results of a batch lie one below another, or side by side if they are `grouped`."""
    batch, depth, dtype = left.data.shape[: left.batch_rank], left.data.shape[-1], left.data.dtype
    rows, columns, step = volume(left.extents), right.matrix.shape[-1], left.data.access.strides[-1]
    short = depth if isinstance(depth, int) and 0 < depth < 8 else None
    tile = Tile(dtype, right.vectors, dtype, step in (0, 1) and (step == 1 or depth == 1), short)
    lanes = tile.lanes(k.target)
    width = tile.vectors * lanes
    k.flops = 2 * volume(batch) * rows * columns * depth * left.taps

    blocks = ceil_div(rows, ROWS * BLOCK_TILES)
    block_tiles = minimum(ceil_div(ceil_div(rows, ROWS), maximum(blocks, 1)), BLOCK_TILES)
    chunks = _Chunks(left.taps, depth, CHUNK_BYTES // (width * dtype.itemsize))
    table = k.scratch(I64, BLOCK_TILES * left.taps * TABLE_WIDTH)
    sums = k.scratch(dtype, ROWS * width * (1 if chunks.single else BLOCK_TILES))
    cost = block_tiles * ROWS * tile.vectors * (depth * left.taps // 2 + epilogue.work.cost + 4)

    with k.share([*batch, blocks, ceil_div(columns, width)], cost) as (*group, block, panel):
        top, height = k.block(block, block_tiles * ROWS, rows)
        first_column, count = k.block(panel, width, columns)
        number = k.offset(group, [volume(batch[axis + 1 :]) for axis in range(len(batch))])
        row_shift, column_shift = (0, number * k.size(columns)) if grouped else (number * k.size(rows), 0)
        tiles = (k.index(height) + (ROWS - 1)) // ROWS
        with k.loop(0, tiles) as index:
            _address_rows(k, left, group, top + index * ROWS, table + index * (left.taps * TABLE_WIDTH))

        with k.loop(0, k.size(chunks.count)) as chunk:
            tap, taps, start, length = chunks.bounds(k, chunk)
            weights = _Chunk(
                k, right, tile, [*group, panel], tap * k.size(depth) + start, taps * length, tiles
            )
            weights.prepare(chunks.longest, first_column, count)
            with k.loop(0, tiles) as index:
                filled = least(height - index * ROWS, ROWS)
                results = sums if chunks.single else sums + index * (ROWS * width)
                addresses = table + (index * left.taps + tap) * TABLE_WIDTH
                shared = (filled, addresses.address, taps, start, length, k.size(step))
                weights.multiply(index, Operands(*shared, 0, results.address, chunk, 0, 0))
                with k.when(chunk.equals(k.size(chunks.count - 1))), k.loop(0, filled) as row:
                    place = row_shift + top + index * ROWS + row, column_shift + first_column
                    epilogue.write(k, *place, count, results + row * width, columns % lanes == 0)


class _Chunks:
    """Cuts [taps][depth] into contiguous runs of about `most` steps: several taps, or part of one."""

    def __init__(self, taps: int, depth: Dim, most: int) -> None:
        self.taps, self.depth = taps, depth
        self.parts = 1 if bounds(depth)[1] <= most else maximum(ceil_div(depth, most), 1)
        self.length = ceil_div(depth, self.parts) if isinstance(depth, int) else most
        fitting = max(1, most // max(depth, 1)) if isinstance(depth, int) else 1
        self.group = -(-taps // -(-taps // fitting))
        self.count = -(-taps // self.group) * self.parts
        self.single = self.count == 1
        self.longest = self.group * self.length

    def bounds(self, k: Kernel, chunk: Reg) -> tuple[Index, Index, Index, Index]:
        group, part = k.unravel(chunk, [-(-self.taps // self.group), self.parts])
        return *k.block(group, self.group, self.taps), *k.block(part, self.length, self.depth)


class _Chunk:
    """`steps` rows of one panel, and the way in which `tiles` tiles read them."""

    def __init__(
        self,
        k: Kernel,
        panels: Panels,
        tile: Tile,
        indices: list[Index],
        first: Index,
        steps: Index,
        tiles: Reg,
    ) -> None:
        self.k, self.panels, self.tile, self.indices = k, panels, tile, indices
        self.first, self.steps, self.tiles = first, steps, tiles
        self.lanes = tile.lanes(k.target)
        self.width = tile.vectors * self.lanes

    def prepare(self, longest: Dim, first_column: Index, count: Index) -> None:
        k, packed = self.k, self.panels.packed
        if packed is None:
            self.source = self.ready = k.scratch(self.tile.dtype, longest * self.width)
            self._pack(first_column, count)
            return
        *batch, depth, columns = self.panels.matrix.shape
        layout = Lazy.dense(packed, (*batch, ceil_div(columns, self.width), depth, self.width))
        self.source = k.reads(packed) + k.offset([*self.indices, self.first, 0], layout.access.strides)
        self.ready = self.source
        if packed.dtype != self.tile.dtype:  # widened once for many tiles; a single one does it in registers
            self.ready = k.scratch(self.tile.dtype, longest * self.width)
            with k.when(self.tiles > 1), k.loop(0, self.steps * self.width, self.width) as row:
                for lane in range(0, self.width, self.lanes):
                    (self.ready + row + lane).store((self.source + row + lane).load(self.lanes))

    def multiply(self, index: Reg, operands: Operands) -> None:
        k, source = self.k, self.source
        row_bytes = self.width * source.dtype.itemsize
        pace = row_bytes // self.tiles if self.panels.packed else 0
        following = source.address + (index * pace + row_bytes) * self.steps
        ahead = select(self.tiles > 1, following, source.address + STREAM_DISTANCE)
        operands = operands._replace(panel=self.ready.address, ahead=ahead, pace=pace)
        if source.dtype == self.tile.dtype:
            self.tile.call(k, operands)
            return
        with k.when(self.tiles > 1):
            self.tile.call(k, operands)
        with k.when(self.tiles <= 1):
            narrow = Tile(
                self.tile.dtype, self.tile.vectors, source.dtype, self.tile.contiguous, self.tile.depth
            )
            narrow.call(k, operands._replace(panel=source.address))

    def _pack(self, first_column: Index, count: Index) -> None:
        k = self.k
        with k.loop(0, self.steps) as row, k.loop(0, self.width, self.lanes) as lane:
            mask = k.first_lanes(count - lane, self.lanes)
            point = Point(
                k, [*self.indices[:-1], self.first + row, first_column + lane], -1, self.lanes, mask
            )
            (self.ready + row * self.width + lane).store(
                point.value(self.panels.matrix.term).splat(self.lanes)
            )


def _address_rows(k: Kernel, left: Rows, group: list[Index], first: Reg, table: Pointer) -> None:
    """Fill [taps][TABLE_WIDTH] with the addresses of rows from `first` on. Padding is a row of zeros."""
    data, window, extents = left.data, left.window, left.extents
    strides = [stride * data.dtype.itemsize for stride in data.access.strides]
    origin = k.reads(data.buffer).address + k.offset(
        group, strides[: len(group)], data.access.offset * data.dtype.itemsize
    )
    point = _consecutive_points(k, first, extents)
    if window is None:
        table.store((origin + k.offset(point, strides[len(group) : -1])).splat(TABLE_WIDTH))
        return
    outer = len(extents) - len(window.sizes)
    inside = None
    with ExitStack() as loops:
        slot: Index = 0
        for axis, (size, stride, gap, (low, high)) in enumerate(zip(*window, strict=True), outer):
            tap = loops.enter_context(k.loop(0, size)) if size > 1 else 0
            point[axis], slot = point[axis] * stride + (tap * gap - k.size(low)), slot * size + tap
            if (low, high) != (0, 0):
                within = point[axis].view(U64) < k.index(k.size(data.shape[len(group) + axis])).view(U64)
                inside = within if inside is None else inside & within
        addresses = (origin + k.offset(point, strides[len(group) : -1])).splat(TABLE_WIDTH)
        if inside is not None:
            zeros = Lazy.constant(np.zeros(bounds(data.shape[-1])[1], data.dtype))
            addresses = select(inside, addresses, k.reads(zeros.buffer).address)
        (table + slot * TABLE_WIDTH).store(addresses)


def _consecutive_points(k: Kernel, first: Reg, extents: Shape) -> list[Reg]:
    """The coordinates of a tile's rows, in lanes. Most tiles do not wrap, and need one division."""
    lanes = k.vector(range(TABLE_WIDTH), I64)
    long = [axis for axis, extent in enumerate(extents) if extent != 1] or [len(extents) - 1]
    start = [k.index(index) for index in k.unravel(first, extents)]
    point = [
        k.variable((index + (lanes if axis == long[-1] else 0)).splat(TABLE_WIDTH))
        for axis, index in enumerate(start)
    ]
    if len(long) > 1:
        with k.when(start[long[-1]] + ROWS > k.size(extents[long[-1]])):
            for variable, index in zip(point, k.unravel(first + lanes, extents), strict=True):
                variable.set(index)
    return [variable.get() for variable in point]

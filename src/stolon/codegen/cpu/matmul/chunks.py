"""How a matmul walks down a panel of weights: a chunk at a time, with the next one on its way."""

from dataclasses import replace

from stolon.codegen.builder.values import Index, Reg, least, select
from stolon.codegen.cpu.kernel import CpuKernel
from stolon.codegen.cpu.matmul.panels import Panels
from stolon.codegen.cpu.matmul.tile import Operands, Tile
from stolon.codegen.expressions.lazy import Lazy
from stolon.core.dims import Dim, bounds, ceil_div, maximum

STREAM_DISTANCE = 4096  # how far ahead a single tile prefetches


class Chunks:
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

    def bounds(self, k: CpuKernel, chunk: Reg) -> tuple[Index, Index, Index, Index]:
        group, part = k.unravel(chunk, [-(-self.taps // self.group), self.parts])
        taps, (start, length) = k.block(group, self.group, self.taps), k.block(part, self.length, self.depth)
        if isinstance(length, int) and not isinstance(self.depth, int):  # a depth of 0 has a chunk too
            length = least(k.size(self.depth), length)
        return *taps, start, length


class PanelReader:
    """Feeds `tiles` tiles from panels that were packed when compiling. They prefetch the next chunk."""

    def __init__(
        self, k: CpuKernel, panels: Panels, tile: Tile, group: list[Index], longest: Dim, tiles: Reg
    ) -> None:
        assert panels.packed is not None
        self.k, self.panels, self.tile, self.group, self.tiles = k, panels, tile, group, tiles
        self.packed, self.longest = panels.packed, longest
        self.width, self.row_length = tile.shape.width, panels.format.row_length(tile.shape.width)

    def prepare(self, panel: Index, first: Index, steps: Index) -> None:
        k, packed, self.steps = self.k, self.packed, steps
        *batch, depth, columns = self.panels.matrix.shape
        layout = Lazy.dense(packed, (*batch, ceil_div(columns, self.width), depth, self.row_length))
        self.source = k.reads(packed) + k.offset([*self.group, panel, first, 0], layout.access.strides)
        self.ready = self.source
        format, lanes = self.panels.format, self.tile.shape.lanes
        if format != self.tile.format:  # unpacked once for many tiles; a single one does it in registers
            self.ready = k.scratch(format.dtype, self.longest * self.width)
            with k.when(self.tiles > 1), k.loop(0, steps) as step:
                for column in range(0, self.width, lanes):
                    weights = format.load(self.source + step * self.row_length, column, lanes)
                    self.ready[step * self.width + column] = weights

    def multiply(self, index: Reg, operands: Operands) -> None:
        k, source = self.k, self.source
        row_bytes = self.row_length * source.dtype.itemsize
        pace = row_bytes // self.tiles
        following = source.address + (index * pace + row_bytes) * self.steps
        ahead = select(self.tiles > 1, following, source.address + STREAM_DISTANCE)
        if self.panels.warm:  # a single tile's prefetches would only compete with its loads
            ahead = select(self.tiles > 1, ahead, k.index(operands.sums))
            pace = select(self.tiles > 1, k.index(pace), 0)
        operands = operands._replace(panel=self.ready.address, ahead=ahead, pace=pace)
        if self.panels.format == self.tile.format:
            self.tile.call(k, operands)
            return
        with k.when(self.tiles > 1):
            self.tile.call(k, operands)
        with k.when(self.tiles <= 1):
            replace(self.tile, format=self.panels.format).call(k, operands._replace(panel=source.address))

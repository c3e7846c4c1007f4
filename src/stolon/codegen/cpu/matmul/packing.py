"""A matmul's right side when it is no constant, as in training: packed in the cache, a chunk at a time."""

from dataclasses import replace

from stolon.codegen.builder.values import Index, Reg, select
from stolon.codegen.cpu.kernel import CpuKernel
from stolon.codegen.cpu.matmul.panels import Panels
from stolon.codegen.cpu.matmul.tile import UNROLL, Operands, Tile
from stolon.codegen.cpu.point import VectorPoint
from stolon.codegen.cpu.transpose import transpose
from stolon.core.dims import Dim, ceil_div
from stolon.core.dtypes import F32

FEW_TILES = 12  # these read the matrix where it lies, since a copy would cost more than it saves

Corner = tuple[Index, Index]  # a row and a column


class Packer:
    """Feeds `tiles` tiles from panels that it packs as they are needed."""

    def __init__(
        self, k: CpuKernel, right: Panels, tile: Tile, group: list[Index], longest: Dim, tiles: Reg
    ) -> None:
        self.k, self.group = k, group
        self.matrix = matrix = right.matrix
        self.lanes, self.width = tile.shape.lanes, tile.shape.width
        self.ready = k.scratch(tile.format.dtype, ceil_div(longest, self.lanes) * self.lanes * self.width)
        self.is_whole = matrix.shape[-1] % self.width == 0
        down, self.across = matrix.access.strides[-2:]
        self.is_transposed = matrix.dtype == F32 and down == 1 and self.across not in (0, 1)
        self.tile, self.in_place = replace(tile, streams=False), None
        if self.is_transposed and isinstance(self.across, int):
            self.tile = replace(tile, prefetch_gap=self.across * F32.itemsize)
        elif self.is_whole and self.across == 1 and isinstance(down, int):
            self.in_place = replace(self.tile, pitch=down)
        self.packs = tiles > (FEW_TILES if self.in_place else 0)

    def prepare(self, corner: Corner, steps: Index, count: Index, following: Corner) -> None:
        """Take `steps` rows and `count` columns. `following` is where the next call will start."""
        self.source = self.k.element(self.matrix, [*self.group, *corner])
        self.following = self.k.element(self.matrix, [*self.group, *following])
        if self.is_transposed:
            self._transpose(steps, count)
        else:
            self._copy(corner, steps, count)

    def multiply(self, index: Reg, operands: Operands) -> None:
        """One tile."""
        k = self.k
        if self.tile.streams:  # each of the first tiles fetches a few of the following columns
            fetches = index < self.width // UNROLL
            columns = self.following + index * k.size(self.across * UNROLL)
            ahead = select(fetches, columns.address, k.index(operands.sums))
            operands = operands._replace(ahead=ahead, pace=select(fetches, k.index(F32.itemsize), 0))
        with k.when(self.packs):
            self.tile.call(k, operands._replace(panel=self.ready.address))
        if self.in_place:
            with k.when(~self.packs):
                self.in_place.call(k, operands._replace(panel=self.source.address))

    def _copy(self, corner: Corner, steps: Index, count: Index) -> None:
        k, (top, left) = self.k, corner
        with k.when(self.packs), k.loop(0, steps) as row:
            for lane in range(0, self.width, self.lanes):
                mask = None if self.is_whole else k.first_lanes(count - lane, self.lanes)
                point = VectorPoint(k, [*self.group, top + row, left + lane], self.lanes, mask)
                (self.ready + row * self.width + lane).store(point.value(self.matrix.term).splat(self.lanes))

    def _transpose(self, steps: Index, count: Index) -> None:
        k = self.k
        if not self.is_whole:  # what the scratch held may be subnormal, and so slow
            with k.when(k.index(count) < self.width):
                k.clear(self.ready, steps * self.width)
        transpose(k, self.source, k.size(self.across), count, steps, self.ready, self.width)

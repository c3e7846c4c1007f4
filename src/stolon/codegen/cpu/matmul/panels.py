"""The right side of a matmul, cut into panels of columns: [batch][panel][depth][width]."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from stolon.backends.cpu.target import Target
from stolon.codegen.builder.values import Index, Reg, select
from stolon.codegen.cpu.kernel import CpuKernel
from stolon.codegen.cpu.lookahead import Upcoming
from stolon.codegen.cpu.matmul.folding import best_fold, folded
from stolon.codegen.cpu.matmul.tile import Operands, Tile
from stolon.codegen.expressions.lazy import Lazy, typical
from stolon.codegen.expressions.terms import Buffer
from stolon.codegen.formats.format import TileShape, WeightFormat
from stolon.codegen.formats.halves import Halves
from stolon.codegen.schedule.tied_tables import are_subnormal
from stolon.core.dims import Dim, ceil_div
from stolon.core.dtypes import F32, Array
from stolon.storage.pieces import pieces

STREAM_DISTANCE = 4096  # how far ahead a single tile prefetches
CHAINS = 4  # of multiply-adds, which keep up with the L2 cache
LARGEST_FOLDED = 1 << 20  # elements, since folding holds them all in memory


@dataclass(frozen=True)
class Panels:
    matrix: Lazy  # [*batch, depth, columns]
    format: WeightFormat
    tile: TileShape
    packed: Buffer | None  # made when compiling, if the matrix is constant; otherwise the kernel packs
    warm: bool = False  # read at every turn of a loop, and so already in a cache
    fold: int = 1  # the lanes that each column has

    @property
    def count(self) -> Dim:
        return ceil_div(self.matrix.shape[-1], self.tile.width)

    @property
    def nbytes(self) -> int:
        return typical(self.packed.count) * self.packed.dtype.itemsize if self.packed else 0


def cut_into_panels(
    matrix: Lazy, format: WeightFormat, target: Target, run: Dim = 0, *, warm: bool = False
) -> Panels:
    """`run` is the length of the left side's contiguous runs along the depth, if it has any."""
    tile, fold, (depth, columns) = format.largest_tile(target), 1, matrix.shape[-2:]
    is_small = matrix.is_constant and 0 < typical(depth * columns) <= LARGEST_FOLDED
    if is_small and run != 0 and type(format) in (Halves, WeightFormat) and format.dtype == F32:
        _, fold = best_fold(typical(run), typical(depth) // typical(run), typical(columns), target)
    if fold > 1:
        matrix = folded(matrix, fold)
        wide_enough = (x for x in format.tiles(target) if x.width >= typical(columns) * fold)
        tile = min(wide_enough, key=lambda x: x.width)
    elif warm and tile.vectors < CHAINS and typical(columns) % (CHAINS * tile.lanes) == 0:
        tile = TileShape(2, CHAINS, tile.lanes)  # a loop often has one row, and few sums wait for each other
    elif isinstance(columns, int):
        tile = min(format.tiles(target), key=partial(_time_for, columns))
    if not matrix.is_constant:
        return Panels(matrix, format, tile, None)

    @cache
    def has_ordinary_weights() -> bool:
        return bool(np.max([np.abs(piece).max() for _, piece in pieces(matrix.array())]) > 2.0**-30)

    lift = partial(_lift_subnormals, has_ordinary_weights=has_ordinary_weights)
    packed = format.packed(matrix, tile.width, lift if format.stored == F32 else None)
    return Panels(matrix, format, tile, packed, warm, fold)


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
        k, self.steps, (*batch, depth, _) = self.k, steps, self.panels.matrix.shape
        layout = Lazy.dense(self.packed, (*batch, self.panels.count, depth, self.row_length))
        self.ready = self.source = k.element(layout, [*self.group, panel, first, 0])
        format, lanes = self.panels.format, self.tile.shape.lanes
        if format != self.tile.format:  # unpacked once for many tiles; a single one does it in registers
            self.ready = k.scratch(format.dtype, self.longest * self.width)
            with k.when(self.tiles > 1), k.loop(0, steps) as step:
                for column in range(0, self.width, lanes):
                    weights = format.load(self.source + step * self.row_length, column, lanes)
                    self.ready[step * self.width + column] = weights

    def multiply(self, index: Index, operands: Operands, upcoming: Upcoming | None = None) -> None:
        """The tiles from number `index` on. All the tiles together fetch `upcoming`, or else more weights."""
        k, source = self.k, self.source
        if upcoming:
            steps = self.tiles * self.steps
            pace = (steps + upcoming.nbytes) // (steps + 1)  # rounds up, and a depth may be 0
            ahead = upcoming.address + index * pace * self.steps
        else:
            ahead, pace = self._next_weights(index, operands)
        operands = operands._replace(panel=self.ready.address, ahead=ahead, pace=pace)
        if self.panels.format == self.tile.format:
            self.tile.call(k, operands)
            return
        with k.when(self.tiles > 1):
            self.tile.call(k, operands)
        with k.when(self.tiles <= 1):
            replace(self.tile, format=self.panels.format).call(k, operands._replace(panel=source.address))

    def _next_weights(self, index: Index, operands: Operands) -> tuple[Reg, Reg]:
        """Where tile number `index` starts to prefetch, and how many bytes it moves on at each step."""
        k, source = self.k, self.source
        row_bytes = self.row_length * source.dtype.itemsize
        pace = (self.tiles + (row_bytes - 1)) // self.tiles
        following = source.address + (index * pace + row_bytes) * self.steps
        if self.panels.warm:  # a single tile's prefetches would only compete with its loads
            return select(self.tiles > 1, following, k.index(operands.sums)), select(self.tiles > 1, pace, 0)
        return select(self.tiles > 1, following, source.address + STREAM_DISTANCE), pace


def _time_for(columns: int, tile: TileShape) -> float:
    """Padding costs its share, and narrow tiles load more for each product."""
    panels = -(-columns // tile.width)
    # With few rows, panels are all that threads have to share, and an odd number leaves one waiting.
    return panels * tile.vectors * (1 + 0.4 / min(tile.vectors, 3)) + 0.5 * (panels % 2 and panels > 1)


def _lift_subnormals(weights: Array, has_ordinary_weights: Callable[[], bool]) -> None:
    """Weight decay leaves dead channels subnormal, and x86 multiplies those a hundred times slower.

    Beside weights of ordinary size they become the smallest normal number. That moves a product by
    less than 2**-126 of its other factor and, unlike zero, keeps an infinity infinite.
    """
    subnormal = are_subnormal(weights)
    if subnormal.any() and has_ordinary_weights():
        weights[subnormal] = np.copysign(np.float32(2.0**-126), weights[subnormal])

"""The left side of a matmul, which the register tile reads in place through a table of addresses."""

import math
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from stolon.codegen.builder.llvm import CpuPointer
from stolon.codegen.builder.values import Index, Reg, select
from stolon.codegen.cpu.kernel import CpuKernel
from stolon.codegen.expressions.lazy import Lazy
from stolon.codegen.formats.format import TileShape
from stolon.core.dims import Shape, bounds
from stolon.core.dtypes import I64
from stolon.ir.window import Window


@dataclass(frozen=True)
class Rows:
    """The left side of a matmul. `data` is [*batch, *rows, depth].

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

    @property
    def is_crosswise(self) -> bool:
        """Whether this is a transposed matrix: neighbours in memory belong to neighbouring rows."""
        is_matrix = self.window is None and self.data.dtype.itemsize >= 4 and len(self.extents) == 1
        return is_matrix and self.data.access.strides[-2] == 1 and self.data.access.strides[-1] not in (0, 1)

    def address(
        self, k: CpuKernel, tile: TileShape, group: list[Index], first: Reg, table: CpuPointer
    ) -> None:
        """Fill [taps][table_width] with the addresses of rows from `first` on. Padding is a row of zeros."""
        data, window, size = self.data, self.window, self.data.dtype.itemsize
        strides = [stride * size for stride in data.access.strides[:-1]]
        point: list[Index] = [*group, *_consecutive_points(k, tile, first, self.extents)]
        spatial = range(len(point) - len(window.sizes), len(point)) if window else range(0)
        if window:
            point[spatial.start :] = k.window_origin(window, point[spatial.start :])
        corners = k.reads(data.buffer).address + k.offset(point, strides, data.access.offset * size)
        corners, inside = corners.splat(tile.table_width), None
        with ExitStack() as loops:
            slot: Index = 0
            for axis, (taps, _, gap, pads) in zip(spatial, zip(*window or (), strict=True), strict=True):
                tap = loops.enter_context(k.loop(0, taps)) if taps > 1 else 0
                corners, slot = corners + tap * k.size(gap * strides[axis]), slot * taps + tap
                if pads != (0, 0):
                    within = k.within(point[axis] + tap * gap, data.shape[axis])
                    inside = within if inside is None else inside & within
            if inside is not None:
                zeros = Lazy.constant(np.zeros(bounds(data.shape[-1])[1], data.dtype))
                corners = select(inside, corners, k.reads(zeros.buffer).address)
            (table + slot * tile.table_width).store(corners)


def _consecutive_points(k: CpuKernel, tile: TileShape, first: Reg, extents: Shape) -> list[Reg]:
    """The coordinates of a tile's rows, in lanes. Most tiles do not wrap, and need one division."""
    lanes = k.vector(range(tile.table_width), I64)
    long = [axis for axis, extent in enumerate(extents) if extent != 1] or [len(extents) - 1]
    start = [k.index(index) for index in k.unravel(first, extents)]
    point = [
        k.variable((index + (lanes if axis == long[-1] else 0)).splat(tile.table_width))
        for axis, index in enumerate(start)
    ]
    if len(long) > 1:
        with k.when(start[long[-1]] + tile.rows > k.size(extents[long[-1]])):
            for variable, index in zip(point, k.unravel(first + lanes, extents), strict=True):
                variable.set(index)
    return [variable.get() for variable in point]

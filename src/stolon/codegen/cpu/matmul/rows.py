"""The left side of a matmul, which the register tile reads in place through a table of addresses."""

import math
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from stolon.codegen.builder.llvm import CpuPointer
from stolon.codegen.builder.values import Index, Reg, least, select
from stolon.codegen.cpu.kernel import CpuKernel
from stolon.codegen.cpu.matmul.tile import ADDRESSES, STEPS_AHEAD
from stolon.codegen.expressions.lazy import Lazy, likely
from stolon.core.dims import Dim, Shape, bounds
from stolon.core.dtypes import I64
from stolon.ir.window import Window

MOSTLY_INSIDE = 0.75


def products_done(window: Window, extents: Shape) -> float:
    """The likely share of a convolution's products that tiles do. They skip padding if there is much."""
    share, positions = 1.0, window.positions(extents)
    for extent, count, size, stride, gap, (low, _) in zip(extents, positions, *window, strict=True):
        starts = np.arange(size) * gap - likely(low)
        first, stop = (np.clip(-((starts - x) // stride), 0, likely(count)) for x in (0, likely(extent)))
        share *= float(np.mean(stop - first)) / max(likely(count), 1)
    return 1 if share > MOSTLY_INSIDE else (1 + 4 * share) / 5  # a tile at an edge does all its rows


@dataclass(frozen=True)
class Rows:
    """The left side of a matmul. `data` is [*batch, *rows, depth].

    With a window, the last of the row axes are the spatial ones, and the rows are the window's positions.
    """

    data: Lazy
    batch_rank: int
    window: Window | None = None
    skips_padding: bool = False  # which would turn an infinite weight into NaN

    @property
    def batch(self) -> Shape:
        return self.data.shape[: self.batch_rank]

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
    def run(self) -> Dim:
        """The length of a row's contiguous runs, or 0."""
        return self.data.shape[-1] if self.data.access.strides[-1] == 1 else 0

    @property
    def is_crosswise(self) -> bool:
        """Whether this is a transposed matrix: neighbours in memory belong to neighbouring rows."""
        is_matrix = self.window is None and self.data.dtype.itemsize >= 4 and len(self.extents) == 1
        return is_matrix and self.data.access.strides[-2] == 1 and self.data.access.strides[-1] not in (0, 1)

    def address(
        self, k: CpuKernel, group: list[Index], first: Index, count: Index, table: CpuPointer, pitch: int
    ) -> Index:
        """Fill [taps][pitch] with the addresses of `count` rows from `first` on. Padding reads zeros.

        It returns the address of those.
        """
        padding: Index = 0
        if self.window and set(self.window.pads) != {(0, 0)}:
            zeros = Lazy.constant(np.zeros(bounds(self.data.shape[-1])[1], self.data.dtype))
            padding = k.reads(zeros.buffer).address
        extents, done = self.extents, k.variable(0)
        line = max((axis for axis, extent in enumerate(extents) if extent != 1), default=len(extents) - 1)
        with k.repeat() as leave_if:  # lanes past the end of a line are overwritten by the next
            leave_if((row := done.get()) >= count)
            point = k.unravel(row + first, extents)
            done.set(row + least(k.size(extents[line]) - point[line], ADDRESSES))
            point[line] += k.vector(range(ADDRESSES), I64)
            self._address_taps(k, [*group, *point], table + row, pitch, padding)
        return padding

    def copy_crosswise(
        self, k: CpuKernel, corner: list[Index], count: Index, steps: Index, to: CpuPointer, pitch: int
    ) -> None:
        """A block of a transposed matrix, as [steps][pitch]."""
        source, stride = k.element(self.data, corner), k.size(self.data.access.strides[-1])
        lanes = k.target.lanes_for(self.data.dtype)
        with k.loop(0, steps) as step:

            def copy(row: Index, mask: Reg | None) -> None:
                (source + (step + STEPS_AHEAD) * stride + row).prefetch(1)
                (to + step * pitch + row).store((source + step * stride + row).load(lanes, mask))

            k.each_vector(count, copy, lanes)

    def _address_taps(
        self, k: CpuKernel, point: list[Index], table: CpuPointer, pitch: int, padding: Index
    ) -> None:
        data, window, size = self.data, self.window, self.data.dtype.itemsize
        strides = [stride * size for stride in data.access.strides[:-1]]
        spatial = range(len(point) - len(window.sizes), len(point)) if window else range(0)
        if window:
            point[spatial.start :] = k.window_origin(window, point[spatial.start :])
        corners = k.reads(data.buffer).address + k.offset(point, strides, data.access.offset * size)
        corners, inside = corners.splat(ADDRESSES), None
        with ExitStack() as loops:
            slot: Index = 0
            for axis, (taps, _, gap, pads) in zip(spatial, zip(*window or (), strict=True), strict=True):
                tap = loops.enter_context(k.loop(0, taps)) if taps > 1 else 0
                corners, slot = corners + tap * k.size(gap * strides[axis]), slot * taps + tap
                if pads != (0, 0):
                    within = k.within(point[axis] + tap * gap, data.shape[axis])
                    inside = within if inside is None else inside & within
            if inside is not None:
                corners = select(inside, corners, padding)
            table[slot * pitch] = corners

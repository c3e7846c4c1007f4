"""How a work-group's threads cover a matmul. One kernel serves every choice, even one made at run time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from stolon.codegen.builder.pointer import Pointer
from stolon.codegen.builder.values import Variable, fma
from stolon.codegen.gpu.kernel import GpuKernel
from stolon.core.dims import Dim, ceil_div, maximum, minimum
from stolon.core.dtypes import DType
from stolon.core.errors import DeviceError

HELD = 4  # a thread sums this many rows by this many columns, and fetches as many of each operand in a step
ENOUGH_GROUPS = 128  # to occupy a large GPU


@dataclass(frozen=True)
class Tiling:
    """A tile of `height` by `side` results. Threads that it has no use for take shares of the depth."""

    threads: int
    narrowest: int
    doublings: Dim  # of the narrowest side: 0, 1 or 2
    side: Dim
    height: Dim
    across: Dim  # tiles in the width of the widest

    @property
    def widest(self) -> int:
        return self.narrowest * 4

    @staticmethod
    def choose(k: GpuKernel, batch: Dim, rows: Dim, columns: Dim) -> "Tiling":
        """The largest tile that is more than half full and leaves enough groups."""
        edge = square_edge(k)
        if k.target.is_batch_invariant:  # the tile decides how the depth is shared, and so the sums' order
            rows = edge

        def suits(side: int) -> Dim:
            groups = batch * ceil_div(rows, side) * ceil_div(columns, side)
            return minimum(reaches(minimum(rows, columns), side // 2 + 1), reaches(groups, ENOUGH_GROUPS))

        medium, large = suits(2 * edge), suits(4 * edge)
        side = edge * (1 + medium + 2 * large)
        height = side - (edge - HELD) * (1 - reaches(rows, HELD + 1))
        return Tiling(edge * edge, edge, medium + large, side, height, 4 - 2 * medium - large)


class RegisterTile:
    """A thread's sums."""

    def __init__(self, k: GpuKernel, dtype: DType, rows: int, columns: int) -> None:
        self.rows = [[k.variable(k.constant(0, dtype)) for _ in range(columns)] for _ in range(rows)]

    def __iter__(self) -> Iterator[tuple[int, int, Variable]]:
        return ((i, j, cell) for i, row in enumerate(self.rows) for j, cell in enumerate(row))

    def add_outer_product(self, left: Pointer, right: Pointer) -> None:
        """Of two runs in local memory. A GPU reads each in one instruction if it is aligned."""
        down = [left[i] for i in range(len(self.rows))]
        across = [right[j] for j in range(len(self.rows[0]))]
        for i, j, cell in self:
            cell.set(fma(down[i], across[j], cell.get()))


def square_edge(k: GpuKernel) -> int:
    """Of the largest square of threads that a work-group can be."""
    if k.largest_group < HELD * HELD:
        raise DeviceError(f"matmuls need work-groups of {HELD * HELD} threads, not {k.target.largest_group}")
    return 1 << math.isqrt(k.largest_group).bit_length() - 1


def reaches(size: Dim, threshold: int) -> Dim:
    """1 if `size` is at least `threshold`, and otherwise 0."""
    return minimum(maximum(size - threshold + 1, 0), 1)

"""A thread's tile of sums, which stays in registers."""

from collections.abc import Iterator

from stolon.codegen.builder.pointer import Pointer
from stolon.codegen.builder.values import Variable, fma
from stolon.codegen.gpu.kernel import GpuKernel
from stolon.core.dtypes import DType


class RegisterTile:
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

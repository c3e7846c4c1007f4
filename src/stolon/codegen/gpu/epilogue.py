"""Finishes a matmul's or a window's results while they are in registers."""

from stolon.codegen.builder.values import Index, Reg
from stolon.codegen.expressions.epilogue import FusedWork
from stolon.codegen.gpu.kernel import GpuKernel
from stolon.codegen.gpu.point import ThreadPoint


class ThreadEpilogue(FusedWork):
    def write(self, k: GpuKernel, row: Index, column: Index, value: Reg) -> None:
        """Finish one result, which must be in range."""
        indices = [*k.unravel(row, self.row_shape), *k.unravel(column, self.column_shape)]
        with k.overwriting(self.in_place):
            point = ThreadPoint(k, indices, {self.result: value})
            point.write(self.work.destination, point.value(self.work.value))

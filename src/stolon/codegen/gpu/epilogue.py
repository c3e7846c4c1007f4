"""Finishes a matmul's or a window's results while they are in registers."""

from stolon.codegen.builder.values import Index, Reg
from stolon.codegen.expressions.epilogue import Epilogue
from stolon.codegen.gpu.kernel import GpuKernel
from stolon.codegen.gpu.point import ThreadPoint


class ThreadEpilogue(Epilogue):
    def write(self, k: GpuKernel, row: Index, column: Index, value: Reg) -> None:
        """Finish one result, which must be in range."""
        indices = [*k.unravel(row, self.row_shape), *k.unravel(column, self.column_shape)]
        with k.overwriting(self.in_place):
            ThreadPoint(k, indices, given={self.result: value}).assign(self.work)

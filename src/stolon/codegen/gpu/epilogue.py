"""Finishes a product's or a window's results while they are in registers."""

from stolon.codegen.epilogue import FusedWork
from stolon.codegen.gpu.kernel import Kernel
from stolon.codegen.gpu.point import Point
from stolon.codegen.gpu.values import Index, Value


class Epilogue(FusedWork):
    def write(self, k: Kernel, row: Index, column: Index, value: Value) -> None:
        """Finish one result, which must be in range."""
        indices = [*k.unravel(row, self.row_shape), *k.unravel(column, self.column_shape)]
        with k.overwriting(self.in_place):
            point = Point(k, indices, {self.result: value})
            point.write(self.work.destination, point.value(self.work.value))

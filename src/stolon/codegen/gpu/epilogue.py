"""The elementwise work that a product or a window does on its results while they are in registers."""

from dataclasses import dataclass
from functools import cached_property

from stolon.codegen.assignment import Assignment
from stolon.codegen.gpu import arithmetic
from stolon.codegen.gpu.kernel import Kernel
from stolon.codegen.gpu.point import Point
from stolon.codegen.gpu.values import Index, Value
from stolon.codegen.terms import Buffer
from stolon.core.dims import Dim


@dataclass(frozen=True)
class Epilogue:
    work: Assignment  # its last axis or two run over the columns of `result`, and the others over the rows
    result: Buffer  # the raw matrix, which is never stored
    columns: Dim

    def write(self, k: Kernel, row: Index, column: Index, value: Value) -> None:
        """Finish one result, which must be in range.

        No result may be finished twice, since it may have overwritten what it was made from.
        """
        shape = self.work.shape
        row_rank = len(shape) - (1 if shape[-1] == self.columns else 2)
        indices = [*k.unravel(row, shape[:row_rank]), *k.unravel(column, shape[row_rank:])]
        with k.overwriting(self._in_place):
            point = Point(k, indices, {self.result: arithmetic.rounded(value, self.result.dtype)})
            point.write(self.work.destination, point.value(self.work.value))

    @cached_property
    def _in_place(self) -> dict[Buffer, Buffer]:
        return self.work.in_place()

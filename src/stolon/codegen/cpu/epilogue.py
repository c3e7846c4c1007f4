"""The elementwise work that a product or a window does on its results before they leave the cache."""

from dataclasses import dataclass
from functools import cached_property

from stolon.codegen.assignment import Assignment
from stolon.codegen.cpu.kernel import CACHE_LINE, Kernel
from stolon.codegen.cpu.point import Point
from stolon.codegen.cpu.tile import lanes_for
from stolon.codegen.llvm.pointer import Pointer
from stolon.codegen.llvm.registers import Index, Reg
from stolon.codegen.terms import Buffer, Term, accesses
from stolon.core.dims import Dim


@dataclass(frozen=True)
class Epilogue:
    work: Assignment  # its last axis or two run over the columns of `result`, and the others over the rows
    result: Buffer  # the raw matrix, which is never stored
    columns: Dim

    def prefetch(self, k: Kernel, row: Index, column: Index, count: int) -> None:
        """Start to fetch what `write` will touch for this row, unless every row touches the same."""
        indices = self._row(k, row)
        for access in (self.work.destination, *accesses(self.work.value)):
            is_large = access.strides[-1] == 1 and any(stride != 0 for stride in access.strides[:-1])
            if is_large and access.buffer not in (None, self.result) and not access.lookups:
                for line in range(0, count, CACHE_LINE // access.dtype.itemsize):
                    point = [*indices, *self._column(k, column + line)]
                    with k.overwriting(self._in_place):
                        start = k.reads(access.buffer)
                    (start + k.offset(point, access.strides, access.offset)).prefetch()

    def write(self, k: Kernel, row: Index, column: Index, count: Index, values: Pointer, whole: bool) -> None:
        """Finish `count` results of one row. `values` must be readable up to a whole vector.

        No result may be finished twice, since it may have overwritten what it was made from.
        """
        indices = self._row(k, row)
        lanes = 1 if self.work.shape[-1] == 1 else lanes_for(values.dtype, k.target)

        def step(position: Index, mask: Reg | None) -> None:
            given: dict[Term | Buffer, Reg] = {self.result: (values + position).load(lanes)}
            point = Point(k, [*indices, *self._column(k, column + position)], -1, lanes, mask, given)
            point.write(self.work.destination, point.value(self.work.value))

        with k.overwriting(self._in_place):
            k.each_vector(count, step, lanes, whole=whole or lanes == 1)

    @cached_property
    def _in_place(self) -> dict[Buffer, Buffer]:
        return self.work.in_place()

    @property
    def _row_rank(self) -> int:
        return len(self.work.shape) - (1 if self.work.shape[-1] == self.columns else 2)

    def _row(self, k: Kernel, row: Index) -> list[Index]:
        return k.unravel(row, self.work.shape[: self._row_rank])

    def _column(self, k: Kernel, column: Index) -> list[Index]:
        return k.unravel(column, self.work.shape[self._row_rank :])

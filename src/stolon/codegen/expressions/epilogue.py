"""The elementwise work that a matmul or a window does on its results, in the same kernel."""

from dataclasses import dataclass

from stolon.codegen.expressions.assignment import Assignment
from stolon.codegen.expressions.terms import Buffer
from stolon.core.dims import Dim, Shape, product
from stolon.core.memo import cached_property


@dataclass(frozen=True)
class Epilogue:
    """No result may be finished twice, since it may have overwritten what it was made from."""

    work: Assignment  # its last axes run over the columns of `result`, and the others over the rows
    result: Buffer  # the raw matrix, which is never stored
    columns: Dim

    @cached_property
    def in_place(self) -> dict[Buffer, list[Buffer]]:
        return self.work.in_place()

    @property
    def row_shape(self) -> Shape:
        shape = self.work.shape
        return shape[
            : next(axis for axis in reversed(range(len(shape))) if product(shape[axis:]) == self.columns)
        ]

    @property
    def column_shape(self) -> Shape:
        return self.work.shape[len(self.row_shape) :]

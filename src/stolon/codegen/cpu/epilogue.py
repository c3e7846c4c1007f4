"""Finishes a matmul's or a window's results before they leave the cache."""

from dataclasses import dataclass

from stolon.codegen.builder.llvm import CpuPointer
from stolon.codegen.builder.values import Index, Reg
from stolon.codegen.cpu.kernel import CACHE_LINE, CpuKernel
from stolon.codegen.cpu.point import VectorPoint
from stolon.codegen.expressions.epilogue import Epilogue
from stolon.codegen.expressions.terms import Buffer, Term, accesses


@dataclass(frozen=True)
class RowEpilogue(Epilogue):
    band: tuple[Reg, Reg] | None = None  # in a chain: the first of the rows to make now, and how many

    def prefetch(self, k: CpuKernel, top: Index, column: Index, rows: Index, count: int) -> None:
        """Start to fetch what `write` will touch for these rows, unless every row touches the same."""
        with k.loop(top, top + rows) as row, k.overwriting(self.in_place):
            indices = k.unravel(row, self.row_shape)
            for access in (self.work.destination, *accesses(self.work.value)):
                is_large = not access.lookups and access.strides[-1] == 1 and set(access.strides[:-1]) - {0}
                if is_large and access.buffer and access.buffer not in (self.result, *k.in_scratch):
                    for line in range(0, count, CACHE_LINE // access.dtype.itemsize):
                        k.element(access, [*indices, *k.unravel(column + line, self.column_shape)]).prefetch()

    def write(
        self, k: CpuKernel, row: Index, column: Index, count: Index, values: CpuPointer | None, whole: bool
    ) -> None:
        """Finish `count` results of one row. `values` must be readable up to a whole vector."""
        indices = k.unravel(row, self.row_shape)
        lanes = 1 if self.work.shape[-1] == 1 else k.target.lanes_for(self.result.dtype)

        def step(position: Index, mask: Reg | None) -> None:
            raw: dict[Term | Buffer, Reg] = {self.result: (values + position).load(lanes)} if values else {}
            place = [*indices, *k.unravel(column + position, self.column_shape)]
            VectorPoint(k, place, lanes, mask, given=raw).assign(self.work)

        with k.overwriting(self.in_place):
            k.each_vector(count, step, lanes, whole=whole)

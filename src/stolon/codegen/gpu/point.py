"""Evaluates terms at one point of an index space."""

from dataclasses import dataclass

from stolon.codegen.builder.c import INDEX
from stolon.codegen.builder.evaluator import Evaluator
from stolon.codegen.builder.values import Condition, Index, Reg, select
from stolon.codegen.expressions.epilogue import Epilogue
from stolon.codegen.expressions.terms import Access
from stolon.codegen.gpu.kernel import GpuKernel
from stolon.core.dtypes import I64, DType


@dataclass
class ThreadPoint(Evaluator):
    """Where `mask` is false, the point may lie outside the tensors: it touches nothing, and loads give 0."""

    kernel: GpuKernel
    mask: Condition = True

    def write(self, destination: Access, value: Reg) -> None:
        assert destination.buffer is not None
        offset, exists = self.locate(destination)
        (self.kernel.writes(destination.buffer) + offset).store(value, exists)

    def locate(self, access: Access) -> tuple[Index, Condition]:
        """The element's offset, and whether it may be touched. A lookup out of range fails the kernel."""
        k = self.kernel
        offset, exists = k.offset(self.indices, access.strides, access.offset), self.mask
        for lookup in access.lookups:
            position, fits = self._position(lookup)
            k.fail_if(~fits & self.mask, lookup)
            offset = select(fits, position, 0).to(INDEX) * k.size(lookup.stride) + offset
            exists = fits & exists
        return offset, exists

    def _read(self, access: Access, dtype: DType) -> Reg:
        k = self.kernel
        if access.buffer is not None:
            offset, exists = self.locate(access)
            return (k.reads(access.buffer).view(dtype) + offset).load(mask=exists)
        assert not access.lookups
        number = k.index(k.size(access.offset)).to(I64)  # no tensor bounds it, so an index may be too narrow
        for index, stride in zip(self.indices, access.strides, strict=True):
            if stride != 0:
                number = k.index(index).to(I64) * k.index(k.size(stride)).to(I64) + number
        return number


class ThreadEpilogue(Epilogue):
    def write(self, k: GpuKernel, row: Index, column: Index, value: Reg) -> None:
        """Finish one result, which must be in range, while it is in a register."""
        indices = [*k.unravel(row, self.row_shape), *k.unravel(column, self.column_shape)]
        with k.overwriting(self.in_place):
            ThreadPoint(k, indices, given={self.result: value}).assign(self.work)

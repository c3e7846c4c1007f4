"""Evaluates terms at one point of an index space."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from stolon.codegen.evaluator import Evaluator
from stolon.codegen.gpu import arithmetic
from stolon.codegen.gpu.kernel import Kernel
from stolon.codegen.gpu.values import INDEX, Condition, Index, Value, select
from stolon.codegen.terms import Access, Buffer, Term
from stolon.core.dtypes import I64, DType


class Point(Evaluator[Value]):
    """Where `mask` is false, the point may lie outside the tensors: it touches nothing, and loads give 0."""

    def __init__(
        self,
        kernel: Kernel,
        indices: Sequence[Index],
        given: Mapping[Term | Buffer, Value] | None = None,
        mask: Condition = True,
    ) -> None:
        super().__init__(arithmetic, given)
        self.kernel, self.indices, self.mask = kernel, indices, mask

    def write(self, destination: Access, value: Value) -> None:
        assert destination.buffer is not None
        offset, exists = self.locate(destination)
        (self.kernel.writes(destination.buffer) + offset).store(value, exists)

    def locate(self, access: Access) -> tuple[Index, Condition]:
        """The element's offset, and whether it may be touched. A lookup out of range fails the kernel."""
        k = self.kernel
        offset, exists = k.offset(self.indices, access.strides, access.offset), self.mask
        for lookup in access.lookups:
            position, extent = self.value(lookup.position), k.index(k.size(lookup.extent)).to(I64)
            position = select(position < 0, position + extent, position)
            fits = (position >= 0) & (position < extent)
            k.fail_if(~fits & self.mask, lookup)
            offset = select(fits, position, 0).to(INDEX) * k.size(lookup.stride) + offset
            exists = fits & exists
        return offset, exists

    def _constant(self, number: float, dtype: DType) -> Value:
        return self.kernel.constant(number, dtype)

    def _read(self, access: Access, dtype: DType) -> Value:
        k = self.kernel
        if access.buffer is not None:
            offset, exists = self.locate(access)
            return replace(k.reads(access.buffer) + offset, dtype=dtype).load(exists)
        assert not access.lookups
        number = k.index(k.size(access.offset)).to(I64)  # no tensor bounds it, so an index may be too narrow
        for index, stride in zip(self.indices, access.strides, strict=True):
            if stride != 0:
                number = k.index(index).to(I64) * k.index(k.size(stride)).to(I64) + number
        return number

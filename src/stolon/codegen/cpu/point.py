"""Evaluates terms at one point of an index space, or at a vector of points along one axis."""

from dataclasses import dataclass

from stolon.codegen.builder.evaluator import Evaluator
from stolon.codegen.builder.values import Index, Reg
from stolon.codegen.cpu.kernel import CpuKernel
from stolon.codegen.expressions.terms import Access
from stolon.core.dims import Dim, bounds
from stolon.core.dtypes import BOOL, I32, I64, DType


@dataclass
class VectorPoint(Evaluator):
    """What does not vary along the vector `axis` stays a scalar."""

    kernel: CpuKernel
    lanes: int
    mask: Reg | None = None
    axis: int = -1

    def write(self, destination: Access, value: Reg) -> None:
        assert destination.buffer is not None
        start, spread = self.locate(destination)
        pointer = self.kernel.writes(destination.buffer) + start
        if spread is None and self._stride(destination) in (0, 1):
            pointer.store(value.splat(self.lanes) if self._stride(destination) else value.lane(0), self.mask)
        else:
            pointer.scatter(self._lane_offsets(destination, spread), value, self.mask)

    def locate(self, access: Access) -> tuple[Index, Reg | None]:
        """The first lane's offset, and any further offsets for each lane that lookups add."""
        kernel = self.kernel
        start, spread = kernel.offset(self.indices, access.strides, access.offset), None
        for lookup in access.lookups:
            position, fits = self._position(lookup)
            stray = ~fits
            if position.lanes == 1:
                start = position * kernel.size(lookup.stride) + start
            else:
                stray = stray if self.mask is None else stray & self.mask
                spread = position * kernel.size(lookup.stride) + (0 if spread is None else spread)
            kernel.fail_if(stray.any(), lookup)
        return start, spread

    def _read(self, access: Access, dtype: DType) -> Reg:
        (start, spread), stride = self.locate(access), self._stride(access)
        if access.buffer is None:
            return self.kernel.index(start) + (self._lane_offsets(access, None).to(I64) if stride != 0 else 0)
        pointer = self.kernel.reads(access.buffer).view(dtype) + start
        if spread is None and stride in (0, 1):
            return pointer.load(self.lanes if stride else 1, self.mask)
        if spread is None and stride in (2, 3, 4) and self.mask is None and dtype.itemsize == 4:
            count = self.lanes * stride  # loads and a shuffle are far quicker than a gather
            within = self.kernel.vector([lane <= count - stride for lane in range(count)], BOOL)
            return pointer.load(count, within).shuffle(range(0, count, stride))
        return pointer.gather(self._lane_offsets(access, spread), self.mask)

    def _stride(self, access: Access) -> Dim:
        return access.strides[self.axis] if self.lanes > 1 else 0

    def _lane_offsets(self, access: Access, spread: Reg | None) -> Reg:
        kernel, stride = self.kernel, access.strides[self.axis]
        is_near = spread is None and max(map(abs, bounds(stride))) * self.lanes < 2**31
        dtype = I32 if is_near else I64  # narrow offsets halve a gather's cost
        offsets = kernel.vector(range(self.lanes), dtype) * kernel.index(kernel.size(stride)).to(dtype)
        return offsets if spread is None else offsets + spread

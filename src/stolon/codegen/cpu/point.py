"""Evaluates terms at one point of an index space, or at a vector of points along one axis."""

from collections.abc import Mapping, Sequence

from stolon.codegen.cpu import arithmetic
from stolon.codegen.cpu.kernel import Kernel
from stolon.codegen.llvm.pointer import register_dtype
from stolon.codegen.llvm.registers import Index, Reg, select
from stolon.codegen.terms import Access, Apply, Buffer, Literal, Term
from stolon.core.dims import bounds
from stolon.core.dtypes import I32, I64

NEVER_ROUND = frozenset({"neg", "abs", "max", "min", "where", "floor", "ceil", "round"})


class Point:
    """What does not vary along the vector `axis` stays a scalar.

    `given` supplies the values of reductions, and of buffers that exist only in registers.
    """

    def __init__(
        self,
        kernel: Kernel,
        indices: Sequence[Index],
        axis: int = -1,
        lanes: int = 1,
        mask: Reg | None = None,
        given: Mapping[Term | Buffer, Reg] | None = None,
    ) -> None:
        self.kernel, self.indices, self.axis, self.lanes, self.mask = kernel, indices, axis, lanes, mask
        self._values: dict[Term | Buffer, Reg] = dict(given or {})

    def value(self, term: Term) -> Reg:
        if term not in self._values:
            self._values[term] = self._evaluate(term)
        return self._values[term]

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
            position, extent = self.value(lookup.position), kernel.index(kernel.size(lookup.extent))
            position = select(position < 0, position + extent, position)
            stray = ~kernel.within(position, lookup.extent)
            if position.lanes == 1:
                start = position * kernel.size(lookup.stride) + start
            else:
                stray = stray if self.mask is None else stray & self.mask
                spread = position * kernel.size(lookup.stride) + (0 if spread is None else spread)
            kernel.fail_if(stray.any(), lookup)
        return start, spread

    def _evaluate(self, term: Term) -> Reg:
        if isinstance(term, Literal):
            return self.kernel.constant(term.value, register_dtype(term.dtype))
        if isinstance(term, Access):
            return self._values[term.buffer] if term.buffer in self._values else self._read(term)
        assert isinstance(term, Apply), "a reduction must be given"
        operands = [self.value(operand) for operand in term.operands]
        if term.op == "cast":
            return arithmetic.cast(operands[0], term.dtype)
        if term.op == "bitcast":
            return arithmetic.bitcast(operands[0], term.operands[0].dtype, term.dtype)
        result = arithmetic.apply(term.op, *operands)
        return result if term.op in NEVER_ROUND else arithmetic.rounded(result, term.dtype)

    def _read(self, access: Access) -> Reg:
        (start, spread), stride = self.locate(access), self._stride(access)
        if access.buffer is None:
            return self.kernel.index(start) + (self._lane_offsets(access, None).to(I64) if stride != 0 else 0)
        pointer = self.kernel.reads(access.buffer) + start
        if spread is None and stride in (0, 1):
            return pointer.load(self.lanes if stride else 1, self.mask)
        return pointer.gather(self._lane_offsets(access, spread), self.mask)

    def _stride(self, access: Access) -> object:
        return access.strides[self.axis] if self.lanes > 1 else 0

    def _lane_offsets(self, access: Access, spread: Reg | None) -> Reg:
        kernel, stride = self.kernel, access.strides[self.axis]
        narrow = (
            spread is None and max(map(abs, bounds(stride))) * self.lanes < 2**31
        )  # halves a gather's cost
        dtype = I32 if narrow else I64
        offsets = kernel.vector(range(self.lanes), dtype) * kernel.index(kernel.size(stride)).to(dtype)
        return offsets if spread is None else offsets + spread

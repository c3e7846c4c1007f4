"""Evaluates terms at one point of an index space."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from stolon.codegen.gpu import arithmetic
from stolon.codegen.gpu.kernel import Kernel
from stolon.codegen.gpu.memory import narrow
from stolon.codegen.gpu.values import INDEX, Condition, Index, Value, register_dtype, select
from stolon.codegen.terms import Access, Apply, Buffer, Literal, Term
from stolon.core.dtypes import I64, U16, is_half

NEVER_ROUND = frozenset({"neg", "abs", "max", "min", "where", "floor", "ceil", "round"})


class Point:
    """`given` supplies the values of reductions, and of buffers that exist only in registers.

    Where `mask` is false, the point may lie outside the tensors: it touches no memory, and loads give 0.
    """

    def __init__(
        self,
        kernel: Kernel,
        indices: Sequence[Index],
        given: Mapping[Term | Buffer, Value] | None = None,
        mask: Condition = True,
    ) -> None:
        self.kernel, self.indices, self.mask = kernel, indices, mask
        self._values: dict[Term | Buffer, Value] = dict(given or {})

    def value(self, term: Term) -> Value:
        if term not in self._values:
            self._values[term] = self._evaluate(term)
        return self._values[term]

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

    def _evaluate(self, term: Term) -> Value:
        if isinstance(term, Literal):
            return self.kernel.constant(term.value, register_dtype(term.dtype))
        if isinstance(term, Access):
            return self._values[term.buffer] if term.buffer in self._values else self._read(term)
        assert isinstance(term, Apply), "a reduction must be given"
        if term.op == "bitcast":
            return arithmetic.from_bits(self._bits(term.operands[0]), term.dtype)
        operands = [self.value(operand) for operand in term.operands]
        if term.op == "cast":
            return arithmetic.cast(operands[0], term.dtype)
        result = arithmetic.apply(term.op, *operands)
        return result if term.op in NEVER_ROUND else arithmetic.rounded(result, term.dtype)

    def _bits(self, term: Term) -> Value:
        """A stored 16-bit float is not widened on the way, which would lose a NaN's payload."""
        if not is_half(term.dtype):
            return self.value(term)
        if not isinstance(term, Access) or term.buffer is None or term.buffer in self._values:
            return narrow(self.value(term), term.dtype)
        offset, exists = self.locate(term)
        return replace(self.kernel.reads(term.buffer) + offset, dtype=U16).load(exists)

    def _read(self, access: Access) -> Value:
        k = self.kernel
        if access.buffer is not None:
            offset, exists = self.locate(access)
            return (k.reads(access.buffer) + offset).load(exists)
        assert not access.lookups
        number = k.index(k.size(access.offset)).to(I64)  # no tensor bounds it, so an index may be too narrow
        for index, stride in zip(self.indices, access.strides, strict=True):
            if stride != 0:
                number = k.index(index).to(I64) * k.index(k.size(stride)).to(I64) + number
        return number

"""Turns terms into instructions. 16-bit floats are only loaded, stored and converted."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from stolon.codegen.builder import arithmetic, halves
from stolon.codegen.builder.kernel import Kernel
from stolon.codegen.builder.pointer import register_dtype
from stolon.codegen.builder.values import Index, Reg, operation, select
from stolon.codegen.expressions.assignment import Assignment
from stolon.codegen.expressions.terms import Access, Apply, Buffer, Literal, Lookup, Term
from stolon.core.dtypes import BOOL, F32, I64, U16, DType, is_half


@dataclass
class Evaluator(ABC):
    """At one point of an index space. A back end says how that reads and writes memory."""

    kernel: Kernel
    indices: Sequence[Index]
    # The values of reductions, and of buffers that exist only in registers.
    given: Mapping[Term | Buffer, Reg] = field(default_factory=dict, kw_only=True)

    def __post_init__(self) -> None:
        self._values = dict(self.given)

    def assign(self, work: Assignment) -> None:
        """Reads all of the point before it writes any of it."""
        for destination, value in [(place, self._to_store(term)) for place, term in work.stores]:
            self.write(destination, value)

    def value(self, term: Term) -> Reg:
        if term not in self._values:
            self._values[term] = self._evaluate(term)
        return self._values[term]

    @abstractmethod
    def write(self, destination: Access, value: Reg) -> None: ...

    @abstractmethod
    def _read(self, access: Access, dtype: DType) -> Reg:
        """With its memory taken to hold `dtype`."""

    def _to_store(self, term: Term) -> Reg:
        """A store rounds float32 to a half float, and LLVM would not see that a cast has done so already."""
        if isinstance(term, Apply) and term.op == "cast" and is_half(term.dtype):
            return self.value(term.operands[0] if term.operands[0].dtype == F32 else term)
        return self.value(term)

    def _position(self, lookup: Lookup) -> tuple[Reg, Reg]:
        """Counted from the front, and whether it is in range."""
        k, position = self.kernel, self.value(lookup.position)
        extent = k.index(k.size(lookup.extent)).to(I64)
        position = select(position < 0, position + extent, position)
        return position, operation("ult", position, extent, dtype=BOOL)

    def _evaluate(self, term: Term) -> Reg:
        if isinstance(term, Literal):
            return self.kernel.constant(term.value, register_dtype(term.dtype))
        if isinstance(term, Access):
            return self._values[term.buffer] if term.buffer in self._values else self._read(term, term.dtype)
        assert isinstance(term, Apply), "a reduction must be given"
        if term.op == "bitcast":
            return arithmetic.from_bits(self._bits(term.operands[0]), term.dtype)
        operands = [self.value(operand) for operand in term.operands]
        if term.op == "cast":
            return arithmetic.cast(operands[0], term.dtype)
        return arithmetic.apply(term.op, *operands)

    def _bits(self, term: Term) -> Reg:
        """A stored 16-bit float is not widened on the way, which would lose a NaN's payload."""
        if not is_half(term.dtype):
            return self.value(term)
        if isinstance(term, Access) and term.buffer not in self._values:
            return self._read(term, U16)
        return halves.narrow(self.value(term), term.dtype)

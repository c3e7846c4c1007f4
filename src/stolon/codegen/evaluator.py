"""Turns terms into a back end's instructions. 16-bit floats are only loaded, stored and converted."""

from collections.abc import Mapping
from typing import Generic, Protocol, TypeVar

from stolon.codegen.arithmetic import register_dtype
from stolon.codegen.terms import Access, Apply, Buffer, Literal, Term
from stolon.core.dtypes import U16, DType, is_half

_Value = TypeVar("_Value")


class Arithmetic(Protocol[_Value]):
    """A back end's module of that name."""

    def apply(self, op: str, *operands: _Value) -> _Value: ...
    def cast(self, x: _Value, dtype: DType) -> _Value: ...
    def to_bits(self, x: _Value, dtype: DType) -> _Value: ...
    def from_bits(self, x: _Value, dtype: DType) -> _Value: ...


class Evaluator(Generic[_Value]):
    """`given` supplies the values of reductions, and of buffers that exist only in registers."""

    def __init__(self, arithmetic: Arithmetic[_Value], given: Mapping[Term | Buffer, _Value] | None) -> None:
        self._arithmetic, self._values = arithmetic, dict(given or {})

    def value(self, term: Term) -> _Value:
        if term not in self._values:
            self._values[term] = self._evaluate(term)
        return self._values[term]

    def _constant(self, number: float, dtype: DType) -> _Value:
        raise NotImplementedError

    def _read(self, access: Access, dtype: DType) -> _Value:
        """With its memory taken to hold `dtype`."""
        raise NotImplementedError

    def _evaluate(self, term: Term) -> _Value:
        arithmetic = self._arithmetic
        if isinstance(term, Literal):
            return self._constant(term.value, register_dtype(term.dtype))
        if isinstance(term, Access):
            return self._values[term.buffer] if term.buffer in self._values else self._read(term, term.dtype)
        assert isinstance(term, Apply), "a reduction must be given"
        if term.op == "bitcast":
            return arithmetic.from_bits(self._bits(term.operands[0]), term.dtype)
        operands = [self.value(operand) for operand in term.operands]
        if term.op == "cast":
            return arithmetic.cast(operands[0], term.dtype)
        return arithmetic.apply(term.op, *operands)

    def _bits(self, term: Term) -> _Value:
        """A stored 16-bit float is not widened on the way, which would lose a NaN's payload."""
        if not is_half(term.dtype):
            return self.value(term)
        if isinstance(term, Access) and term.buffer not in self._values:
            return self._read(term, U16)
        return self._arithmetic.to_bits(self.value(term), term.dtype)

"""Typed addresses. Loads and stores convert between how a type is kept in memory and in registers."""

from dataclasses import dataclass
from functools import cache
from typing import Self

from stolon.codegen.builder import halves
from stolon.codegen.builder.values import Condition, Function, Index, Number, Reg
from stolon.core.dtypes import BOOL, F32, U8, U16, DType, is_half, is_narrow


@cache
def register_dtype(dtype: DType) -> DType:
    """16-bit floats are computed on as float32, and narrower formats are just bytes."""
    return F32 if is_half(dtype) else U8 if is_narrow(dtype) else dtype


@cache
def memory_dtype(dtype: DType) -> DType:
    return U8 if dtype == BOOL or is_narrow(dtype) else U16 if is_half(dtype) else dtype


@dataclass(slots=True, eq=False)
class Pointer:
    """`pointer + n` moves by n elements. Where a `mask` is false no memory is touched, and a load gives 0."""

    function: Function
    dtype: DType
    name: str
    invariant: bool = False  # nothing writes here during this call, so loads may be moved freely

    def __add__(self, count: Index) -> Self:
        if isinstance(count, int) and count == 0:
            return self
        f = self.function
        name = f.advance(self.name, memory_dtype(self.dtype), f.index(count))
        return type(self)(f, self.dtype, name, self.invariant)

    def __getitem__(self, index: Index) -> Reg:
        return (self + index).load()

    def __setitem__(self, index: Index, value: Number) -> None:
        (self + index).store(value)

    def view(self, dtype: DType) -> Self:
        return type(self)(self.function, dtype, self.name, self.invariant)

    def load(self, lanes: int = 1, mask: Condition | None = None) -> Reg:
        raw = self.function.load(self.name, memory_dtype(self.dtype), lanes, self._mask(mask), self.invariant)
        return self._decode(raw)

    def store(self, value: Number, mask: Condition | None = None) -> None:
        self.function.store(self.name, self._encode(value), self._mask(mask))

    def _mask(self, mask: Condition | None) -> Reg | None:
        return None if mask is True else self.function.constant(False, BOOL) if mask is False else mask

    def _decode(self, raw: Reg) -> Reg:
        return halves.widen(raw, self.dtype) if is_half(self.dtype) else raw.to(register_dtype(self.dtype))

    def _encode(self, value: Number) -> Reg:
        if not isinstance(value, Reg):
            value = self.function.constant(value, register_dtype(self.dtype))
        assert value.dtype == register_dtype(self.dtype), (value.dtype, self.dtype)
        return halves.narrow(value, self.dtype) if is_half(self.dtype) else value.to(memory_dtype(self.dtype))

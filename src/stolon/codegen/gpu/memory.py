"""What can change in a kernel: arrays, whether global or local, and variables."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from stolon.codegen.arithmetic import register_dtype
from stolon.codegen.gpu.values import Condition, Index, Operand, Value, c_type
from stolon.core.dtypes import BOOL, F16, U8, U16, DType, is_half

if TYPE_CHECKING:
    from stolon.codegen.gpu.function import Function


def stored_type(dtype: DType) -> str:
    return c_type(U16 if is_half(dtype) else U8 if dtype == BOOL else dtype)


def widen(bits: Value, dtype: DType) -> Value:
    """From the uint16 that holds a float16 or a bfloat16."""
    return bits.function.call("widen_f16" if dtype == F16 else "widen_bf16", register_dtype(dtype), bits)


def narrow(value: Value, dtype: DType) -> Value:
    """To the nearest value, ties to even, as a uint16."""
    return value.function.call("narrow_f16" if dtype == F16 else "narrow_bf16", U16, value)


@dataclass(frozen=True, eq=False)
class Pointer:
    """`pointer[i]` loads and stores. 16-bit floats are float32 once they are loaded."""

    function: Function
    array: str
    dtype: DType
    start: Index = 0

    def __add__(self, elements: Index) -> Pointer:
        return replace(self, start=self.start + elements)

    def __getitem__(self, index: Index) -> Value:
        return (self + index).load()

    def __setitem__(self, index: Index, value: Operand) -> None:
        (self + index).store(value)

    def load(self, mask: Condition = True) -> Value:
        """0 where `mask` is false, and no memory is touched."""
        element = self._element if mask is True else f"{self.function.condition(mask)} ? {self._element} : 0"
        if is_half(self.dtype):
            return widen(self.function.let(U16, element), self.dtype)
        return self.function.let(self.dtype, element)

    def store(self, value: Operand, mask: Condition = True) -> None:
        value = self.function.constant(0, register_dtype(self.dtype)).like(value)
        with self.function.when(mask):
            self.function.emit(
                f"{self._element} = {narrow(value, self.dtype) if is_half(self.dtype) else value};"
            )

    @property
    def _element(self) -> str:
        return f"{self.array}[{self.function.index(self.start)}]"


class Variable:
    def __init__(self, initial: Value) -> None:
        self._place = initial.function.let(initial.dtype, initial.text)

    def get(self) -> Value:
        return self._place.function.let(self._place.dtype, self._place.text)

    def set(self, value: Operand) -> None:
        self._place.function.emit(f"{self._place} = {self._place.like(value)};")

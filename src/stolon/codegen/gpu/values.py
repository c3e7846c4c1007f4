"""Typed C values. Each operator writes one statement, and none of them has undefined behaviour on data."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from stolon.core.dtypes import BOOL, F64, U32, U64, DType

if TYPE_CHECKING:
    from stolon.codegen.gpu.function import Function

# Positions and sizes: signed, never overflowing, and 32 bits wide in a kernel whose tensors are known to fit.
INDEX: DType = np.dtype([("index", np.int64)])


def c_type(dtype: DType) -> str:
    return "idx" if dtype == INDEX else "bool" if dtype == BOOL else f"{dtype.kind}{dtype.itemsize * 8}"


def literal(number: float, dtype: DType) -> str:
    if dtype.kind != "f":
        whole = int(number)
        return f"(({c_type(dtype)}){whole if abs(whole) < 2**63 else f'{whole % 2**64:#x}u'})"
    with np.errstate(over="ignore"):
        exact = float(dtype.type(number))
    if math.isfinite(exact):
        return f"({exact!r}{'' if dtype == F64 else 'f'})"
    return f"(({c_type(dtype)})as_f32({int(np.float32(exact).view(U32)):#x}u))"


class Value:
    """It never changes, and can be used until the block that made it ends."""

    __slots__ = ("dtype", "function", "text")

    def __init__(self, function: Function, text: str, dtype: DType) -> None:
        self.function, self.text, self.dtype = function, text, dtype

    def __str__(self) -> str:
        return self.text

    def __bool__(self) -> bool:
        raise TypeError("a value is not known until the kernel runs; use `when` or `select`")

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    def like(self, other: Operand) -> Value:
        if not isinstance(other, Value):
            return self.function.constant(other, self.dtype)
        assert other.dtype == self.dtype, f"{other.dtype} is used as {self.dtype}"
        return other

    def to(self, dtype: DType) -> Value:
        """C's conversion. A float must be in range for an integer type."""
        return self if dtype == self.dtype else self.function.let(dtype, f"({c_type(dtype)}){self}")

    def view(self, dtype: DType) -> Value:
        """The same bits."""
        if self.is_float == (dtype.kind == "f"):
            return self.to(dtype)
        bits = U64 if dtype.itemsize == 8 else U32
        if self.is_float:
            return self.function.call(f"as_{c_type(bits)}", bits, self).to(dtype)
        return self.function.call(f"as_{c_type(dtype)}", dtype, self.to(bits))

    def equals(self, other: Operand) -> Value:
        return self._compare("==", other)

    def is_nan(self) -> Value:
        return self._compare("!=", self)

    def __lt__(self, other: Operand) -> Value:
        return self._compare("<", other)

    def __le__(self, other: Operand) -> Value:
        return self._compare("<=", other)

    def __gt__(self, other: Operand) -> Value:
        return self._compare(">", other)

    def __ge__(self, other: Operand) -> Value:
        return self._compare(">=", other)

    def __add__(self, other: Operand) -> Value:
        return self if self._ignores(other, 0) else self._wrapping("+", other)

    def __sub__(self, other: Operand) -> Value:
        return self if self._ignores(other, 0) else self._wrapping("-", other)

    def __rsub__(self, other: Operand) -> Value:
        return self.like(other) - self

    def __mul__(self, other: Operand) -> Value:
        return self if self._ignores(other, 1) else self._wrapping("*", other)

    def __truediv__(self, other: Operand) -> Value:
        """C's division, which truncates integers. Their divisor must be neither 0 nor -1."""
        return self._plain("/", other)

    def __rtruediv__(self, other: Operand) -> Value:
        return self.like(other) / self

    def __floordiv__(self, other: Operand) -> Value:
        """Of indices that are not negative, as is `%`."""
        return self if self._ignores(other, 1) else self._unsigned("/", other)

    def __rfloordiv__(self, other: Operand) -> Value:
        return self.like(other) // self

    def __mod__(self, other: Operand) -> Value:
        return self._unsigned("%", other)

    def __rmod__(self, other: Operand) -> Value:
        return self.like(other) % self

    def __and__(self, other: Operand) -> Value:
        return self if other is True else self._plain("&", other)

    def __or__(self, other: Operand) -> Value:
        return self._plain("|", other)

    def __xor__(self, other: Operand) -> Value:
        return self._plain("^", other)

    def __lshift__(self, other: Operand) -> Value:
        """By less than the width, as is `>>`."""
        return self._wrapping("<<", other)

    def __rshift__(self, other: Operand) -> Value:
        return self._plain(">>", other)

    def __neg__(self) -> Value:
        return self.function.let(self.dtype, f"-{self}") if self.is_float else 0 - self

    def __abs__(self) -> Value:
        if self.is_float:
            return self.function.call("fabs", self.dtype, self)
        return self if self.dtype.kind == "u" else select(self < 0, -self, self)

    def __invert__(self) -> Value:
        return self.function.let(self.dtype, f"{'!' if self.dtype == BOOL else '~'}{self}")

    __radd__, __rmul__, __rand__, __ror__ = __add__, __mul__, __and__, __or__

    def _ignores(self, other: Operand, neutral: int) -> bool:
        return not self.is_float and isinstance(other, int) and other == neutral

    def _compare(self, sign: str, other: Operand) -> Value:
        return self.function.let(BOOL, f"{self} {sign} {self.like(other)}")

    def _plain(self, sign: str, other: Operand) -> Value:
        return self.function.let(self.dtype, f"{self} {sign} {self.like(other)}")

    def _wrapping(self, sign: str, other: Operand) -> Value:
        return self._unsigned(sign, other) if self.dtype.kind in "iu" else self._plain(sign, other)

    def _unsigned(self, sign: str, other: Operand) -> Value:
        """At least 32 bits wide, or C would promote the operands to a signed type."""
        wide = "uidx" if self.dtype == INDEX else "u64" if self.dtype.itemsize == 8 else "u32"
        return self.function.let(self.dtype, f"({wide}){self} {sign} ({wide}){self.like(other)}")


Operand: TypeAlias = Value | float
Index: TypeAlias = Value | int
Condition: TypeAlias = Value | bool


def select(condition: Condition, a: Operand, b: Operand) -> Value:
    """Two plain numbers are indices."""
    if isinstance(a, Value) or isinstance(b, Value):
        model = a if isinstance(a, Value) else b
    else:
        assert isinstance(condition, Value)
        model = condition.function.constant(a, INDEX)
    assert isinstance(model, Value)
    if isinstance(condition, bool):
        return model.like(a if condition else b)
    return model.function.let(model.dtype, f"{condition} ? {model.like(a)} : {model.like(b)}")


def least(a: Index, b: Index) -> Index:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else select(a < b, a, b)


def fma(a: Value, b: Value, c: Value) -> Value:
    """`a * b + c`, rounded once. The compilers are told to fuse nothing else."""
    return a.function.call("fma", a.dtype, a, a.like(b), a.like(c)) if a.is_float else a * b + c

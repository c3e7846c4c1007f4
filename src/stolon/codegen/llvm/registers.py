"""Values in registers: scalars and vectors with Python's operators.

Types are NumPy's. A Python number takes the other operand's type, and a scalar beside a vector is
spread over its lanes. `//` and `%` are for indices, which are never negative.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from stolon.core.dtypes import BOOL, I32, DType

if TYPE_CHECKING:
    from stolon.codegen.llvm.function import Function


@cache
def type_name(dtype: DType, lanes: int = 1) -> str:
    bits = dtype.itemsize * 8
    scalar = {16: "half", 32: "float", 64: "double"}[bits] if dtype.kind == "f" else f"i{bits}"
    scalar = "i1" if dtype == BOOL else scalar
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def literal(value: float, dtype: DType) -> str:
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return "0x" + struct.pack(">d", dtype.type(value)).hex()
    return str(int(value)) if dtype != BOOL else "true" if value else "false"


@dataclass(frozen=True, slots=True, eq=False)
class Reg:
    function: Function
    dtype: DType
    lanes: int
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a register has no value until the kernel runs")

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.lanes)

    @property
    def suffix(self) -> str:
        """The type, as the names of intrinsics spell it."""
        scalar = "i1" if self.dtype == BOOL else f"{'f' if self.is_float else 'i'}{self.dtype.itemsize * 8}"
        return scalar if self.lanes == 1 else f"v{self.lanes}{scalar}"

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    def like(self, value: float) -> Reg:
        return self.function.constant(value, self.dtype, self.lanes)

    # Arithmetic. Index arithmetic with 0 and 1 emits nothing, which keeps generic code short to compile.

    def __add__(self, other: Number) -> Reg:
        return self if self._is_identity(other, 0) else _binary(self, other, "fadd", "add", "add")

    def __sub__(self, other: Number) -> Reg:
        return self if self._is_identity(other, 0) else _binary(self, other, "fsub", "sub", "sub")

    def __rsub__(self, other: Number) -> Reg:
        return _binary(other, self, "fsub", "sub", "sub")

    def __mul__(self, other: Number) -> Reg:
        return self if self._is_identity(other, 1) else _binary(self, other, "fmul", "mul", "mul")

    def __truediv__(self, other: Number) -> Reg:
        return _binary(self, other, "fdiv", "sdiv", "udiv")

    def __rtruediv__(self, other: Number) -> Reg:
        return _binary(other, self, "fdiv", "sdiv", "udiv")

    def __floordiv__(self, other: Number) -> Reg:
        return self if self._is_identity(other, 1) else _binary(self, other, "", "udiv", "udiv")

    def __rfloordiv__(self, other: Number) -> Reg:
        return _binary(other, self, "", "udiv", "udiv")

    def __mod__(self, other: Number) -> Reg:
        return _binary(self, other, "", "urem", "urem")

    def remainder(self, other: Number) -> Reg:
        """Takes the sign of `self`, as in C."""
        return _binary(self, other, "frem", "srem", "urem")

    def __neg__(self) -> Reg:
        return self.function.emit(self.dtype, self.lanes, f"fneg {self}") if self.is_float else 0 - self

    def __abs__(self) -> Reg:
        if self.is_float:
            return intrinsic("fabs", self)
        return select(self < 0, -self, self) if self.dtype.kind == "i" else self

    def __and__(self, other: Number) -> Reg:
        return _binary(self, other, "", "and", "and")

    def __or__(self, other: Number) -> Reg:
        return _binary(self, other, "", "or", "or")

    def __xor__(self, other: Number) -> Reg:
        return _binary(self, other, "", "xor", "xor")

    def __invert__(self) -> Reg:
        return self ^ -1

    def __lshift__(self, other: Number) -> Reg:
        return _binary(self, other, "", "shl", "shl")

    def __rshift__(self, other: Number) -> Reg:
        return _binary(self, other, "", "ashr", "lshr")

    __radd__ = __add__
    __rmul__ = __mul__

    def _is_identity(self, other: Number, identity: int) -> bool:
        return not self.is_float and isinstance(other, int) and other == identity

    # Comparisons are false for NaN.

    def __lt__(self, other: Number) -> Reg:
        return _binary(self, other, "fcmp olt", "icmp slt", "icmp ult", BOOL)

    def __le__(self, other: Number) -> Reg:
        return _binary(self, other, "fcmp ole", "icmp sle", "icmp ule", BOOL)

    def __gt__(self, other: Number) -> Reg:
        return _binary(self, other, "fcmp ogt", "icmp sgt", "icmp ugt", BOOL)

    def __ge__(self, other: Number) -> Reg:
        return _binary(self, other, "fcmp oge", "icmp sge", "icmp uge", BOOL)

    def equals(self, other: Number) -> Reg:
        return _binary(self, other, "fcmp oeq", "icmp eq", "icmp eq", BOOL)

    def is_nan(self) -> Reg:
        return _binary(self, self, "fcmp uno", "", "", BOOL)

    # Types and lanes

    def to(self, dtype: DType) -> Reg:
        """Convert as C does. A float must fit an integer type."""
        if dtype == self.dtype:
            return self
        if dtype == BOOL:
            return ~self.equals(0)
        grows, signed = dtype.itemsize > self.dtype.itemsize or self.dtype == BOOL, self.dtype.kind == "i"
        if self.is_float:
            opcode = {"f": "fpext" if grows else "fptrunc", "i": "fptosi", "u": "fptoui"}[dtype.kind]
        elif dtype.kind == "f":
            opcode = "sitofp" if signed else "uitofp"
        elif grows:
            opcode = "sext" if signed else "zext"
        else:
            opcode = "trunc" if dtype.itemsize < self.dtype.itemsize else "bitcast"
        return self.function.emit(dtype, self.lanes, f"{opcode} {self} to {type_name(dtype, self.lanes)}")

    def view(self, dtype: DType) -> Reg:
        """The same bits as another type. The lane count changes if the size does."""
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return self.function.emit(dtype, lanes, f"bitcast {self} to {type_name(dtype, lanes)}")

    def splat(self, lanes: int) -> Reg:
        if lanes == self.lanes:
            return self
        return Reg(self.function, self.dtype, lanes, "poison").with_lane(0, self).shuffle([0] * lanes)

    def lane(self, index: Index) -> Reg:
        if self.lanes == 1:
            return self
        return self.function.emit(self.dtype, 1, f"extractelement {self}, {self.function.index(index)}")

    def with_lane(self, index: Index, value: Reg) -> Reg:
        position = self.function.index(index)
        return self.function.emit(self.dtype, self.lanes, f"insertelement {self}, {value}, {position}")

    def shuffle(self, lanes: Sequence[int], other: Reg | None = None) -> Reg:
        """Pick lanes by number; those of `other` follow this vector's."""
        if len(lanes) == 1:
            return self.lane(lanes[0])
        picks = self.function.vector(lanes, I32)
        second = f"{self.type} poison" if other is None else other
        return self.function.emit(self.dtype, len(lanes), f"shufflevector {self}, {second}, {picks}")

    def any(self) -> Reg:
        if self.lanes == 1:
            return self
        return self.function.call(f"llvm.vector.reduce.or.{self.suffix}", [self], BOOL)


Number: TypeAlias = Reg | float
Index: TypeAlias = Reg | int


def unify(*operands: Number) -> list[Reg]:
    """The operands as registers of one type and width."""
    registers = [x for x in operands if isinstance(x, Reg)]
    first, lanes = registers[0], max(x.lanes for x in registers)
    assert all(x.dtype == first.dtype for x in registers), [x.dtype for x in registers]
    constant = first.function.constant
    return [x.splat(lanes) if isinstance(x, Reg) else constant(x, first.dtype, lanes) for x in operands]


def intrinsic(name: str, *operands: Number) -> Reg:
    """An LLVM intrinsic whose operands and result share a type."""
    first, *_ = registers = unify(*operands)
    return first.function.call(f"llvm.{name}.{first.suffix}", registers, first.dtype, first.lanes)


def select(condition: Reg, a: Number, b: Number) -> Reg:
    """Two Python numbers are taken as indices."""
    if not isinstance(a, Reg) and not isinstance(b, Reg):
        a = condition.function.index(int(a))
    a, b = unify(a, b)
    lanes = max(a.lanes, condition.lanes)
    return a.function.emit(a.dtype, lanes, f"select {condition}, {a.splat(lanes)}, {b.splat(lanes)}")


def fma(a: Reg, b: Number, c: Number) -> Reg:
    """a * b + c, in one instruction where there is one."""
    return intrinsic("fmuladd", a, b, c) if a.is_float else a * b + c


def larger(a: Reg, b: Number) -> Reg:
    """One instruction on x86. If either is NaN, the result is `a`."""
    return select(a < b, b, a)


def smaller(a: Reg, b: Number) -> Reg:
    return select(a > b, b, a)


def least(a: Index, b: Index) -> Index:
    if isinstance(a, Reg):
        return smaller(a, b)
    return smaller(b, a) if isinstance(b, Reg) else min(a, b)


def _binary(
    a: Number, b: Number, floats: str, signed: str, unsigned: str, result: DType | None = None
) -> Reg:
    a, b = unify(a, b)
    opcode = floats if a.is_float else signed if a.dtype.kind == "i" else unsigned
    return a.function.emit(a.dtype if result is None else result, a.lanes, f"{opcode} {a}, {b.name}")

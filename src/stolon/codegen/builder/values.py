"""Values in registers, with Python's operators, and the function under construction that computes them.

Types are NumPy's. A Python number takes the other operand's type, and a scalar beside a vector is
spread over its lanes. `//` and `%` are for indices, which are never negative.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

from stolon.core.dtypes import BOOL, I32, DType


class Function(ABC):
    """What a renderer provides. Loops and branches are `with` blocks."""

    index_dtype: ClassVar[DType]
    converts_float16 = True  # in one instruction
    # What a back end computes in its own way, by operation and type, and not with the target's library.
    approximations: ClassVar[Mapping[tuple[str, DType], Callable[[Reg], Reg]]] = {}

    def has(self, feature: str) -> bool:
        """Whether the target is a CPU with this feature, as LLVM names it."""
        return False

    def index(self, value: Index) -> Reg:
        return value if isinstance(value, Reg) else self.constant(value, self.index_dtype)

    def variable(self, initial: Index) -> Variable:
        return Variable(self.index(initial))

    @abstractmethod
    def operand(self, value: Reg) -> str:
        """How an instruction spells it."""

    @abstractmethod
    def constant(self, value: float, dtype: DType, lanes: int = 1) -> Reg: ...

    def vector(self, values: Sequence[float], dtype: DType) -> Reg:
        raise NotImplementedError("this target computes on scalars")

    @abstractmethod
    def instruction(self, op: str, operands: Sequence[Reg], dtype: DType, lanes: int) -> Reg:
        """An operation of the renderer's tables, or else the function of that name in C's library."""

    @abstractmethod
    def call(self, name: str, arguments: Sequence[Index | str], dtype: DType, lanes: int = 1) -> Reg:
        """An argument given as text is in the renderer's own language."""

    @abstractmethod
    def declare(self, initial: Reg) -> Reg:
        """A variable's place, which the instruction "read" takes."""

    @abstractmethod
    def assign(self, place: Reg, value: Reg) -> None: ...

    @abstractmethod
    def advance(self, address: str, dtype: DType, count: Reg) -> str:
        """The address that is `count` elements further on."""

    @abstractmethod
    def load(self, address: str, dtype: DType, lanes: int, mask: Reg | None, invariant: bool) -> Reg: ...

    @abstractmethod
    def store(self, address: str, value: Reg, mask: Reg | None) -> None: ...

    @abstractmethod
    def when(self, condition: Reg) -> AbstractContextManager[None]: ...

    @abstractmethod
    def repeat(self) -> AbstractContextManager[Callable[[Reg], None]]:
        """Loop until the yielded function, `leave_if`, is given a true condition."""

    @abstractmethod
    def loop(self, start: Index, stop: Index, step: Index = 1) -> AbstractContextManager[Reg]: ...


@dataclass(slots=True, eq=False)  # a frozen one takes four times as long to make
class Reg:
    """A scalar or a vector. It never changes, and can be used until the block that made it ends."""

    function: Function
    dtype: DType
    lanes: int
    name: str

    def __str__(self) -> str:
        return self.function.operand(self)

    def __bool__(self) -> bool:
        raise TypeError("a register has no value until the kernel runs; use `when` or `select`")

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    def like(self, value: float) -> Reg:
        return self.function.constant(value, self.dtype, self.lanes)

    # Arithmetic. Integers wrap around. Adding 0 or multiplying by 1 emits nothing.

    def __add__(self, other: Number) -> Reg:
        return self if self._ignores(other, 0) else operation("add", self, other)

    def __sub__(self, other: Number) -> Reg:
        return self if self._ignores(other, 0) else operation("sub", self, other)

    def __rsub__(self, other: Number) -> Reg:
        return operation("sub", other, self)

    def __mul__(self, other: Number) -> Reg:
        return self if self._ignores(other, 1) else operation("mul", self, other)

    def __truediv__(self, other: Number) -> Reg:
        """C's division, which truncates integers. Their divisor must be neither 0 nor -1."""
        return operation("div", self, other)

    def __rtruediv__(self, other: Number) -> Reg:
        return operation("div", other, self)

    def __floordiv__(self, other: Number) -> Reg:
        return self if self._ignores(other, 1) else operation("udiv", self, other)

    def __rfloordiv__(self, other: Number) -> Reg:
        return operation("udiv", other, self)

    def __mod__(self, other: Number) -> Reg:
        return operation("urem", self, other)

    def __neg__(self) -> Reg:
        return operation("neg", self) if self.is_float else 0 - self

    def __abs__(self) -> Reg:
        if self.is_float:
            return operation("fabs", self)
        return self if self.dtype.kind == "u" else select(self < 0, -self, self)

    def __and__(self, other: Number) -> Reg:
        return self if other is True else operation("and", self, other)

    def __or__(self, other: Number) -> Reg:
        return operation("or", self, other)

    def __xor__(self, other: Number) -> Reg:
        return operation("xor", self, other)

    def __invert__(self) -> Reg:
        return self ^ (True if self.dtype == BOOL else -1)

    def __lshift__(self, other: Number) -> Reg:
        """By less than the width, as is `>>`."""
        return operation("shl", self, other)

    def __rshift__(self, other: Number) -> Reg:
        return operation("shr", self, other)

    __radd__, __rmul__, __rand__ = __add__, __mul__, __and__

    def _ignores(self, other: Number, neutral: int) -> bool:
        return isinstance(other, int) and other == neutral and not self.is_float

    # Comparisons are false for NaN.

    def __lt__(self, other: Number) -> Reg:
        return operation("lt", self, other, dtype=BOOL)

    def __le__(self, other: Number) -> Reg:
        return operation("le", self, other, dtype=BOOL)

    def __gt__(self, other: Number) -> Reg:
        return operation("gt", self, other, dtype=BOOL)

    def __ge__(self, other: Number) -> Reg:
        return operation("ge", self, other, dtype=BOOL)

    def equals(self, other: Number) -> Reg:
        return operation("eq", self, other, dtype=BOOL)

    def is_nan(self) -> Reg:
        return operation("unordered", self, self, dtype=BOOL)

    # Types and lanes

    def to(self, dtype: DType) -> Reg:
        """Convert as C does. A float must fit an integer type."""
        if dtype == self.dtype:
            return self
        return ~self.equals(0) if dtype == BOOL else operation("convert", self, dtype=dtype)

    def view(self, dtype: DType) -> Reg:
        """The same bits as another type. The lane count changes if the size does."""
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return self.function.instruction("bitcast", [self], dtype, lanes)

    def splat(self, lanes: int) -> Reg:
        return self if lanes == self.lanes else self.function.instruction("splat", [self], self.dtype, lanes)

    def lane(self, index: Index) -> Reg:
        f = self.function
        return self if self.lanes == 1 else f.instruction("extract", [self, f.index(index)], self.dtype, 1)

    def shuffle(self, lanes: Sequence[int], other: Reg | None = None) -> Reg:
        """Pick lanes by number; those of `other` follow this vector's."""
        if len(lanes) == 1:
            return self.lane(lanes[0])
        operands = self, self if other is None else other, self.function.vector(lanes, I32)
        return self.function.instruction("shuffle", operands, self.dtype, len(lanes))

    def any(self) -> Reg:
        return self if self.lanes == 1 else self.function.instruction("any", [self], BOOL, 1)


Number: TypeAlias = Reg | float
Index: TypeAlias = Reg | int
Condition: TypeAlias = Reg | bool


class Variable:
    """A value that changes in loops and branches. It ends up in a register."""

    def __init__(self, initial: Reg) -> None:
        self._place = initial.function.declare(initial)

    def get(self) -> Reg:
        place = self._place
        return place.function.instruction("read", (place,), place.dtype, place.lanes)

    def set(self, value: Number) -> None:
        self._place.function.assign(*unify(self._place, value))


def unify(*operands: Number) -> list[Reg]:
    """The operands as registers of one type and width."""
    widest: Reg | None = None
    for x in operands:
        if isinstance(x, Reg):
            assert widest is None or x.dtype == widest.dtype, (x.dtype, widest.dtype)
            if widest is None or x.lanes > widest.lanes:
                widest = x
    assert widest is not None
    constant, dtype, lanes = widest.function.constant, widest.dtype, widest.lanes
    return [x.splat(lanes) if isinstance(x, Reg) else constant(x, dtype, lanes) for x in operands]


def operation(op: str, *operands: Number, dtype: DType | None = None) -> Reg:
    """Lane by lane, on operands of one type. The result has that type too, unless `dtype` is given."""
    registers = unify(*operands)
    first = registers[0]
    return first.function.instruction(op, registers, first.dtype if dtype is None else dtype, first.lanes)


def select(condition: Reg, a: Number, b: Number) -> Reg:
    """Two Python numbers are taken as indices."""
    if not isinstance(a, Reg) and not isinstance(b, Reg):
        a = condition.function.index(int(a))
    a, b = unify(a, b)
    lanes = max(a.lanes, condition.lanes)
    return a.function.instruction("select", [condition, a.splat(lanes), b.splat(lanes)], a.dtype, lanes)


def fma(a: Reg, b: Number, c: Number) -> Reg:
    """a * b + c, in one instruction where there is one. The compilers are told to fuse nothing else."""
    return operation("fma", a, b, c) if a.is_float else a * b + c


def larger(a: Reg, b: Number) -> Reg:
    """One instruction on x86. If either is NaN, the result is `a`."""
    return select(a < b, b, a)


def smaller(a: Reg, b: Number) -> Reg:
    return select(a > b, b, a)


def least(a: Index, b: Index) -> Index:
    if isinstance(a, Reg):
        return smaller(a, b)
    return smaller(b, a) if isinstance(b, Reg) else min(a, b)

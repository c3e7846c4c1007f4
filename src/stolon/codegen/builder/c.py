"""Renders a function's body as C, in the common part of OpenCL's and CUDA's. No data makes it undefined."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from stolon.codegen.builder.values import Condition, Function, Index, Reg
from stolon.core.dtypes import BOOL, F64, U32, DType

# Positions and sizes: signed, never overflowing, and 32 bits wide in a kernel whose tensors are known to fit.
INDEX: DType = np.dtype([("index", np.int64)])

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "udiv": "/", "urem": "%"}
_SIGNS |= {"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}
_SIGNS |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ult": "<", "unordered": "!="}
_UNSIGNED = {"udiv", "urem", "ult"}
_WRAPPING = {"add", "sub", "mul", "shl"}  # C leaves their overflow undefined for signed integers
_OTHERS = {"neg": "-{0}", "select": "{0} ? {1} : {2}", "convert": "({result}){0}", "read": "{0}"}


class CFunction(Function):
    index_dtype = INDEX

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.largest_index = 0  # of the constants
        self._numbers = itertools.count()
        self._depth = 1

    def emit(self, expression: str, dtype: DType) -> Reg:
        name = self.fresh("v")
        self.do(f"{c_type(dtype)} {name} = {expression};")
        return Reg(self, dtype, 1, name)

    def do(self, statement: str) -> None:
        self.lines.append("  " * self._depth + statement)

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    # Values

    def operand(self, value: Reg) -> str:
        return value.name

    def constant(self, value: float, dtype: DType, lanes: int = 1) -> Reg:
        if dtype == INDEX:
            self.largest_index = max(self.largest_index, abs(int(value)))
        return Reg(self, dtype, 1, _literal(value, dtype))

    def instruction(self, op: str, operands: Sequence[Reg], dtype: DType, lanes: int) -> Reg:
        x = operands[0]
        if op in _SIGNS:
            is_unsigned = op in _UNSIGNED or (op in _WRAPPING and x.dtype.kind in "iu")
            cast = f"({_unsigned(x.dtype)})" if is_unsigned else ""
            return self.emit(f"{cast}{x} {_SIGNS[op]} {cast}{operands[1]}", dtype)
        if op in _OTHERS:
            return self.emit(_OTHERS[op].format(*operands, result=c_type(dtype)), dtype)
        if op != "bitcast":
            return self.call(op, operands, dtype)  # both dialects overload C's names for float32
        if x.is_float == (dtype.kind == "f"):
            return x.to(dtype)
        bits = _unsigned(dtype)
        return self.emit(f"as_{bits}({x})" if x.is_float else f"as_{c_type(dtype)}(({bits}){x})", dtype)

    def call(self, name: str, arguments: Sequence[Index | str], dtype: DType, lanes: int = 1) -> Reg:
        return self.emit(f"{name}({', '.join(map(str, arguments))})", dtype)

    # Memory

    def declare(self, initial: Reg) -> Reg:
        return self.emit(initial.name, initial.dtype)

    def assign(self, place: Reg, value: Reg) -> None:
        self.do(f"{place} = {value};")

    def advance(self, address: str, dtype: DType, count: Reg) -> str:
        """It stays an array and an index, since C allows no pointer outside its array."""
        array, _, start = address.partition("[")
        return f"{array}[{start[:-1]} + {count}]" if start else f"{array}[{count}]"

    def load(self, address: str, dtype: DType, lanes: int, mask: Reg | None, invariant: bool) -> Reg:
        return self.emit(_element(address) if mask is None else f"{mask} ? {_element(address)} : 0", dtype)

    def store(self, address: str, value: Reg, mask: Reg | None) -> None:
        with self.when(True if mask is None else mask):
            self.do(f"{_element(address)} = {value};")

    # Control

    @contextmanager
    def when(self, condition: Condition) -> Iterator[None]:
        if condition is True:
            yield
        else:
            with self._block(f"if ({0 if condition is False else condition})"):
                yield

    @contextmanager
    def repeat(self) -> Iterator[Callable[[Reg], None]]:
        depth = self._depth + 1

        def leave_if(condition: Reg) -> None:
            assert self._depth == depth, "`break` would leave only the inner block"
            self.do(f"if ({condition}) break;")

        with self._block("for (;;)"):
            yield leave_if

    @contextmanager
    def loop(
        self, start: Index, stop: Index, step: Index = 1, *, unroll: bool | int = False
    ) -> Iterator[Reg]:
        """`unroll` is a factor, or True for all of a loop with constant bounds."""
        i = self.fresh("j")  # `i8` and its like are types
        if unroll:
            self.do("#pragma unroll" if unroll is True else f"#pragma unroll {unroll}")
        first, end, stride = map(self.index, (start, stop, step))
        with self._block(f"for (idx {i} = {first}; {i} < {end}; {i} += {stride})"):
            yield Reg(self, INDEX, 1, i)

    @contextmanager
    def _block(self, head: str) -> Iterator[None]:
        self.do(head + " {")
        self._depth += 1
        yield
        self._depth -= 1
        self.do("}")


def c_type(dtype: DType) -> str:
    return "idx" if dtype == INDEX else "bool" if dtype == BOOL else f"{dtype.kind}{dtype.itemsize * 8}"


def _unsigned(dtype: DType) -> str:
    """At least 32 bits wide, or C would promote it to a signed type."""
    return "uidx" if dtype == INDEX else "u64" if dtype.itemsize == 8 else "u32"


def _element(address: str) -> str:
    return address if "[" in address else f"{address}[0]"


def _literal(number: float, dtype: DType) -> str:
    if dtype.kind != "f":
        whole = int(number)
        return f"(({c_type(dtype)}){whole if abs(whole) < 2**63 else f'{whole % 2**64:#x}u'})"
    with np.errstate(over="ignore"):
        exact = float(dtype.type(number))
    if math.isfinite(exact):
        return f"({exact!r}{'' if dtype == F64 else 'f'})"
    return f"(({c_type(dtype)})as_f32({int(np.float32(exact).view(U32)):#x}u))"

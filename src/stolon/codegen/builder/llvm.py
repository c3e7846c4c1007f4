"""Renders a function as LLVM's text, with what only a CPU has: addresses as numbers, gathers and atomics."""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, Self

import numpy as np

from stolon.backends.cpu.target import Target
from stolon.codegen.builder.pointer import Pointer, memory_dtype
from stolon.codegen.builder.values import Function, Index, Reg
from stolon.core.dtypes import BOOL, F16, F32, I64, U16, DType

# For floats, signed integers and unsigned ones.
_BINARY = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "rem": ("", "srem", "urem"),
    "shr": ("", "ashr", "lshr"),
    **{op: ("", op, op) for op in ("udiv", "urem", "and", "or", "xor", "shl")},
    **{op: (f"fcmp o{op}", f"icmp s{op}", f"icmp u{op}") for op in ("lt", "le", "gt", "ge")},
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ult": ("", "icmp ult", "icmp ult"),
    "unordered": ("fcmp uno", "", ""),
}
_BINARY_COLUMN = {"f": 0, "i": 1}
_OTHERS = {
    "neg": "fneg {0}",
    "select": "select {0}, {1}, {2}",
    "bitcast": "bitcast {0} to {result}",
    "read": "load {result}, ptr {0.name}",
    "extract": "extractelement {0}, {1}",
    "insert": "insertelement {0}, {1}, {2}",
    "shuffle": "shufflevector {0}, {1}, {2}",
}
_INTRINSICS = {
    **{op: op for op in ("fabs", "sqrt", "floor", "ceil", "rint", "copysign")},
    "fma": "fmuladd",
    "any": "vector.reduce.or",
}


class LlvmDefinition(NamedTuple):
    """A finished function: its text, and the declarations of what it calls."""

    name: str
    text: str
    declarations: dict[str, str]
    is_tile: bool = False  # a helper whose instructions are pinned in their places


class LlvmFunction(Function):
    """Takes `arity` 64-bit integers, addresses among them, and returns one."""

    index_dtype = I64

    def __init__(self, target: Target, arity: int) -> None:
        self.target, self.converts_float16 = target, target.converts_float16
        self.parameters = [Reg(self, I64, 1, f"%p{i}") for i in range(arity)]
        self._prologue: list[str] = []
        self._lines: list[str] = []
        self._declarations: dict[str, str] = {}
        self._names = 0

    def finish(self, name: str, *, is_helper: bool = False) -> LlvmDefinition:
        head = f"define i64 @{name}({', '.join(map(str, self.parameters))}) nounwind noinline {{"
        text = "\n".join([head, *self._prologue, *self._lines, "ret i64 0", "}"])
        return LlvmDefinition(name, text, self._declarations, is_helper and "asm sideeffect" in text)

    def has(self, feature: str) -> bool:
        return self.target.has(feature)

    def emit(self, instruction: str, dtype: DType = I64, lanes: int = 1) -> Reg:
        self._names += 1
        name = f"%v{self._names}"
        self._lines.append(f"{name} = {instruction}")
        return Reg(self, dtype, lanes, name)

    def do(self, instruction: str) -> None:
        """One that has no result."""
        self._lines.append(instruction)

    # Values

    def operand(self, value: Reg) -> str:
        return f"{type_name(value.dtype, value.lanes)} {value.name}"

    def constant(self, value: float, dtype: DType, lanes: int = 1) -> Reg:
        text = _literal(value, dtype)
        return Reg(self, dtype, lanes, text if lanes == 1 else f"splat ({type_name(dtype)} {text})")

    def vector(self, values: Sequence[float], dtype: DType) -> Reg:
        kind = type_name(dtype)
        elements = ", ".join([f"{kind} {_literal(value, dtype)}" for value in values])
        return Reg(self, dtype, len(values), f"<{elements}>")

    def instruction(self, op: str, operands: Sequence[Reg], dtype: DType, lanes: int) -> Reg:
        x, kind = operands[0], type_name(dtype, lanes)
        if op in _BINARY:
            opcode = _BINARY[op][_BINARY_COLUMN.get(x.dtype.kind, 2)]
            return self.emit(f"{opcode} {self.operand(x)}, {operands[1].name}", dtype, lanes)
        if op in _OTHERS:
            return self.emit(_OTHERS[op].format(*operands, result=kind), dtype, lanes)
        if op in _INTRINSICS:
            return self.call(f"llvm.{_INTRINSICS[op]}.{_suffix(x)}", operands, dtype, lanes)
        match op:
            case "convert":
                return self.emit(f"{_conversion(x.dtype, dtype)} {x} to {kind}", dtype, lanes)
            case "splat":
                first = self.emit(f"insertelement {kind} poison, {x}, i64 0").name
                zeros = f"<{lanes} x i32> zeroinitializer"
                return self.emit(f"shufflevector {kind} {first}, {kind} poison, {zeros}", dtype, lanes)
            case "widen_f16":
                return x.view(F16).to(F32)
            case "narrow_f16":
                return x.to(F16).view(U16)
        return self._lane_by_lane(op + "f" * (dtype == F32), operands)

    def _lane_by_lane(self, name: str, operands: Sequence[Reg]) -> Reg:
        x = operands[0]
        if x.lanes == 1:
            return self.call(name, operands, x.dtype)
        result = self.variable(x)
        with self.loop(0, x.lanes) as lane:
            value = self.call(name, [operand.lane(lane) for operand in operands], x.dtype)
            result.set(self.instruction("insert", [result.get(), value, lane], x.dtype, x.lanes))
        return result.get()

    def call(self, name: str, arguments: Sequence[Index | str], dtype: DType = I64, lanes: int = 1) -> Reg:
        return self.emit(self._call(type_name(dtype, lanes), name, arguments), dtype, lanes)

    def call_void(self, name: str, arguments: Sequence[Index | str]) -> None:
        self.do(self._call("void", name, arguments))

    def _call(self, result: str, name: str, arguments: Sequence[Index | str]) -> str:
        operands = [x if isinstance(x, str) else str(self.index(x)) for x in arguments]
        types = [text[: text.index(">") + 1] if text[0] == "<" else text.split()[0] for text in operands]
        self._declarations[name] = f"declare {result} @{name}({', '.join(types)})"
        return f"call {result} @{name}({', '.join(operands)})"

    # Memory

    def stack(self, dtype: DType, lanes: int) -> Reg:
        with self.prologue():
            return self.emit(f"alloca {type_name(dtype, lanes)}, align 64", dtype, lanes)

    def declare(self, initial: Reg) -> Reg:
        self.assign(place := self.stack(initial.dtype, initial.lanes), initial)
        return place

    def assign(self, place: Reg, value: Reg) -> None:
        self.do(f"store {value}, ptr {place.name}")

    def advance(self, address: str, dtype: DType, count: Reg) -> str:
        return self.emit(f"getelementptr {type_name(dtype)}, ptr {address}, {count}").name

    def load(self, address: str, dtype: DType, lanes: int, mask: Reg | None, invariant: bool) -> Reg:
        """A mask is for a vector's lanes. A scalar beside them is always there."""
        if mask is not None and lanes > 1:
            zero = self.constant(0, dtype, lanes)
            name = f"llvm.masked.load.{_suffix(zero)}.p0"
            return self.call(name, [f"ptr {address}", mask, zero], dtype, lanes)
        kind, note = type_name(dtype, lanes), ", !invariant.load !{}" if invariant else ""
        return self.emit(f"load {kind}, ptr {address}, align {dtype.itemsize}{note}", dtype, lanes)

    def store(self, address: str, value: Reg, mask: Reg | None) -> None:
        if mask is not None and value.lanes > 1:
            if self.has("avx512f") and not value.is_float:
                # LLVM 22.1 merges a truncation into the store, and then forgets it if the mask is a
                # constant with one lane set. The wider element would overwrite its neighbours.
                mask = self._opaque(mask)
            self.call_void(f"llvm.masked.store.{_suffix(value)}.p0", [value, f"ptr {address}", mask])
        else:
            self.do(f"store {value}, ptr {address}, align {value.dtype.itemsize}")

    def _opaque(self, mask: Reg) -> Reg:
        """The same mask, whose value LLVM cannot know. It has at most 32 lanes."""
        bits, lanes = f"i{mask.lanes}", mask.lanes
        packed = self.emit(f"bitcast {mask} to {bits}").name
        word = self.emit(f"zext {bits} {packed} to i64")
        hidden = self.emit(f'call i64 asm "", "=r,0"({word}) nounwind memory(none)')
        packed = self.emit(f"trunc {hidden} to {bits}").name
        return self.emit(f"bitcast {bits} {packed} to {type_name(BOOL, lanes)}", BOOL, lanes)

    # Control

    @contextmanager
    def prologue(self) -> Iterator[None]:
        """Emit at the start of the function, where the results are visible to all of it."""
        body, self._lines = self._lines, self._prologue
        yield
        self._lines = body

    @contextmanager
    def when(self, condition: Reg) -> Iterator[None]:
        then, end = self._fresh("b"), self._fresh("b")
        self._lines += [f"br {condition}, label %{then}, label %{end}", f"{then}:"]
        yield
        self._lines += [f"br label %{end}", f"{end}:"]

    @contextmanager
    def repeat(self) -> Iterator[Callable[[Reg], None]]:
        start, end = self._fresh("b"), self._fresh("b")

        def leave_if(condition: Reg) -> None:
            stay = self._fresh("b")
            self._lines += [f"br {condition}, label %{end}, label %{stay}", f"{stay}:"]

        self._lines += [f"br label %{start}", f"{start}:"]
        yield leave_if
        self._lines += [f"br label %{start}", f"{end}:"]

    @contextmanager
    def loop(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Reg]:
        is_known = isinstance(start, int) and isinstance(stop, int) and isinstance(step, int)
        if is_known and 0 < stop - start <= step:
            yield self.index(start)  # LLVM would be slow to find that it goes round once
            return
        counter = self.variable(start)
        with self.repeat() as leave_if:
            position = counter.get()
            leave_if(position >= stop)
            yield position
            counter.set(position + step)

    def return_if(self, condition: Reg, value: Index) -> None:
        with self.when(condition):
            self._lines += [f"ret {self.index(value)}", f"{self._fresh('b')}:"]

    def _fresh(self, prefix: str) -> str:
        self._names += 1
        return f"{prefix}{self._names}"


@dataclass(slots=True, eq=False)
class CpuPointer(Pointer):
    function: LlvmFunction

    @classmethod
    def at(cls, address: Reg, dtype: DType, *, invariant: bool = False) -> Self:
        f = address.function
        assert isinstance(f, LlvmFunction)
        return cls(f, dtype, f.emit(f"inttoptr {address} to ptr").name, invariant)

    @classmethod
    def on_stack(cls, f: LlvmFunction, dtype: DType, count: int) -> Self:
        return cls(f, dtype, f.stack(dtype, count).name)

    def __str__(self) -> str:
        return f"ptr {self.name}"

    @property
    def address(self) -> Reg:
        return self.function.emit(f"ptrtoint {self} to i64")

    def gather(self, offsets: Reg, mask: Reg | None = None) -> Reg:
        zero = self.function.constant(0, memory_dtype(self.dtype), offsets.lanes)
        name = f"llvm.masked.gather.{_suffix(zero)}.v{zero.lanes}p0"
        raw = self.function.call(name, [*self._lanes(offsets, mask), zero], zero.dtype, zero.lanes)
        return self._decode(raw)

    def scatter(self, offsets: Reg, value: Reg, mask: Reg | None = None) -> None:
        value = self._encode(value.splat(offsets.lanes))
        name = f"llvm.masked.scatter.{_suffix(value)}.v{value.lanes}p0"
        self.function.call_void(name, [value, *self._lanes(offsets, mask)])

    def prefetch(self, level: int = 2) -> None:
        """Start to bring the line into the cache of that level. Any address is safe."""
        self.function.call_void("llvm.prefetch.p0", [str(self), "i32 0", f"i32 {4 - level}", "i32 1"])

    def _lanes(self, offsets: Reg, mask: Reg | None) -> list[Reg | str]:
        addresses = self.function.advance(self.name, memory_dtype(self.dtype), offsets)
        everything = self.function.constant(True, BOOL, offsets.lanes)
        return [f"<{offsets.lanes} x ptr> {addresses}", everything if mask is None else mask]

    # Atomic access to a 64-bit word, sequentially consistent.

    def load_atomic(self) -> Reg:
        return self.function.emit(f"load atomic i64, {self} seq_cst, align 8")

    def release(self, value: Index) -> None:
        """A store that publishes all the stores before it."""
        self.function.do(f"store atomic {self.function.index(value)}, {self} release, align 8")

    def add_atomic(self, value: Index) -> None:
        self.function.emit(f"atomicrmw add {self}, {self.function.index(value)} seq_cst")

    def exchange_if(self, expected: Index, value: Index) -> Reg:
        f = self.function
        pair = f.emit(f"cmpxchg {self}, {f.index(expected)}, {f.index(value)} seq_cst seq_cst")
        return f.emit(f"extractvalue {{i64, i1}} {pair.name}, 1", BOOL)


@cache
def type_name(dtype: DType, lanes: int = 1) -> str:
    bits = 1 if dtype == BOOL else dtype.itemsize * 8
    scalar = {16: "half", 32: "float", 64: "double"}[bits] if dtype.kind == "f" else f"i{bits}"
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def _suffix(x: Reg) -> str:
    """Its type, as the names of intrinsics spell it."""
    scalar = f"f{x.dtype.itemsize * 8}" if x.is_float else type_name(x.dtype)
    return scalar if x.lanes == 1 else f"v{x.lanes}{scalar}"


def _literal(value: float, dtype: DType) -> str:
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return "0x" + struct.pack(">d", dtype.type(value)).hex()
    return str(int(value)) if dtype.kind != "b" else "true" if value else "false"


def _conversion(old: DType, new: DType) -> str:
    grows, signed = new.itemsize > old.itemsize or old == BOOL, old.kind == "i"
    if old.kind == "f":
        return {"f": "fpext" if grows else "fptrunc", "i": "fptosi", "u": "fptoui"}[new.kind]
    if new.kind == "f":
        return "sitofp" if signed else "uitofp"
    if grows:
        return "sext" if signed else "zext"
    return "trunc" if new.itemsize < old.itemsize else "bitcast"

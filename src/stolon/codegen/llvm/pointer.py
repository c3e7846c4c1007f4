"""Typed addresses. Loads and stores convert between how a type is kept in memory and in registers."""

from __future__ import annotations

from dataclasses import dataclass

from stolon.codegen.arithmetic import register_dtype
from stolon.codegen.llvm import halves
from stolon.codegen.llvm.function import Function
from stolon.codegen.llvm.registers import Index, Reg, type_name
from stolon.core.dtypes import BOOL, I64, U8, U16, DType, is_half


@dataclass(frozen=True, slots=True)
class Pointer:
    """`pointer + n` moves by n elements. A `mask` leaves lanes untouched; loads give 0 in them."""

    function: Function
    dtype: DType
    name: str
    constant: bool = False  # nothing writes here during this call, so loads may be moved freely

    @staticmethod
    def at(address: Reg, dtype: DType, *, constant: bool = False) -> Pointer:
        return Pointer(
            address.function, dtype, address.function.assign(f"inttoptr {address} to ptr"), constant
        )

    def __str__(self) -> str:
        return f"ptr {self.name}"

    def __add__(self, count: Index) -> Pointer:
        if isinstance(count, int) and count == 0:
            return self
        return Pointer(self.function, self.dtype, self._offset(self.function.index(count)), self.constant)

    @property
    def address(self) -> Reg:
        return self.function.emit(I64, 1, f"ptrtoint {self} to i64")

    def view(self, dtype: DType) -> Pointer:
        return Pointer(self.function, dtype, self.name, self.constant)

    def load(self, lanes: int = 1, mask: Reg | None = None) -> Reg:
        zero = self.function.constant(0, self._stored, lanes)
        if mask is not None and lanes > 1:
            name = f"llvm.masked.load.{zero.suffix}.p0"
            return self._decode(self.function.call(name, [str(self), mask, zero], self._stored, lanes))
        note = ", !invariant.load !{}" if self.constant else ""
        instruction = f"load {zero.type}, {self}, align {self.dtype.itemsize}{note}"
        return self._decode(self.function.emit(self._stored, lanes, instruction))

    def store(self, value: Index, mask: Reg | None = None) -> None:
        value = self._encode(self.function.index(value))
        if mask is not None and value.lanes > 1:
            self.function.call_void(f"llvm.masked.store.{value.suffix}.p0", [value, str(self), mask])
        else:
            self.function.do(f"store {value}, {self}, align {self.dtype.itemsize}")

    def gather(self, offsets: Reg, mask: Reg | None = None) -> Reg:
        zero = self.function.constant(0, self._stored, offsets.lanes)
        name = f"llvm.masked.gather.{zero.suffix}.v{zero.lanes}p0"
        return self._decode(
            self.function.call(name, [*self._lanes(offsets, mask), zero], zero.dtype, zero.lanes)
        )

    def scatter(self, offsets: Reg, value: Reg, mask: Reg | None = None) -> None:
        value = self._encode(value.splat(offsets.lanes))
        name = f"llvm.masked.scatter.{value.suffix}.v{value.lanes}p0"
        self.function.call_void(name, [value, *self._lanes(offsets, mask)])

    def prefetch(self, level: int = 2) -> None:
        """Start to bring the line into the cache of that level. Any address is safe."""
        self.function.call_void("llvm.prefetch.p0", [str(self), "i32 0", f"i32 {4 - level}", "i32 1"])

    # Atomic access to a 64-bit word, sequentially consistent.

    def load_atomic(self) -> Reg:
        return self.function.emit(I64, 1, f"load atomic i64, {self} seq_cst, align 8")

    def release(self, value: Index) -> None:
        """A store that publishes all the stores before it."""
        self.function.do(f"store atomic {self.function.index(value)}, {self} release, align 8")

    def add_atomic(self, value: Index) -> None:
        self.function.assign(f"atomicrmw add {self}, {self.function.index(value)} seq_cst")

    def exchange_if(self, expected: Index, value: Index) -> Reg:
        old, new = self.function.index(expected), self.function.index(value)
        pair = self.function.assign(f"cmpxchg {self}, {old}, {new} seq_cst seq_cst")
        return self.function.emit(BOOL, 1, f"extractvalue {{i64, i1}} {pair}, 1")

    @property
    def _stored(self) -> DType:
        return U8 if self.dtype == BOOL else U16 if is_half(self.dtype) else self.dtype

    def _decode(self, value: Reg) -> Reg:
        return halves.widen(value, self.dtype) if is_half(self.dtype) else value.to(self.dtype)

    def _encode(self, value: Reg) -> Reg:
        assert value.dtype == register_dtype(self.dtype), (value.dtype, self.dtype)
        return halves.narrow(value, self.dtype) if is_half(self.dtype) else value.to(self._stored)

    def _offset(self, count: Reg) -> str:
        return self.function.assign(f"getelementptr {type_name(self._stored)}, {self}, {count}")

    def _lanes(self, offsets: Reg, mask: Reg | None) -> list[Reg | str]:
        everything = self.function.constant(True, BOOL, offsets.lanes)
        return [f"<{offsets.lanes} x ptr> {self._offset(offsets)}", everything if mask is None else mask]

"""Exact products of 8-bit integers on a CPU, several to each 32-bit word.

With VNNI one instruction sums four products of an unsigned and a signed byte. Any other pair is
widened to 16 bits and summed two at a time: the older instruction for bytes saturates.
"""

from typing import Self

import numpy as np

from stolon.backends.cpu.target import Target
from stolon.codegen.builder.values import Function, Reg
from stolon.codegen.expressions.lazy import Lazy
from stolon.codegen.expressions.terms import Apply, Literal, Term
from stolon.codegen.formats.format import AnyTarget, TileShape, WeightFormat
from stolon.codegen.schedule import lower_maps
from stolon.codegen.schedule.schedule import Schedule
from stolon.core.dims import ceil_div
from stolon.core.dtypes import I8, I16, I32, U8, DType
from stolon.storage.pieces import derive, elementwise, pieces, set_aside


class IntegerWords(WeightFormat):
    @classmethod
    def suiting(cls, left: DType, weights: Lazy, target: AnyTarget) -> Self | None:
        if left.itemsize > 1 or not isinstance(target, Target):
            return None
        return cls(I32, I32, 4 if (left, weights.dtype) == (U8, I8) and has_vnni(target) else 2)

    def largest_tile(self, target: Target) -> TileShape:
        """Without VNNI a product needs a register of its own, and LLVM spills if that leaves none free."""
        tile = super().largest_tile(target)
        is_tight = (target.registers < 32 and not has_vnni(target)) if target.is_x86 else self.factors == 2
        return tile._replace(rows=tile.rows - 1) if is_tight else tile

    def left_operand(self, schedule: Schedule, x: Lazy, depth_axis: int) -> Lazy:
        """Contiguous along the depth, and a whole number of words long."""
        x = x if self.factors > 2 else widened(schedule, x, I16)
        return schedule.store(padded(schedule, x, depth_axis, self.factors), inner=depth_axis)

    def right_operand(self, schedule: Schedule, weights: Lazy) -> Lazy:
        """[..., depth, columns] as words, each of which holds `factors` consecutive rows."""
        factors = self.factors
        x = padded(schedule, schedule.store(weights), -2, factors)
        *batch, depth, columns = x.shape
        shape, bits = (*batch, depth // factors, columns), 32 // factors
        if x.is_constant:
            return as_words(x, np.dtype(f"i{bits // 8}"))
        word: Term = Literal(I32, 0)
        for row in range(factors):
            part = x.slice((*[0] * len(batch), row, 0), shape, (*[1] * len(batch), factors, 1))
            field = Apply(I32, "and", (Apply(I32, "cast", (part.term,)), Literal(I32, (1 << bits) - 1)))
            word = Apply(I32, "or", (word, Apply(I32, "shl", (field, Literal(I32, row * bits)))))
        return Lazy(shape, word)

    def multiply_add(self, left: Reg, right: Reg, total: Reg) -> Reg:
        f, lanes = left.function, left.lanes
        if has_vnni(f):
            name, part = ("vpdpbusd", I8) if self.factors == 4 else ("vpdpwssd", I16)
            return vnni_product(name, total, left.view(part), right.view(part))
        if f.has("sse2"):
            return add_pairs(total, left.view(I16), right.view(I16))
        for half in (0, 1):
            factors = [(right >> 16 * half).to(I16), left.view(I16).shuffle([half] * lanes)]
            total += f.call("llvm.aarch64.neon.smull.v4i32", factors, I32, lanes)
        return total


def has_vnni(target: Target | Function) -> bool:
    return target.has("avx512vnni") or (target.has("avxvnni") and not target.has("avx512bw"))


def vnni_product(instruction: str, total: Reg, first: Reg, second: Reg) -> Reg:
    name = f"llvm.x86.avx512.{instruction}.{total.lanes * 32}"
    return total.function.call(name, [total, first, second], I32, total.lanes)


def add_pairs(total: Reg, first: Reg, second: Reg) -> Reg:
    """Each lane gains two products of 16-bit integers, on any x86."""
    name = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[total.lanes]
    return total + total.function.call(f"llvm.x86.{name}", [first, second], I32, total.lanes)


def widened(schedule: Schedule, x: Lazy, dtype: DType) -> Lazy:
    if x.is_constant:
        return Lazy.constant(elementwise(lambda piece: piece.astype(dtype), x.array()))
    return lower_maps.elementwise(schedule, "cast", [x], dtype)


def as_words(constant: Lazy, field: DType, word: DType = I32) -> Lazy:
    """[..., depth, columns] as words, each of which holds consecutive rows as `field`."""
    array, factors = constant.array(), word.itemsize // field.itemsize
    *batch, depth, columns = array.shape
    fields = array.reshape(*batch, depth // factors, factors, columns).swapaxes(-1, -2)
    return Lazy.constant(derive([array], fields.shape, field, pieces(fields, factors)).view(word)[..., 0])


def padded(schedule: Schedule, x: Lazy, axis: int, multiple: int) -> Lazy:
    axis %= len(x.shape)
    extra = ceil_div(x.shape[axis], multiple) * multiple - x.shape[axis]
    if extra == 0:
        return x
    pads = tuple((0, extra if i == axis else 0) for i in range(len(x.shape)))
    if x.is_constant:
        array = x.array()
        return Lazy.constant(set_aside(np.pad(array, np.array(pads)), [array]))
    return lower_maps.pad(schedule, x, Lazy((), Literal(x.dtype, 0)), pads=pads)

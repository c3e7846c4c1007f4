"""Exact products of 8-bit integers on Arm: four to a lane with the dot product, and eight with I8MM."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from stolon.backends.cpu.target import Target
from stolon.codegen.builder.pointer import Pointer
from stolon.codegen.builder.values import Index, Reg
from stolon.codegen.expressions.lazy import Lazy, typical
from stolon.codegen.expressions.terms import Literal
from stolon.codegen.formats.format import AnyTarget
from stolon.codegen.formats.integers import IntegerWords, as_words, padded
from stolon.codegen.schedule import lower_maps
from stolon.codegen.schedule.schedule import Schedule
from stolon.core.dtypes import I8, I32, I64, U8, DType
from stolon.storage.pieces import pieces

SHALLOWEST_MATRIX = 16  # less depth would be mostly padding


@dataclass(frozen=True)
class DotWords(IntegerWords):
    signs: str = "s"  # of the left and the right side, as the instructions' names start: s, u, us or su

    def __str__(self) -> str:
        return f"{super().__str__()}_{self.signs}"

    @classmethod
    def suiting(cls, left: DType, weights: Lazy, target: AnyTarget) -> Self | None:
        if left.itemsize > 1 or not isinstance(target, Target):
            return None
        signs = _signs(left, weights.dtype)
        return cls(I32, I32, 4, signs) if target.has("dotprod" if len(signs) == 1 else "i8mm") else None

    def multiply_add(self, left: Reg, right: Reg, total: Reg) -> Reg:
        if self.signs == "us":
            return dot_product("usdot", total, left, right)
        return dot_product(f"{self.signs[::-1]}dot", total, right, left)  # only the last can be one lane


class MatrixWords(DotWords):
    """One instruction multiplies two rows by two columns, eight steps deep. Its sums lie as that square."""

    rows_at_once, steps_held = 2, 1

    @classmethod
    def suiting(cls, left: DType, weights: Lazy, target: AnyTarget) -> Self | None:
        if left.itemsize > 1 or not (isinstance(target, Target) and target.has("i8mm")):
            return None
        signs = _signs(left, weights.dtype)
        suits = weights.is_constant and typical(weights.shape[-2]) >= SHALLOWEST_MATRIX and signs != "su"
        return cls(I32, I64, 8, signs) if suits else None

    @property
    def step_dtype(self) -> DType:
        return I64

    def right_operand(self, schedule: Schedule, weights: Lazy) -> Lazy:
        return as_words(padded(schedule, weights, -2, self.factors), I8, I64)

    def load(self, row: Pointer, column: Index, lanes: int = 1, mask: Reg | None = None) -> Reg:
        return (row + column).load(lanes, mask)

    def multiply_add(self, left: Reg, right: Reg, total: Reg) -> Reg:
        return dot_product(f"{self.signs}mmla", total, left, right)


def dot_product(instruction: str, total: Reg, first: Reg, second: Reg) -> Reg:
    name = f"llvm.aarch64.neon.{instruction}.v4i32.v16i8"
    return total.function.call(name, [total, first.view(I8), second.view(I8)], I32, total.lanes)


def gains_from_flipping(x: Lazy, weights: Lazy, target: Target) -> bool:
    """Without I8MM, the dot product takes bytes of one kind only."""
    is_mixed = {x.dtype, weights.dtype} == {I8, U8}
    return is_mixed and weights.is_constant and target.has("dotprod") and not target.has("i8mm")


def flipped_product(
    schedule: Schedule,
    x: Lazy,
    weights: Lazy,
    summed: Sequence[int],
    multiply: Callable[[Lazy], Lazy],
    aligned: Callable[[Lazy], Lazy] = lambda totals: totals,
) -> Lazy:
    """`multiply(x)`, by way of `x` in the weights' type. Flipping its top bit moves each byte by 128.

    That loses 128 times the weights' totals over the `summed` axes, which `aligned` fits to the result.
    """
    top_bit = Lazy(x.shape, Literal(x.dtype, 128 if x.dtype == U8 else -128))
    flipped = lower_maps.elementwise(schedule, "xor", [x, top_bit], x.dtype)
    product = multiply(lower_maps.elementwise(schedule, "cast", [flipped], weights.dtype))
    array = weights.array()
    totals = np.zeros([1 if axis in summed else size for axis, size in enumerate(array.shape)], I32)
    for box, piece in pieces(array):
        place = tuple(slice(1) if axis in summed else side for axis, side in enumerate(box))
        totals[place] += piece.sum(tuple(summed), I32, keepdims=True)
    lost = aligned(Lazy.constant(totals * (128 if x.dtype == U8 else -128)))
    return lower_maps.elementwise(schedule, "add", [product, lost], I32)


def _signs(left: DType, right: DType) -> str:
    return "".join(dict.fromkeys("s" if dtype == I8 else "u" for dtype in (left, right)))

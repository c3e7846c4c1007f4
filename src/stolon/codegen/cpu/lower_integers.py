"""Lays out the operands of an 8-bit product as the 32-bit words that the register tile takes."""

import numpy as np

from stolon.codegen import lower_maps
from stolon.codegen.lazy import Lazy
from stolon.codegen.schedule import Schedule
from stolon.codegen.terms import Apply, Literal, Term
from stolon.core.dims import ceil_div
from stolon.core.dtypes import I16, I32, DType
from stolon.core.pieces import derive, elementwise, pieces, set_aside


def left_operand(schedule: Schedule, x: Lazy, axis: int, factors: int) -> Lazy:
    """Contiguous along `axis`, the depth, and a whole number of words long."""
    x = x if factors == 4 else cast(schedule, x, I16)
    return schedule.store(_padded(schedule, x, axis, factors), inner=axis)


def right_operand(schedule: Schedule, x: Lazy, factors: int) -> Lazy:
    """[..., depth, columns] as words, each of which holds `factors` consecutive rows."""
    x = _padded(schedule, schedule.store(x), -2, factors)
    *batch, depth, columns = x.shape
    shape, bits = (*batch, depth // factors, columns), 32 // factors
    if x.is_constant:
        array = x.array()
        parts = array.reshape(*array.shape[:-2], array.shape[-2] // factors, factors, array.shape[-1])
        fields, field_type = parts.swapaxes(-1, -2), np.dtype(f"i{bits // 8}")
        words = derive([array], fields.shape, field_type, pieces(fields, factors)).view(I32)
        return Lazy.constant(words[..., 0])
    word: Term = Literal(I32, 0)
    for row in range(factors):
        part = x.slice((*[0] * len(batch), row, 0), shape, (*[1] * len(batch), factors, 1))
        field = Apply(I32, "and", (Apply(I32, "cast", (part.term,)), Literal(I32, (1 << bits) - 1)))
        word = Apply(I32, "or", (word, Apply(I32, "shl", (field, Literal(I32, row * bits)))))
    return Lazy(shape, word)


def cast(schedule: Schedule, x: Lazy, dtype: DType) -> Lazy:
    if x.is_constant:
        return Lazy.constant(elementwise(lambda piece: piece.astype(dtype), x.array()))
    return lower_maps.elementwise(schedule, "cast", [x], dtype)


def _padded(schedule: Schedule, x: Lazy, axis: int, multiple: int) -> Lazy:
    axis %= len(x.shape)
    extra = ceil_div(x.shape[axis], multiple) * multiple - x.shape[axis]
    if extra == 0:
        return x
    pads = tuple((0, extra if i == axis else 0) for i in range(len(x.shape)))
    if x.is_constant:
        array = x.array()
        return Lazy.constant(set_aside(np.pad(array, np.array(pads)), [array]))
    return lower_maps.pad(schedule, x, Lazy((), Literal(x.dtype, 0)), pads=pads)

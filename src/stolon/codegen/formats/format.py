"""The plain weight format, which keeps weights as they are. Another overrides what it does differently."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self, TypeAlias

import numpy as np

from stolon.backends.cpu.target import Target
from stolon.backends.gpu.target import GpuTarget
from stolon.codegen.builder.pointer import Pointer, register_dtype
from stolon.codegen.builder.values import Index, Reg, fma
from stolon.codegen.expressions.lazy import Lazy, typical
from stolon.codegen.expressions.terms import Buffer
from stolon.codegen.schedule.schedule import Schedule
from stolon.core.dtypes import Array, DType
from stolon.storage.pieces import derive, pieces
from stolon.storage.scratch import Box

AnyTarget: TypeAlias = Target | GpuTarget

SMALLEST_DIVIDED = 2 << 20  # bytes of weights that a memory limit may take a few panels at a time
TALLEST_TILE = 8  # each row's address takes one of x86's 15 general registers


class TileShape(NamedTuple):
    """The sums that a CPU keeps in registers."""

    rows: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes


@dataclass(frozen=True)
class WeightFormat:
    """Constant weights are packed in panels of columns, as [*batch][panel][depth][row of the panel]."""

    dtype: DType  # of what the tile multiplies and sums
    stored: DType  # of a panel's elements
    factors: int = 1  # steps along the depth that share one `step_dtype`
    rows_at_once: ClassVar[int] = 1  # that one multiplication takes
    steps_held: ClassVar[int] = 4  # of a row, in one of Arm's registers

    def __str__(self) -> str:
        return f"{type(self).__name__}_{self.dtype}_{self.stored}_{self.factors}"

    @classmethod
    def suiting(cls, left: DType, weights: Lazy, target: AnyTarget) -> Self | None:
        """For [..., depth, columns] that a `left` multiplies. It rounds only if `target` allows that."""
        return cls(weights.dtype, weights.dtype)

    @property
    def step_dtype(self) -> DType:
        """What the tile takes of a row at each step."""
        return self.dtype

    @property
    def unpacked(self) -> "WeightFormat":
        """What a panel is turned into once, if many tiles will read it. Words of several factors stay."""
        return self if self.factors > 1 else WeightFormat(self.dtype, self.dtype)

    def largest_tile(self, target: Target) -> TileShape:
        """As many sums as leave registers for one row of a panel and a broadcast."""
        return TileShape(6, (target.registers - 1) // (6 + 1), target.lanes_for(self.dtype))

    def tiles(self, target: Target) -> list[TileShape]:
        """Those that a matmul may choose from. Narrow ones are taller, to have as many sums in flight."""
        _, widest, lanes = largest = self.largest_tile(target)
        others = [n for n in range(widest + 1, 0, -1) if n != widest]
        shapes = [TileShape(min((target.registers - 1) // n - 1, TALLEST_TILE), n, lanes) for n in others]
        return [largest, *(shape for shape in shapes if shape.rows >= shape.vectors and shape.rows > 4)]

    # While compiling

    def left_operand(self, schedule: Schedule, x: Lazy, depth_axis: int) -> Lazy:
        return x

    def right_operand(self, schedule: Schedule, weights: Lazy) -> Lazy:
        """From [..., depth, columns] to [..., steps, columns] of `step_dtype`."""
        return weights

    def row_length(self, width: int) -> int:
        """The stored elements in a row of a panel that has `width` columns."""
        return width

    def encode(self, rows: Array) -> Array:
        """From [..., width] to [..., row_length]."""
        return rows.astype(self.stored, copy=False)

    def packed(self, matrix: Lazy, width: int, prepare: Callable[[Array], None] | None = None) -> Buffer:
        """The panels of a constant, the last filled up with zeros. `prepare` may first change each piece."""
        *batch, depth, columns = map(typical, matrix.shape)
        shape = (*batch, -(-columns // width), depth, self.row_length(width))

        def parts(weights: Array) -> Iterator[tuple[Box, Array]]:
            for (*outer, rows, span), piece in pieces(weights, width):
                panels = as_panels(piece, width)
                if prepare:
                    prepare(panels)
                across = slice(span.start // width, -(-span.stop // width))
                yield (*outer, across, rows, slice(0, shape[-1])), self.encode(panels)

        def contents() -> Array:
            weights = matrix.array()
            return derive([weights], shape, self.stored, parts(weights))

        return Buffer(self.stored, math.prod(shape), contents)

    # In a kernel

    def load(self, row: Pointer, column: Index, lanes: int = 1, mask: Reg | None = None) -> Reg:
        """Neighbouring columns of a panel's row, as `dtype`."""
        return (row + column).load(lanes, mask).to(register_dtype(self.dtype))

    def multiply_add(self, left: Reg, right: Reg, total: Reg) -> Reg:
        return fma(left, right, total)


def is_worth_dividing(packed: Buffer) -> bool:
    return isinstance(packed.count, int) and packed.count * packed.dtype.itemsize >= SMALLEST_DIVIDED


def as_panels(weights: Array, width: int) -> Array:
    *batch, depth, columns = weights.shape
    whole, rest = divmod(columns, width)
    panels = np.empty((*batch, whole + bool(rest), depth, width), weights.dtype)
    cut = weights[..., : whole * width].reshape(*batch, depth, whole, width)
    panels[..., :whole, :, :] = cut.swapaxes(-2, -3)
    if rest:
        panels[..., whole, :, :rest], panels[..., whole, :, rest:] = weights[..., -rest:], 0
    return panels

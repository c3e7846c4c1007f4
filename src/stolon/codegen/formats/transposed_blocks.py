"""Packed weights as a backward pass reads them: transposed, so that a scale's block runs along the columns.

The levels lie as in `BlockFormat`. In place of a row of scales, each step of a block has one for every
`group` of columns. Zero points follow in the same way, if those vary.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from stolon.codegen.builder.pointer import Pointer
from stolon.codegen.builder.values import Index, Reg
from stolon.codegen.expressions.lazy import Lazy, typical
from stolon.codegen.expressions.terms import Buffer
from stolon.codegen.formats.blocks import BlockFormat
from stolon.codegen.schedule.schedule import PackedTable
from stolon.core.dtypes import F32, U8, U32, Array
from stolon.storage.pieces import PIECE_ELEMENTS
from stolon.storage.scratch import Box

STEPS = 32  # in a block


@dataclass(frozen=True)
class TransposedBlocks(BlockFormat):
    group: int = 0

    @classmethod
    def of(cls, levels: Lazy, zeros: Lazy, bits: int, width: int) -> "TransposedBlocks":
        forward = BlockFormat.of(levels, zeros, bits, width)
        return cls(bits, STEPS, forward.zero, width, math.gcd(forward.block, width))

    @property
    def parameter_words(self) -> int:
        return self.block * self.width // self.group

    def packed(self, levels: Lazy, scales: Lazy, zeros: Lazy) -> Buffer:
        """The last panel and the last block are filled up with weights whose scale is 0."""
        depth, blocks, size = map(typical, levels.shape)
        columns = blocks * size * 8 // self.bits
        panels, count = -(-columns // self.width), -(-depth // self.block)
        at_once = max(PIECE_ELEMENTS // (columns * self.block), 1)

        def by_panel(rows: Array, across: int) -> Array:
            """From [steps, ...] to [panels, blocks, steps, across]."""
            rows = rows.reshape(len(rows), -1)
            whole = np.pad(rows, [(0, -len(rows) % self.block), (0, panels * across - rows.shape[1])])
            return whole.reshape(-1, self.block, panels, across).transpose(2, 0, 1, 3)

        def encoded(first: int, stored: Array, *parameters: Array) -> tuple[Box, Array]:
            fields = stored[..., None] >> np.arange(0, 8, self.bits, dtype=U8) & (1 << self.bits) - 1
            fields = by_panel(fields, self.width)
            fields = fields.reshape(panels, -1, self.level_rows, self.per_word, self.width)
            words = np.bitwise_or.reduce(fields << np.arange(0, 32, self.bits, dtype=U32)[:, None], axis=-2)
            repeated = (x.repeat(columns // blocks // self.group, -1) for x in parameters)
            rows = (words, *(by_panel(x.view(U32), self.width // self.group) for x in repeated))
            top, done = first // self.block, words.shape[1]
            box = slice(0, panels), slice(top, top + done), slice(0, self.block_words)
            return box, np.concatenate([x.reshape(panels, done, -1) for x in rows], axis=-1)

        shape = panels, count, self.block_words
        return self._in_parts(levels, scales, zeros, shape, at_once * self.block, encoded)

    def tables(self, panels: Buffer, levels: Lazy, scales: Lazy, zeros: Lazy) -> list[PackedTable]:
        return []

    def parameters(
        self, block: Pointer, column: Index, lanes: int = 1, mask: Reg | None = None
    ) -> Callable[[Index], tuple[Reg, Reg]]:
        first = block + (self.level_rows * self.width + column // self.group)

        def at(step: Index) -> tuple[Reg, Reg]:
            place = first + step * (self.width // self.group)
            scale = place.load(1, mask).view(F32).splat(lanes)
            if self.zero is not None:
                return self.zeros(block, lanes), scale
            return (place + self.parameter_words).load(1, mask).view(F32).splat(lanes), scale

        return at

"""Weights of 2, 4 or 8 bits, with a scale and a zero point for each block of the depth.

They are stored in 32-bit words, as [panel][block][row][column of the panel]. A block's first rows hold its
levels, as many to a word as fit. A row of scales follows, and then one of zero points if those vary.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from stolon.codegen.builder.pointer import Pointer
from stolon.codegen.builder.values import Index, Reg
from stolon.codegen.expressions.lazy import Lazy, typical
from stolon.codegen.expressions.terms import Buffer, Literal
from stolon.codegen.formats.format import as_panels
from stolon.codegen.schedule.schedule import PackedTable
from stolon.core.dtypes import F32, I32, U8, U32, Array
from stolon.storage.pieces import PIECE_ELEMENTS, derive, release
from stolon.storage.scratch import Box

_Encoder = Callable[..., tuple[Box, Array]]  # from the first row's number, the levels and their parameters


@dataclass(frozen=True)
class BlockFormat:
    bits: int
    block: int  # steps along the depth
    zero: int | None  # if all blocks have the same, and it is one of the levels
    width: int  # the columns in a panel

    @classmethod
    def of(cls, levels: Lazy, zeros: Lazy, bits: int, width: int) -> "BlockFormat":
        is_shared = isinstance(zeros.term, Literal) and zeros.term.value in range(1 << bits)
        zero = int(_array(zeros).item()) if is_shared else None
        return cls(bits, typical(levels.shape[-1]) * 8 // bits, zero, width)

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    @property
    def level_rows(self) -> int:
        return self.block // self.per_word

    @property
    def parameter_words(self) -> int:
        """Of a block's scales, or of its zero points."""
        return self.width

    @property
    def block_words(self) -> int:
        return self.level_rows * self.width + (1 + (self.zero is None)) * self.parameter_words

    def packed(self, levels: Lazy, scales: Lazy, zeros: Lazy) -> Buffer:
        """The last panel is filled up with columns whose scale is 0."""
        columns, blocks, _ = map(typical, levels.shape)
        shape = -(-columns // self.width), blocks * self.block_words
        step = max(PIECE_ELEMENTS // 4 // shape[1], 1)

        def encoded(first: int, *cuts: Array) -> tuple[Box, Array]:
            words = np.concatenate([np.ascontiguousarray(x).view(U32) for x in cuts], axis=-1)
            panels, top = as_panels(words.reshape(len(words), -1).T, self.width), first // self.width
            return (slice(top, top + len(panels)), slice(0, shape[1])), panels.reshape(-1, shape[1])

        return self._in_parts(levels, scales, zeros, shape, step * self.width, encoded)

    def _in_parts(
        self, levels: Lazy, scales: Lazy, zeros: Lazy, shape: tuple[int, ...], step: int, encoded: _Encoder
    ) -> Buffer:
        """Words of that `shape`, made from `step` rows of the levels and of their parameters at a time."""
        rows, blocks, _ = map(typical, levels.shape)

        def parts(sources: list[Array]) -> Iterator[tuple[Box, Array]]:
            for first in range(0, rows, step):
                cuts = [x[first : first + step] for x in sources]
                yield encoded(first, *cuts)
                for cut in cuts:
                    release(cut)

        def contents() -> Array:
            parameters = [scales] if self.zero is not None else [scales, zeros]
            sources = [levels.array(), *(_by_block(x, rows, blocks) for x in parameters)]
            return derive(sources, shape, U32, parts(sources))

        return Buffer(U32, math.prod(shape), contents)

    def tables(self, panels: Buffer, levels: Lazy, scales: Lazy, zeros: Lazy) -> list[PackedTable]:
        """Where a lookup would find each of the three."""
        (columns, blocks, size), words = map(typical, levels.shape), self.block_words // self.width
        found = [PackedTable(levels.array, (columns, blocks, size), panels, self.width, U8, 4 * words)]
        for row, x in enumerate([scales, zeros][: words - self.level_rows], self.level_rows):
            values = partial(_by_block, x, columns, blocks)
            found.append(PackedTable(values, (columns, blocks, 1), panels, self.width, F32, words, row))
        return found

    # In a kernel. `block` points into a block's first row, at the first of the columns that are wanted.

    def levels(self, block: Pointer, row: Index, lanes: int = 1, mask: Reg | None = None) -> Reg:
        return (block + row * self.width).load(lanes, mask)

    def scales(self, block: Pointer, lanes: int = 1, mask: Reg | None = None) -> Reg:
        return self.levels(block, self.level_rows, lanes, mask).view(F32)

    def zeros(self, block: Pointer, lanes: int = 1, mask: Reg | None = None) -> Reg:
        if self.zero is not None:
            return block.function.constant(self.zero, F32, lanes)
        return self.levels(block, self.level_rows + 1, lanes, mask).view(F32)

    def parameters(
        self, block: Pointer, column: Index, lanes: int = 1, mask: Reg | None = None
    ) -> Callable[[Index], tuple[Reg, Reg]]:
        """The zero points and the scales at each of a block's steps. Here `block` is at its first column."""
        both = self.zeros(block + column, lanes, mask), self.scales(block + column, lanes, mask)
        return lambda _: both

    def weights(self, words: Reg, position: Index, zeros: Reg, scales: Reg) -> Reg:
        """Those at one of the `per_word` positions in their words."""
        shift = position * self.bits
        fields = (words >> (shift if isinstance(shift, int) else shift.to(U32))) & (1 << self.bits) - 1
        return (fields.to(I32).to(F32) - zeros) * scales


def _by_block(parameter: Lazy, columns: int, blocks: int) -> Array:
    return np.broadcast_to(_array(parameter), (columns, blocks))[..., None]


def _array(constant: Lazy) -> Array:
    """The lowering has made a literal of any constant that has one element."""
    return np.array(constant.term.value, F32) if isinstance(constant.term, Literal) else constant.array()

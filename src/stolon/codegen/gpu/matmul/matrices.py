"""The operands of a matmul, read where they lie. Each is a batch of lines, rows or columns, of one depth."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from stolon.codegen.builder.c import INDEX
from stolon.codegen.builder.values import Index, Reg
from stolon.codegen.expressions.lazy import Lazy, typical
from stolon.codegen.expressions.terms import Buffer
from stolon.codegen.formats.blocks import BlockFormat
from stolon.codegen.formats.format import WeightFormat
from stolon.codegen.gpu.kernel import GpuKernel
from stolon.core.dims import Dim, ceil_div, maximum, product
from stolon.core.dtypes import I32
from stolon.ir.window import Window

PANEL = 64

Line = Callable[[Reg], Reg]  # the element at a depth, which is 0 beyond the matrix


@dataclass(frozen=True)
class Strided:
    data: Lazy  # [*batch, lines, depth]

    @property
    def lines(self) -> Dim:
        return self.data.shape[-2]

    @property
    def depth(self) -> Dim:
        return self.data.shape[-1]

    @property
    def lies_along_depth(self) -> bool:
        across, along = self.data.access.strides[-2:]
        return along != 0 and (across == 0 or abs(typical(along)) <= abs(typical(across)))

    def line(self, k: GpuKernel, batch: Sequence[Index], number: Reg) -> Line:
        access, exists = self.data.access, k.within(number, self.lines)
        start = k.reads(self.data.buffer) + k.offset([*batch, number, 0], access.strides, access.offset)
        return lambda at: (start + at * k.size(access.strides[-1])).load(
            mask=exists & k.within(at, self.depth)
        )


@dataclass(frozen=True)
class Patches(Strided):
    """A convolution's rows. Each is what the window covers for one output pixel, tap by tap."""

    data: Lazy  # [groups, images, *spatial, channels]
    window: Window

    @property
    def lines(self) -> Dim:
        return product(self._pixels)

    @property
    def depth(self) -> Dim:
        return math.prod(self.window.sizes) * self.data.shape[-1]

    def line(self, k: GpuKernel, batch: Sequence[Index], number: Reg) -> Line:
        access, (_, _, *spatial, channels) = self.data.access, self.data.shape
        exists = k.within(number, self.lines)
        image, *position = k.unravel(number, self._pixels)
        origin = k.window_origin(self.window, position)
        start = k.reads(self.data.buffer) + k.offset(
            [*batch, image, *origin, 0], access.strides, access.offset
        )

        def element(at: Reg) -> Reg:
            # Dividing is most of the work here, and several times quicker in 32 bits.
            flat = at.to(I32) if isinstance(channels, int) else at
            *tap, channel = (
                x if isinstance(x, int) else x.to(INDEX)
                for x in k.unravel(flat, (*self.window.sizes, maximum(channels, 1)))
            )
            shifts = [index * gap for index, gap in zip(tap, self.window.dilations, strict=True)]
            inside = exists & k.within(at, self.depth)
            for first, shift, extent, pads in zip(origin, shifts, spatial, self.window.pads, strict=True):
                if pads != (0, 0):
                    inside = inside & k.within(first + shift, extent)
            return (start + k.offset([*shifts, channel], access.strides[2:])).load(mask=inside)

        return element

    @property
    def _pixels(self) -> tuple[Dim, ...]:
        return self.data.shape[1], *self.window.positions(self.data.shape[2:-1])


@dataclass(frozen=True)
class PackedColumns:
    """Constant columns, packed when compiling as panels of PANEL."""

    format: WeightFormat
    packed: Buffer
    batch_strides: tuple[Dim, ...]
    lines: Dim
    depth: Dim
    lies_along_depth = False

    def line(self, k: GpuKernel, batch: Sequence[Index], number: Reg) -> Line:
        """The last panel is filled up with zeros, and no tile reaches beyond it."""
        length = self.format.row_length(PANEL)
        start = k.reads(self.packed) + k.offset(
            [*batch, number // PANEL], [*self.batch_strides, self.depth * length]
        )
        column = number % PANEL
        return lambda at: self.format.load(start + at * length, column, mask=k.within(at, self.depth))


@dataclass(frozen=True)
class BlockColumns:
    """Constant columns of a few bits, which are widened as they are loaded."""

    format: BlockFormat
    packed: Buffer
    lines: Dim
    depth: Dim
    lies_along_depth = False

    def line(self, k: GpuKernel, batch: Sequence[Index], number: Reg) -> Line:
        format = self.format
        panel = ceil_div(self.depth, format.block) * format.block_words
        start, column = k.reads(self.packed) + k.offset([number // PANEL], [panel]), number % PANEL

        def element(at: Reg) -> Reg:
            block, inside = start + at // format.block * format.block_words, k.within(at, self.depth)
            words = format.levels(block + column, (step := at % format.block) // format.per_word, mask=inside)
            return format.weights(
                words, at % format.per_word, *format.parameters(block, column, mask=inside)(step)
            )

        return element


# `line` works out what does not depend on the depth. `lies_along_depth` tells whether neighbouring threads
# should read along a line, rather than across lines.
TileSource = Strided | PackedColumns | BlockColumns

"""Windows that treat each channel alone: depthwise convolution and pooling, channels last.

A unit is a run of neighbouring output pixels by a few vectors of channels. It walks down several lines, whose
windows overlap in the first cache. For one vector of channels it keeps the whole run in registers, and loads
each input column once for all the windows that cover it.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from stolon.backends.cpu.abi import THREADS
from stolon.codegen.builder import arithmetic
from stolon.codegen.builder.llvm import CpuPointer
from stolon.codegen.builder.values import Index, Reg, Variable, fma, least, select
from stolon.codegen.cpu.epilogue import RowEpilogue
from stolon.codegen.cpu.kernel import CpuKernel
from stolon.codegen.cpu.lookahead import Lookahead
from stolon.codegen.expressions.lazy import likely
from stolon.codegen.schedule.contractions import Stencil
from stolon.core.dims import Dim, bounds, ceil_div, maximum, minimum, product

PIXELS, LINES, VECTORS = 8, 8, 4  # of a unit, at most
FREE_PIXELS = 7  # suits the widths 7, 14 and 28 as well as long ones
WIDEST_UNROLLED = 9  # taps


def stencil(k: CpuKernel, epilogue: RowEpilogue, work: Stencil) -> None:
    (*outer, width), channels, lanes = work.pixels, work.data.shape[-1], k.target.lanes_for(work.data.dtype)
    pixels = -(-width // -(-width // PIXELS)) if isinstance(width, int) and width else FREE_PIXELS
    pitch, k.flops = VECTORS * lanes, work.flops
    run, grid = _Run(k, work, lanes, pitch), [ceil_div(width, pixels), ceil_div(channels, pitch)]
    cost = pixels * VECTORS * (math.prod(work.window.sizes) + epilogue.work.cost + 4)
    lookahead = Lookahead(work.data, product(work.pixels), work.window, LINES)

    with _units(k, epilogue, work, grid, cost) as (top, lines, number, block):
        (left, count), (first, taken) = k.block(number, pixels, width), k.block(block, pitch, channels)
        # The last run is moved left until it is whole, so that only the padding lies outside the image.
        start = least(left, k.size(maximum(width - pixels, 0)))
        with k.loop(top, top + lines) as line:
            position, row = k.unravel(line, outer), line * k.size(width)
            if upcoming := lookahead.share(k, row + left, count):
                upcoming.part(block, k.size(grid[1])).fetch(k)
            epilogue.prefetch(k, row + left + pixels, first, count, min(pitch, likely(channels)))
            with k.loop(0, taken, lanes) as lane:
                mask = None if channels % lanes == 0 else k.first_lanes(taken - lane, lanes)
                with k.when(k.index(k.size(width)) >= pixels):
                    run.slide(position, start, pixels, first + lane, mask, run.results + lane)
                if bounds(width)[0] < pixels:
                    with k.when(k.index(k.size(width)) < pixels), k.loop(0, count) as pixel:
                        run.slide(position, pixel, 1, first + lane, mask, run.results + pixel * pitch + lane)
            with k.loop(left, left + count) as pixel:
                results = run.results + (pixel - start) * pitch
                epilogue.write(k, row + pixel, first, taken, results, channels % lanes == 0)


@contextmanager
def _units(
    k: CpuKernel, epilogue: RowEpilogue, work: Stencil, grid: list[Dim], cost: int
) -> Iterator[list[Index]]:
    """Each one's first line, its number of lines, and its place in `grid`."""
    lines, width = product(work.pixels[:-1]), work.pixels[-1]
    if epilogue.band:
        top, count = (row // k.size(width) for row in epilogue.band)
        with k.loop(0, k.size(product(grid))) as place:
            yield [top, count, *k.unravel(place, grid)]
    else:
        blocks = minimum(ceil_div(lines, LINES * THREADS) * THREADS, lines)
        with k.share([blocks, *grid], cost * (lines // maximum(blocks, 1))) as (block, *point):
            yield [*k.even_block(block, blocks, lines), *point]


class _Run:
    def __init__(self, k: CpuKernel, work: Stencil, lanes: int, pitch: int) -> None:
        self.k, self.work, self.lanes, self.pitch, dtype = k, work, lanes, pitch, work.data.dtype
        self.neutral = arithmetic.neutral(k, work.combine, dtype, lanes)
        self.padding, self.results = k.scratch(dtype, lanes), k.scratch(dtype, PIXELS * pitch)
        self.padding.store(self.neutral)

    def slide(
        self, place: list[Index], left: Index, pixels: int, channel: Index, mask: Reg | None, to: CpuPointer
    ) -> None:
        """One vector of channels for the pixels from `left` on, all of which are in the result."""
        k, (data, window, _, weights) = self.k, self.work
        (image, *outer), size, channels = place, window.sizes[-1], k.size(data.shape[-1])
        totals = [k.variable(self.neutral) for _ in range(pixels)]
        with ExitStack() as loops:
            line: list[Index] = [image]
            tap: Index = 0
            for axis, index in enumerate(outer):
                shift = loops.enter_context(k.loop(0, window.sizes[axis]))
                padded = shift * window.dilations[axis] + index * window.strides[axis]
                line.append(padded - k.size(window.pads[axis][0]))
                loops.enter_context(k.when(k.within(line[-1], data.shape[1 + axis])))
                tap = tap * window.sizes[axis] + shift
            row = k.element(data, [*line, 0, 0]) + channel
            factors = k.reads(weights.buffer) + (tap * size * channels + channel) if weights else None
            rest = size % WIDEST_UNROLLED if size > WIDEST_UNROLLED else size
            if rest < size:
                with k.loop(0, size - rest, WIDEST_UNROLLED) as first:
                    self._add(totals, row, left, factors, first, WIDEST_UNROLLED, mask)
            self._add(totals, row, left, factors, size - rest, rest, mask)
        for pixel, total in enumerate(totals):
            to[pixel * self.pitch] = total.get()

    def _add(
        self,
        totals: list[Variable],
        row: CpuPointer,
        left: Index,
        weights: CpuPointer | None,
        first: Index,
        taps: int,
        mask: Reg | None,
    ) -> None:
        """`taps` of the taps along a row, from `first` on."""
        k, (data, window, combine, _) = self.k, self.work
        stride, gap, (low, high) = window.strides[-1], window.dilations[-1], window.pads[-1]
        start, step = k.index(left * stride + first * gap - k.size(low)), k.size(data.access.strides[-2])
        corner, channels = row + start * step, k.size(data.shape[-1])
        factors = [(weights + (first + i) * channels).load(self.lanes, mask) for i in range(taps) if weights]
        uses = sorted(
            (pixel * stride + i * gap, pixel, i) for pixel in range(len(totals)) for i in range(taps)
        )
        loaded: dict[int, Reg] = {}
        for column, pixel, i in uses:
            if column not in loaded:
                place = corner + column * step
                if column < bounds(low)[1] or column > uses[-1][0] - bounds(high)[1]:
                    is_inside = k.within(start + column, data.shape[-2])
                    place = CpuPointer.at(select(is_inside, place.address, self.padding.address), data.dtype)
                loaded[column] = place.load(self.lanes, mask)
            value, total = loaded[column], totals[pixel].get()
            totals[pixel].set(
                fma(value, factors[i], total) if weights else arithmetic.apply(combine, value, total)
            )

"""A chain's kernel. Every result is the same as that of separate kernels.

A unit is a band of an image's lines, or of a matrix's rows. It goes down a few lines at a time: each layer
makes just the lines that the next needs, in scratch memory, and keeps those that the next step needs too. So
only the lines at a band's edges are computed twice.
"""

import math
from dataclasses import replace
from itertools import pairwise

from stolon.backends.cpu.abi import THREADS
from stolon.codegen.builder.values import Index, Reg, larger, smaller
from stolon.codegen.cpu.chains.layers import ChainLayer, Lines
from stolon.codegen.cpu.kernel import SMALLEST_SHARE, CpuKernel
from stolon.core.dims import Dim, ceil_div, maximum, minimum
from stolon.core.dtypes import U8
from stolon.ir.window import Window

LINKS_SHARE = 3 / 8  # of the cache, for one step of all the links. The weights have the rest
FEWEST_ROWS = 24  # of a band, and what whole tiles of the usual heights make
LINES_PER_OVERLAP = 16  # a band is cut shorter than this only to leave no thread without work


def chain(k: CpuKernel, layers: list[ChainLayer]) -> None:
    lines = next((x.kernel for x in layers if x.kernel.window), layers[-1].kernel).lines_read
    makers = [_Maker(k, layer, lines := layer.kernel.lines_made(lines)) for layer in layers]
    backwards = list(pairwise(reversed(makers)))  # each reader with its maker

    # All of these count the last layer's lines.
    stride, overlap, multiple = 1, 0, layers[-1].kernel.multiple
    line_bytes: Dim = 0
    for reader, maker in backwards:
        stride *= reader.stride
        overlap += -(-max(reader.span - reader.stride, 0) // stride)
        line_bytes += stride * maker.line_bytes
        multiple = math.lcm(multiple, maker.multiple)
    multiple = FEWEST_ROWS if lines.rows == multiple == 1 else multiple
    fitting = int(k.target.cache_bytes * LINKS_SHARE) // maximum(line_bytes, 1)
    needed = step = ceil_div(maximum(fitting, max(overlap, 1)), multiple) * multiple
    for reader, maker in backwards:
        needed = (needed - 1) * reader.stride + reader.span + 2 * (maker.multiple - 1)
        maker.reserve(needed)

    bands, flops = _bands(lines, step, overlap, multiple), []
    with k.share([lines.images, bands], SMALLEST_SHARE) as (image, band):
        top, count = k.even_block(band, bands, lines.height, multiple)
        for _, maker in backwards:
            maker.forget()
        with k.loop(top, top + count, k.size(step)) as first:
            spans = [(first, smaller(first + k.size(step), top + count))]
            for reader, maker in backwards:
                spans.insert(0, maker.make_room(image, *reader.needs(*spans[0])))
            for maker, span in zip(makers, spans, strict=True):
                flops.append(maker.make(image, *span))
    k.flops = sum(flops)


def _bands(lines: Lines, step: Dim, overlap: int, multiple: int) -> Dim:
    """Of each image. Threads get equal shares, and several each if that costs little."""
    for_all = minimum(ceil_div((1 if overlap else 4) * THREADS, maximum(lines.images, 1)), THREADS)
    for_balance = lines.height // (maximum(step, LINES_PER_OVERLAP * overlap) * THREADS) * THREADS
    shortest = maximum(ceil_div(FEWEST_ROWS, maximum(lines.rows, 1)), max(overlap, multiple))
    return maximum(minimum(maximum(for_all, for_balance), lines.height // shortest), 1)


class _Maker:
    """A layer in the kernel. Unless it is the last, its scratch holds the lines from `base` up to `done`."""

    def __init__(self, k: CpuKernel, layer: ChainLayer, lines: Lines) -> None:
        self.k, self.layer, self.lines, self.multiple = k, layer, lines, layer.kernel.multiple
        window = layer.kernel.window or Window((1,), (1,), (1,), ((0, 0),))
        self.stride, self.span, self.pad = window.strides[0], window.spans[0], window.pads[0][0]
        self.line_bytes = lines.rows * layer.epilogue.columns * layer.result.dtype.itemsize

    def reserve(self, lines: Dim) -> None:
        self.scratch = self.k.scratch(U8, minimum(lines, self.lines.height) * self.line_bytes)

    def forget(self) -> None:
        self.base, self.done = self.k.variable(0), self.k.variable(0)

    def needs(self, start: Reg, stop: Reg) -> tuple[Reg, Reg]:
        """The lines that it reads to make those, padding included."""
        pad = self.k.size(self.pad)
        return start * self.stride - pad, (stop - 1) * self.stride + self.span - pad

    def make_room(self, image: Index, start: Reg, stop: Reg) -> tuple[Reg, Reg]:
        """For those lines. It returns the ones that are not there yet."""
        k, multiple, base, done = self.k, self.multiple, self.base.get(), self.done.get()
        height, size = k.size(self.lines.height), k.size(self.line_bytes)
        start = smaller(larger(start, 0), height) // multiple * multiple
        stop = smaller((larger(stop, start) + (multiple - 1)) // multiple * multiple, height)
        with k.when((start > base) & (done > start)):
            kept = str(self.scratch + (start - base) * size)
            k.call_void("llvm.memmove.p0.p0.i64", [str(self.scratch), kept, (done - start) * size, "i1 0"])
        self.base.set(start)
        self.done.set(larger(stop, missing := larger(start, done)))
        k.in_scratch[self.layer.result] = self.scratch.address - (start + image * height) * size
        return missing, self.done.get()

    def make(self, image: Index, start: Reg, stop: Reg) -> Dim:
        """Returns the floating-point operations of the whole layer."""
        k, (_, height, rows) = self.k, self.lines
        band, k.flops = ((start + image * k.size(height)) * k.size(rows), (stop - start) * k.size(rows)), 0
        with k.when(stop > start):
            self.layer.kernel(k, replace(self.layer.epilogue, band=band))
        return k.flops

"""Prefetches a large tensor that a kernel reads several lines or rows at a time.

The hardware follows one stream well and such a weave badly. But a kernel that makes its result's rows in
order also uses up its input in order, so each row can fetch its share of what lies a little further on.
"""

from typing import NamedTuple

from stolon.codegen.builder.llvm import CpuPointer
from stolon.codegen.builder.values import Index, Reg
from stolon.codegen.cpu.kernel import CACHE_LINE, CpuKernel
from stolon.codegen.expressions.lazy import Lazy, likely
from stolon.core.dims import Dim, maximum, product
from stolon.core.dtypes import U8
from stolon.ir.window import Window

SMALLEST_STREAM = 1 << 20  # bytes; a smaller tensor is probably in the cache
LEAD = 8 << 10  # bytes, past the last that a row reads
FRACTION_BITS = 8


class Upcoming(NamedTuple):
    """Memory that is worth fetching. It may reach past the tensor, since a prefetch never faults."""

    address: Reg
    nbytes: Index

    def part(self, number: Index, parts: Index) -> "Upcoming":
        each = self.nbytes // parts
        return Upcoming(self.address + number * each, each)

    def fetch(self, k: CpuKernel) -> None:
        with k.loop(0, self.nbytes, CACHE_LINE) as offset:
            CpuPointer.at(self.address + offset, U8).prefetch()


class Lookahead(NamedTuple):
    data: Lazy  # [*rows, depth], or with a window [images, *spatial, channels]
    rows: Dim  # of the kernel's result
    window: Window | None = None
    lines: int = 1  # that the kernel makes together

    def share(self, k: CpuKernel, row: Index, count: Index) -> Upcoming | None:
        """What `count` rows from `row` on should fetch, if anything."""
        data, window, size = self.data, self.window, self.data.dtype.itemsize
        nbytes = product(data.shape) * size
        if data.buffer in k.in_scratch or likely(nbytes) < SMALLEST_STREAM or not data.is_dense():
            return None
        reach = window.spans[0] + (self.lines - 1) * window.strides[0] - window.pads[0][0] if window else 0
        start = k.element(data, [0] * len(data.shape)).address
        start += k.size(LEAD + reach * product(data.shape[2:]) * size)
        per_row = k.size(nbytes * 2**FRACTION_BITS // maximum(self.rows, 1))
        return Upcoming(start + (row * per_row >> FRACTION_BITS), count * per_row >> FRACTION_BITS)

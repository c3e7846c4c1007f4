"""How kernels find a head's keys and values in the pages of a cache, and the kernel that writes them."""

from functools import reduce
from typing import NamedTuple

from stolon.codegen.builder.arithmetic import across_lanes
from stolon.codegen.builder.llvm import CpuPointer
from stolon.codegen.builder.values import Index, Reg, larger, select
from stolon.codegen.cpu.kernel import CpuKernel
from stolon.codegen.cpu.point import VectorPoint
from stolon.codegen.cpu.transcendental import ROUNDER
from stolon.codegen.expressions.lazy import Lazy
from stolon.core.dtypes import F32, I16, I32
from stolon.ir.cache_layer import LARGEST_LEVEL, PAGE_LENGTH, CacheLayer
from stolon.ir.quantized import SMALLEST_NORMAL


class PageTable(NamedTuple):
    """The operands that both paged primitives start with."""

    layer: CacheLayer
    pages: Lazy
    owners: Lazy
    positions: Lazy

    def owner(self, k: CpuKernel, token: Index) -> Reg:
        return k.element(self.owners, [token]).load()

    def position(self, k: CpuKernel, token: Index) -> Reg:
        return k.element(self.positions, [token]).load()

    def field(self, k: CpuKernel, name: str, owner: Reg, head: Index, page: Index) -> CpuPointer:
        """Where one of the fields of `CacheLayer.head` starts."""
        dtype, offset = self.layer.field(name)
        start = k.element(self.pages, [owner, page]).load() + k.passed(self.layer.offset)
        return CpuPointer.at(start + head * self.layer.head.itemsize + offset, dtype)


def append_to_pages(k: CpuKernel, table: PageTable, keys: Lazy, values: Lazy, owners: Lazy) -> None:
    layer = table.layer
    with k.share([layer.heads, keys.shape[0]], 16 * layer.depth) as (head, token):
        owner, position = table.owner(k, token), table.position(k, token)
        page, row = position // PAGE_LENGTH, position % PAGE_LENGTH
        with k.when(k.index(head).equals(0)):
            k.writes(owners.buffer)[token] = owner
        for name, source in (("key", keys), ("value", values)):
            vectors = row_of(k, source, [token, head])
            if layer.is_scaled:
                vectors, table.field(k, f"{name}_scales", owner, head, page)[row] = _levels(vectors)
            place = table.field(k, f"{name}s", owner, head, page)
            for first, vector in zip(range(0, layer.depth + layer.pitch, k.lanes), vectors, strict=False):
                if source is keys:
                    offsets = k.vector([(first + lane) * PAGE_LENGTH for lane in range(k.lanes)], I32)
                    (place + row).scatter(offsets, vector, k.first_lanes(layer.depth - first, k.lanes))
                else:
                    (place + row * layer.pitch + first).store(vector)


def row_of(k: CpuKernel, x: Lazy, point: list[Index]) -> list[Reg]:
    """The vectors along the last axis, filled up with zeros."""
    size, vectors = x.shape[-1], []
    assert isinstance(size, int)
    for first in range(0, size, k.lanes):
        mask = None if first + k.lanes <= size else k.first_lanes(size - first, k.lanes)
        vector = VectorPoint(k, [*point, first], k.lanes, mask).value(x.term).splat(k.lanes)
        vectors.append(vector if mask is None else select(mask, vector, 0.0))
    return vectors


def _levels(vectors: list[Reg]) -> tuple[list[Reg], Reg]:
    """With their scale, which is not finite if any element is not."""
    sizes = [abs(x).view(I32) for x in vectors]  # as bits, where NaN is the largest
    peak = across_lanes("max", reduce(larger, sizes)).view(F32)
    scale = larger(peak * (1 / LARGEST_LEVEL), SMALLEST_NORMAL)
    levels = [(x * (1 / scale) + ROUNDER).view(I32).to(I16) for x in vectors]
    return levels, select(peak.equals(0), peak, scale)

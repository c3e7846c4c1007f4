"""What the attention kernels work on, and the parts of a softmax that they share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from stolon.codegen.builder.pointer import Pointer
from stolon.codegen.builder.values import Index, Reg, operation, select
from stolon.codegen.gpu.kernel import GpuKernel
from stolon.codegen.gpu.matrices import Strided
from stolon.codegen.gpu.point import ThreadPoint
from stolon.codegen.lazy import Lazy
from stolon.codegen.terms import Buffer, Term
from stolon.core.dims import Dim, Shape, product

DEEPEST_STEP = 32


@dataclass(frozen=True)
class Attention:
    queries: Lazy  # [*batch, queries, depth]
    keys: Lazy  # [*batch, keys, depth]
    values: Lazy  # [*batch, columns, keys]
    raw_scores: Buffer  # never stored
    scores: Term  # over [*batch, queries, keys]: the raw ones, scaled and masked
    nan_to_zero: bool

    @property
    def rows(self) -> Shape:
        return self.queries.shape[:-1]

    @property
    def key_count(self) -> Dim:
        return self.keys.shape[-2]

    @property
    def depth(self) -> Dim:
        return self.keys.shape[-1]

    @property
    def columns(self) -> Dim:
        return self.values.shape[-2]

    @property
    def depth_step(self) -> int:
        """How much of the depth goes through local memory at a time."""
        if not isinstance(self.depth, int) or self.depth == 0:
            return DEEPEST_STEP
        return -(-self.depth // -(-self.depth // DEEPEST_STEP))

    def flops(self, queries: Dim) -> Dim:
        return 2 * product(self.rows[:-1]) * queries * self.key_count * (self.depth + self.columns)

    def row(self, k: GpuKernel, head: Sequence[Index], query: Index) -> Index:
        """In the result, as one matrix."""
        return k.ravel([*head, query], self.rows)

    def score(self, k: GpuKernel, head: Sequence[Index], query: Index, key: Reg, raw: Reg) -> Reg:
        """Minus infinity beyond the last query or key."""
        exists = k.within(key, self.key_count) & k.within(query, self.rows[-1])
        point = ThreadPoint(k, [*head, query, key], {self.raw_scores: raw}, exists)
        return select(exists, point.value(self.scores), -math.inf)

    def normalised(self, k: GpuKernel, weighted: Reg, total: Reg) -> Reg:
        is_defined = total > 0.0 if self.nan_to_zero else k.index(k.size(self.key_count)) > 0
        return select(is_defined, weighted / total, 0.0)


def highest_of(k: GpuKernel, first: Reg, scores: Pointer, count: Index, stride: Index = 1) -> Reg:
    """It passes over a NaN, which spoils the sum of the weights anyway."""
    highest = k.variable(first)
    with k.loop(0, count) as i:
        highest.set(operation("fmax", highest.get(), scores[i * stride]))
    return highest.get()


def weight(k: GpuKernel, score: Reg, highest: Reg) -> Reg:
    """Every score so far may be masked, and then has no weight."""
    return operation("exp", score - select(highest > -math.inf, highest, 0.0))


def stage(
    k: GpuKernel,
    tensor: Lazy,
    head: Sequence[Index],
    corner: tuple[Index, Index],
    extents: tuple[int, int],
    to: Pointer,
    pitch: int,
) -> None:
    """Copy a block of [*batch, lines, depth] to local memory as [depth][line], with zeros past its edges."""
    matrix, (lines, depth) = Strided(tensor), extents
    with k.loop(0, lines * depth, k.grain, unroll=4) as first:
        place = first + k.thread
        if matrix.lies_along_depth:
            line, level = place // depth, place % depth
        else:
            line, level = place % lines, place // lines
        with k.when(lines * depth % k.grain == 0 or place < lines * depth):
            to[level * pitch + line] = matrix.line(k, head, line + corner[0])(level + corner[1])

"""The gradients of attention's queries, keys and values, in one kernel that stores no scores.

A unit is a head. It takes a block of queries at a time, one to a lane as the forward kernel does, and
computes their weights again. The keys' and values' gradients add up over the blocks in order.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from stolon.codegen.builder.llvm import CpuPointer
from stolon.codegen.builder.values import Index, Reg, Variable, fma, larger, least, select
from stolon.codegen.cpu.attention.operands import Matrix, multiply, multiply_into_lanes
from stolon.codegen.cpu.kernel import CpuKernel
from stolon.codegen.cpu.matmul.tile import FLOATS, Tile
from stolon.codegen.cpu.point import VectorPoint
from stolon.codegen.cpu.transcendental import softmax_exp, softmax_shift
from stolon.codegen.cpu.transpose import transpose
from stolon.codegen.expressions.lazy import Lazy, typical
from stolon.codegen.expressions.terms import Buffer, Term
from stolon.codegen.schedule.contractions import Attention
from stolon.core.dims import product
from stolon.core.dtypes import F32

LOWEST_SCORE = -70.0  # beside the highest. A weight below 2**-100 would make gradients subnormal, and slow


@dataclass(frozen=True)
class AttentionGradient:
    """Every tensor here has rows of whole vectors, whose length is known when compiling."""

    forward: Attention
    incoming: Lazy  # [*batch, queries, columns]
    backward: Term  # the raw scores' gradient, from that of the scores, which stands in `forward.raw_scores`
    results: Sequence[Lazy]  # shaped as the queries, the keys and the values


def attention_gradient(k: CpuKernel, work: AttentionGradient) -> None:
    *batch, queries, depth = work.forward.queries.shape
    keys, columns = work.forward.values.shape[-2:]
    k.flops = 2 * product(batch) * queries * keys * (3 * depth + 2 * columns)
    with k.share(batch, (queries + 8) * (keys + 8) * (depth + columns) // 8) as head:
        unit = _Head(k, work, head)
        with k.loop(0, k.size(queries), unit.width) as first:
            unit.add_block(first, least(k.size(queries) - first, unit.width))
        unit.by_key.write(work.results[1], head)
        unit.by_value.write(work.results[2], head)


class _Head:
    def __init__(self, k: CpuKernel, work: AttentionGradient, head: list[Index]) -> None:
        self.k, self.work, self.head, self.width = k, work, head, FLOATS.largest_tile(k.target).width
        forward = work.forward
        self.depth, self.columns = typical(forward.keys.shape[-1]), typical(forward.values.shape[-1])
        count = forward.keys.shape[-2]
        self.count = k.size(count)
        self.keys, self.values = (
            self._copy(x, 0, self.count, k.scratch(F32, count * x.shape[-1]))
            for x in (forward.keys, forward.values)
        )
        self.weights, self.slopes = (k.scratch(F32, count * self.width) for _ in range(2))
        self.by_key, self.by_value = _Sums(k, forward.keys), _Sums(k, forward.values)

    def add_block(self, first: Reg, count: Index) -> None:
        k, work, depth, columns = self.k, self.work, self.depth, self.columns
        pitch = (count + (k.lanes - 1)) & -k.lanes
        queries = self._copy(work.forward.queries, first, count, k.scratch(F32, self.width * depth))
        incoming = self._copy(work.incoming, first, count, k.scratch(F32, self.width * columns))
        across = k.scratch(F32, max(depth, columns) * self.width)

        def against(keys: CpuPointer, taken: Index, rows: CpuPointer, length: int, out: CpuPointer) -> None:
            transpose(k, rows, length, count, length, across, pitch)
            multiply_into_lanes(k, Matrix(keys, taken, length, length, 1), across, pitch, out, 0)

        against(self.keys, self.count, queries, depth, self.weights)
        last_seen = k.variable(0)
        with k.loop(0, pitch, k.lanes) as lane:
            self._exponentials(first + lane, count - lane, pitch, lane, last_seen)
        seen = last_seen.get()  # under a causal mask, the later keys have no weight and so no gradient
        against(self.values, seen, incoming, columns, self.slopes)
        with k.loop(0, pitch, k.lanes) as lane:
            self._through_softmax(first + lane, count - lane, pitch, lane, seen)

        self.by_value.add(self.weights, pitch, count, incoming, seen)
        self.by_key.add(self.slopes, pitch, count, queries, seen)
        multiply_into_lanes(k, Matrix(self.keys, depth, 1, seen, depth), self.slopes, pitch, across, 0)
        transpose(k, across, pitch, depth, pitch, queries, depth)
        with k.loop(0, count) as row, k.loop(0, depth, k.lanes) as column:
            point = VectorPoint(k, [*self.head, first + row, column], k.lanes)
            point.write(work.results[0].access, (queries + row * depth + column).load(k.lanes))

    def _exponentials(self, query: Reg, count: Index, pitch: Index, lane: Reg, seen: Variable) -> None:
        """From raw scores to weights, not yet normalised. `seen` grows past the last key that has any."""
        k, highest = self.k, self.k.variable(self.k.floats(-math.inf))
        with k.loop(0, self.count) as key:
            weight = self.weights + key * pitch + lane
            score = self._evaluate(self.work.forward.scores, query, count, key, weight.load(k.lanes))
            weight.store(score)
            highest.set(larger(highest.get(), score))
        shift = softmax_shift(highest.get())
        with k.loop(0, self.count) as key:
            weight = self.weights + key * pitch + lane
            weight.store(share := softmax_exp(weight.load(k.lanes) - shift, LOWEST_SCORE))
            has_weight = (~share.equals(0.0) & k.first_lanes(count, k.lanes)).any()
            seen.set(select(has_weight, larger(seen.get(), key + 1), seen.get()))

    def _through_softmax(self, query: Reg, count: Index, pitch: Index, lane: Reg, seen: Reg) -> None:
        """From those and their gradients, to true weights and the raw scores' gradients."""
        k = self.k
        total, centre = (k.variable(k.floats(0)) for _ in range(2))
        with k.loop(0, seen) as key:
            share, slope = ((x + key * pitch + lane).load(k.lanes) for x in (self.weights, self.slopes))
            total.set(total.get() + share)
            centre.set(fma(share, slope, centre.get()))
        defined, scale = self.work.forward.is_defined(k, total.get()), 1.0 / total.get()
        mean = select(defined, centre.get() * scale, 0.0)
        with k.loop(0, seen) as key:
            weight, cell = (x + key * pitch + lane for x in (self.weights, self.slopes))
            weight.store(share := select(defined, weight.load(k.lanes) * scale, 0.0))
            slope = share * (cell.load(k.lanes) - mean)
            cell.store(self._evaluate(self.work.backward, query, count, key, slope))

    def _evaluate(self, term: Term, query: Reg, count: Index, key: Reg, raw: Reg) -> Reg:
        given: dict[Term | Buffer, Reg] = {self.work.forward.raw_scores: raw}
        k, mask = self.k, self.k.first_lanes(count, self.k.lanes)
        return VectorPoint(k, [*self.head, query, key], k.lanes, mask, axis=-2, given=given).value(term)

    def _copy(self, tensor: Lazy, first: Index, count: Index, to: CpuPointer) -> CpuPointer:
        """A head's rows lie a layer's width apart, where they would push each other out of the cache."""
        k, length = self.k, typical(tensor.shape[-1])
        with k.loop(0, count) as row, k.loop(0, length, k.lanes) as column:
            point = VectorPoint(k, [*self.head, first + row, column], k.lanes)
            (to + row * length + column).store(point.value(tensor.term).splat(k.lanes))
        return to


class _Sums:
    """The gradient of a head's keys or values so far, as [panel][key][width]."""

    def __init__(self, k: CpuKernel, like: Lazy) -> None:
        self.k, self.keys, self.length = k, k.size(like.shape[-2]), typical(like.shape[-1])
        largest = FLOATS.largest_tile(k.target)
        vectors = next(n for n in range(largest.vectors, 0, -1) if self.length % (n * k.lanes) == 0)
        self.tile = Tile(FLOATS, largest._replace(vectors=vectors), step=1, streams=False, pitch=self.length)
        self.width = vectors * k.lanes
        self.sums = k.scratch(F32, like.shape[-2] * self.length)
        k.clear(self.sums, self.keys * self.length)

    def add(self, factors: CpuPointer, pitch: Index, queries: Index, rows: CpuPointer, keys: Index) -> None:
        """`factors` [keys][pitch], times `rows` [queries][length]."""
        left = Matrix(factors, keys, pitch, queries, 1)
        with self.k.loop(0, self.length, self.width) as column:
            multiply(self.k, self.tile, left, rows + column, self.sums + column * self.keys, 1)

    def write(self, result: Lazy, head: list[Index]) -> None:
        k = self.k
        with k.loop(0, self.keys) as key, k.loop(0, self.length, self.width) as column:
            for lane in range(0, self.width, k.lanes):
                value = (self.sums + column * self.keys + key * self.width + lane).load(k.lanes)
                VectorPoint(k, [*head, key, column + lane], k.lanes).write(result.access, value)

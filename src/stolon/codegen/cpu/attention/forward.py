"""Attention as one kernel, in which the matrix of scores never exists.

A unit is a block of queries, held transposed so that each lane is one query. Keys and values are then
the rows of register tiles, read where they lie, and softmax needs no sum across lanes. Keys are taken
a block at a time, and what has been summed so far is rescaled whenever the maximum grows.
"""

import math

from stolon.backends.cpu.abi import THREADS
from stolon.codegen.builder.llvm import CpuPointer
from stolon.codegen.builder.values import Index, Reg, fma, larger, least, select
from stolon.codegen.cpu.attention.operands import Matrix, multiply_into_lanes
from stolon.codegen.cpu.attention.single_query import single_query, suits_single_queries
from stolon.codegen.cpu.epilogue import RowEpilogue
from stolon.codegen.cpu.kernel import CACHE_LINE, CpuKernel
from stolon.codegen.cpu.matmul.tile import FLOATS
from stolon.codegen.cpu.point import VectorPoint
from stolon.codegen.cpu.transcendental import softmax_exp, softmax_shift
from stolon.codegen.cpu.transpose import transpose
from stolon.codegen.expressions.lazy import Lazy
from stolon.codegen.expressions.terms import accesses
from stolon.codegen.schedule.contractions import Attention
from stolon.core.dims import Dim, ceil_div, maximum, minimum, product
from stolon.core.dtypes import F32

KEY_BLOCK = 96


def attention(k: CpuKernel, epilogue: RowEpilogue, work: Attention) -> None:
    *batch, queries, depth = work.queries.shape
    keys, columns = work.values.shape[-2:]
    width = FLOATS.largest_tile(k.target).width
    k.flops = work.flops(queries)
    # Blocks narrow to leave no thread without work.
    vectors = minimum(maximum(product(batch) * ceil_div(queries, k.lanes) // THREADS, 1), width // k.lanes)
    blocks, cost = ceil_div(queries, vectors * k.lanes), (keys + 8) * (depth + columns + 32)
    with k.share([*batch, blocks], cost) as (*head, block):
        first, count = k.block(block, vectors * k.lanes, queries)
        rows, few = k.ravel(head, [*batch, queries]), k.lanes // 4
        if suits_single_queries(work) and (not isinstance(queries, int) or 0 < queries % k.lanes <= few):
            rest = k.index(count) % k.lanes  # which is the same queries, however wide the blocks are
            together = count - select(rest <= few, rest, 0)
            with k.loop(first + together, first + count) as query:
                single_query(k, epilogue, work, head, query, rows + query)
            count = together
        with k.when(k.index(count) > 0):
            unit = _QueryBlock(k, work, head, first, count, width)
            with k.loop(0, k.size(keys), KEY_BLOCK) as key:
                unit.attend(key, least(k.size(keys) - key, KEY_BLOCK))
            unit.finish(epilogue, rows + first)


class _QueryBlock:
    """Every matrix here has a row of `pitch` lanes, one for each query."""

    def __init__(
        self, k: CpuKernel, work: Attention, head: list[Index], first: Index, count: Index, width: int
    ) -> None:
        self.k, self.work, self.head, self.first, self.count = k, work, head, first, count
        self.depth, self.columns = work.queries.shape[-1], work.columns
        self.width = width
        self.pitch = (count + (k.lanes - 1)) & -k.lanes
        self.queries = k.scratch(F32, self._padded(self.depth) * width)
        self.weights = k.scratch(F32, KEY_BLOCK * width)
        self.sums = k.scratch(F32, self.columns * width)
        self.maxima, self.totals = k.scratch(F32, width), k.scratch(F32, width)
        with k.loop(0, least(k.size(work.key_count), KEY_BLOCK)) as key:
            self._prefetch(work.keys, key)
        stride = k.size(work.queries.access.strides[-2])
        queries = self._row(work.queries, first)
        transpose(k, queries, stride, count, k.size(self.depth), self.queries, self.pitch)
        with k.loop(0, self.pitch, k.lanes) as lane:
            (self.maxima + lane).store(k.floats(-math.inf))
            (self.totals + lane).store(k.floats(0))

    def attend(self, key: Reg, count: Index) -> None:
        k, keys, values = self.k, self.work.keys, self.work.values
        across, along = map(k.size, keys.access.strides[-2:])
        left = Matrix(self._row(keys, key), count, across, k.size(self.depth), along)
        multiply_into_lanes(k, left, self.queries, self.pitch, self.weights, 0)
        with k.loop(0, self.pitch, k.lanes) as lane:
            self._softmax(key, count, lane)
        along, across = map(k.size, values.access.strides[-2:])
        left = Matrix(self._row(values, key), k.size(self.columns), across, count, along)
        multiply_into_lanes(k, left, self.weights, self.pitch, self.sums, key)

    def finish(self, epilogue: RowEpilogue, first_row: Index) -> None:
        k, columns, pitch = self.k, self.k.size(self.columns), self._padded(self.columns)
        rows = k.scratch(F32, k.lanes * pitch)
        with k.loop(0, self.count) as row:
            self._prefetch(self.work.queries, self.first + self.count + row)  # the next unit's
        with k.loop(0, self.pitch, k.lanes) as lane:
            if isinstance(columns, int):
                top = first_row + lane
                epilogue.prefetch(k, top, 0, least(self.count - lane, k.lanes), min(columns, 256))
            total = (self.totals + lane).load(k.lanes)
            defined, scale = self.work.is_defined(k, total), 1.0 / total
            with k.loop(0, columns) as column:
                cell = self.sums + column * self.pitch + lane
                cell.store(select(defined, cell.load(k.lanes) * scale, 0.0))
            transpose(k, self.sums + lane, self.pitch, columns, k.lanes, rows, k.size(pitch))
            with k.loop(0, least(self.count - lane, k.lanes)) as row:
                results = rows + row * k.size(pitch)
                epilogue.write(k, first_row + lane + row, 0, columns, results, pitch == self.columns)

    def _softmax(self, key: Reg, count: Index, lane: Reg) -> None:
        k, work = self.k, self.work
        mask = k.first_lanes(self.count - lane, k.lanes)
        before = (self.maxima + lane).load(k.lanes)
        even, odd = k.variable(before), k.variable(before)  # one maximum would wait for itself
        with k.loop(0, count) as row:
            cell = self.weights + row * self.pitch + lane
            indices, raw = [*self.head, self.first + lane, key + row], cell.load(k.lanes)
            point = VectorPoint(k, indices, k.lanes, mask, axis=-2, given={work.raw_scores: raw})
            cell.store(score := point.value(work.scores))
            latest = larger(even.get(), score)
            even.set(odd.get())
            odd.set(latest)
        (self.maxima + lane).store(highest := larger(even.get(), odd.get()))
        shift, added = softmax_shift(highest), k.variable(k.floats(0))
        with k.loop(0, count) as row:
            cell = self.weights + row * self.pitch + lane
            weight = softmax_exp(cell.load(k.lanes) - shift)
            cell.store(weight)
            added.set(added.get() + weight)
            self._prefetch_biases(key + row, lane + k.lanes)
            self._prefetch(work.values, key + row, lane)
            self._prefetch(work.keys, key + row + KEY_BLOCK, lane)
        decay = softmax_exp(before - shift)
        (self.totals + lane).store(fma((self.totals + lane).load(k.lanes), decay, added.get()))
        with k.when((key > 0) & (decay < 1.0).any()), k.loop(0, k.size(self.columns)) as column:
            cell = self.sums + column * self.pitch + lane
            cell.store(cell.load(k.lanes) * decay)

    def _row(self, tensor: Lazy, row: Index) -> CpuPointer:
        return self.k.element(tensor, [*self.head, row, 0])

    def _prefetch(self, tensor: Lazy, row: Index, lane: Reg | None = None) -> None:
        """A head's rows lie far apart, so the hardware does not see them coming. Each lane takes a share."""
        if tensor.access.strides[-1] == 1 and isinstance(tensor.shape[-1], int):
            step = CACHE_LINE // 4 if lane is None else self.width
            for column in range(0, min(tensor.shape[-1], 256), step):
                (self._row(tensor, row) + (column if lane is None else lane + column)).prefetch()

    def _prefetch_biases(self, key: Reg, lane: Reg) -> None:
        """What the scores of the next vector of queries will read, or else those of the next keys."""
        k, is_past = self.k, lane >= self.pitch
        point = [*self.head, self.first + select(is_past, 0, lane), select(is_past, key + KEY_BLOCK, key)]
        for x in accesses(self.work.scores):
            if x.buffer not in (None, self.work.raw_scores) and 0 not in x.strides[-2:] and not x.lookups:
                k.element(x, point).prefetch()

    def _padded(self, size: Dim) -> Dim:
        return ceil_div(size, self.k.lanes) * self.k.lanes

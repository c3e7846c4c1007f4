"""Attention as one kernel, in which the matrix of scores never exists.

A work-group takes a block of queries, and the keys a block at a time. What it has summed so far is rescaled
whenever a query's highest score grows. Heads go through local memory in steps, so they may be of any size:
very wide values are cut into strips, each of which computes the scores again.
"""

import math
from functools import partial, reduce

from stolon.codegen.builder.values import Reg, operation
from stolon.codegen.gpu.attention.few_queries import Parts
from stolon.codegen.gpu.attention.softmax import depth_step, highest_of, normalised, score_at, stage, weight
from stolon.codegen.gpu.kernel import GpuKernel
from stolon.codegen.gpu.matmul.tiling import RegisterTile, square_edge
from stolon.codegen.gpu.point import ThreadEpilogue
from stolon.codegen.schedule.contractions import Attention, transposed
from stolon.core.dims import ceil_div
from stolon.core.dtypes import F32

QUERIES, KEYS, MOST_COLUMNS = 2, 4, 8  # for each thread
PADDING = 4  # keeps the rows of local memory aligned, and spreads them over its banks


def attention(k: GpuKernel, epilogue: ThreadEpilogue, parts: Parts) -> None:
    """If the queries turn out to be few, `parts` are ready and this only merges them."""
    work, is_tiled = parts.work, 1 - parts.is_used
    k.flops = work.flops(work.rows[-1] * is_tiled)
    block = _QueryBlock(k, work)
    with k.loop(0, k.size(work.key_count * is_tiled), block.key_count) as first_key:
        block.attend(first_key)
    block.finish(epilogue, parts)


class _QueryBlock:
    """The threads are a square. A row of it shares some queries, and deals out the keys and the columns."""

    def __init__(self, k: GpuKernel, work: Attention) -> None:
        self.k, self.work = k, work
        self.edge = edge = square_edge(k)
        needed = -(-work.columns // edge) if isinstance(work.columns, int) else MOST_COLUMNS
        self.held = min(max(needed, 1), MOST_COLUMNS)
        self.height, self.key_count, self.width = QUERIES * edge, KEYS * edge, self.held * edge
        grid = [*work.rows[:-1], ceil_div(work.rows[-1], self.height), ceil_div(work.columns, self.width)]
        *self.head, block, strip = k.groups(grid, edge * edge)
        self.first_query, self.first_column = block * self.height, strip * self.width
        self.query, self.lane = k.thread // edge * QUERIES, k.thread % edge

        # One matmul after the other goes through these: queries and keys, and then weights and values.
        self.left_pitch = self.height + PADDING
        self.left = k.local(F32, max(depth_step(work), self.key_count) * self.left_pitch)
        keys, values = depth_step(work) * (self.key_count + PADDING), self.height * (self.width + PADDING)
        self.right = k.local(F32, max(keys, values))
        self.by_lane = k.local(F32, self.height * edge)

        self.weighted = RegisterTile(k, F32, QUERIES, self.held)
        self.highest = [k.variable(k.constant(-math.inf, F32)) for _ in range(QUERIES)]
        self.totals = [k.variable(k.constant(0, F32)) for _ in range(QUERIES)]  # of this thread's keys

    def attend(self, first_key: Reg) -> None:
        k, scores = self.k, self._scores(first_key)
        for i, row in enumerate(scores):
            self.by_lane[(self.query + i) * self.edge + self.lane] = reduce(partial(operation, "fmax"), row)
        k.barrier()
        for i, row in enumerate(scores):
            before = self.highest[i].get()
            highest = highest_of(k, before, self.by_lane + (self.query + i) * self.edge, self.edge)
            decay, weights = weight(before, highest), [weight(score, highest) for score in row]
            self.highest[i].set(highest)
            self.totals[i].set(sum(weights, self.totals[i].get() * decay))
            for cell in self.weighted.rows[i]:
                cell.set(cell.get() * decay)
            for j, share in enumerate(weights):
                self.left[(self.lane * KEYS + j) * self.left_pitch + self.query + i] = share
        self._add_values(first_key)

    def finish(self, epilogue: ThreadEpilogue, parts: Parts) -> None:
        """Through local memory, so that neighbouring threads write neighbouring results."""
        k, work = self.k, self.work
        for i, total in enumerate(self.totals):
            self.by_lane[(self.query + i) * self.edge + self.lane] = total.get()
        for i, j, cell in self.weighted:
            self.right[(self.query + i) * self.width + self.lane * self.held + j] = cell.get()
        k.barrier()
        with k.loop(k.thread, self.height * self.width, k.grain) as place:
            line = place // self.width
            query, column = line + self.first_query, place % self.width + self.first_column
            with k.when(k.within(query, work.rows[-1]) & k.within(column, work.columns)):
                row, total = k.ravel([*self.head, query], work.rows), k.variable(k.constant(0, F32))
                with k.loop(0, self.edge) as lane:
                    total.set(total.get() + self.by_lane[line * self.edge + lane])
                result = k.variable(normalised(k, work, self.right[place], total.get()))
                if parts.is_used != 0:
                    with k.when(k.index(k.size(parts.is_used)).equals(1)):
                        result.set(parts.merged(k, row, column))
                epilogue.write(k, row, column, result.get())

    def _scores(self, first_key: Reg) -> list[list[Reg]]:
        k, work, head = self.k, self.work, self.head
        step, pitch = depth_step(work), self.key_count + PADDING
        raw, key = RegisterTile(k, F32, QUERIES, KEYS), self.lane * KEYS
        with k.loop(0, k.size(work.depth), step) as start:
            corner = self.first_query, start
            stage(k, work.queries, head, corner, (self.height, step), self.left, self.left_pitch)
            stage(k, work.keys, head, (first_key, start), (self.key_count, step), self.right, pitch)
            k.barrier()
            with k.loop(0, step, unroll=4) as level:
                raw.add_outer_product(
                    self.left + level * self.left_pitch + self.query, self.right + level * pitch + key
                )
            k.barrier()
        query, key = self.query + self.first_query, key + first_key
        return [
            [score_at(k, work, head, query + i, key + j, cell.get()) for j, cell in enumerate(row)]
            for i, row in enumerate(raw.rows)
        ]

    def _add_values(self, first_key: Reg) -> None:
        k, step, pitch = self.k, self.height, self.width + PADDING
        with k.loop(0, self.key_count, step) as start:
            corner = self.first_column, first_key + start
            stage(k, transposed(self.work.values), self.head, corner, (self.width, step), self.right, pitch)
            k.barrier()
            with k.loop(0, step, unroll=4) as level:
                self.weighted.add_outer_product(
                    self.left + (start + level) * self.left_pitch + self.query,
                    self.right + level * pitch + self.lane * self.held,
                )
            k.barrier()

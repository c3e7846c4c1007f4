"""Attention for a few queries, as in decoding. Only the keys are many enough to fill a GPU.

So each work-group takes one query and one block of keys, and leaves its part of the result, its highest
score and the sum of its weights. Whoever reads those merges them, in the order of the keys.
"""

import math
from dataclasses import dataclass

from stolon.codegen.builder.pointer import Pointer
from stolon.codegen.builder.values import Index, Reg, fma
from stolon.codegen.expressions.terms import Buffer
from stolon.codegen.gpu.attention.softmax import depth_step, highest_of, normalised, score_at, stage, weight
from stolon.codegen.gpu.kernel import GpuKernel
from stolon.codegen.gpu.matmul.matrices import Strided
from stolon.codegen.gpu.matmul.tiling import reaches
from stolon.codegen.gpu.point import ThreadEpilogue
from stolon.codegen.schedule.contractions import Attention, transposed
from stolon.core.dims import Dim, ceil_div, product
from stolon.core.dtypes import F32

FEW_QUERIES = 4
KEY_BLOCK = 64


@dataclass(frozen=True)
class Parts:
    """[row][block of keys][the columns, the highest score, the total]. Empty if the queries are many."""

    work: Attention
    is_used: Dim  # 1 or 0
    buffer: Buffer

    @staticmethod
    def of(work: Attention) -> "Parts":
        is_used = 1 - reaches(work.rows[-1], FEW_QUERIES + 1)
        count = is_used * product(work.rows) * ceil_div(work.key_count, KEY_BLOCK) * (work.columns + 2)
        return Parts(work, is_used, Buffer(F32, count))

    @property
    def blocks(self) -> Dim:
        return ceil_div(self.work.key_count, KEY_BLOCK)

    def compute(self, k: GpuKernel) -> None:
        work, threads = self.work, min(KEY_BLOCK, k.largest_group)
        queries, columns = work.rows[-1] * self.is_used, k.size(work.columns)
        k.flops = work.flops(queries)
        *head, query, block = k.groups([*work.rows[:-1], queries, self.blocks], threads)
        first_key, scores, weights = block * KEY_BLOCK, k.local(F32, KEY_BLOCK), k.local(F32, KEY_BLOCK)
        own = [k.thread + start for start in range(0, KEY_BLOCK, threads)]

        for key, raw in zip(own, self._raw_scores(k, head, query, first_key, own), strict=True):
            scores[key] = score_at(k, work, head, query, key + first_key, raw)
        k.barrier()
        highest = highest_of(k, k.constant(-math.inf, F32), scores, KEY_BLOCK)
        for key in own:
            weights[key] = weight(scores[key], highest)
        k.barrier()

        memory, row = k.writes(self.buffer), k.ravel([*head, query], work.rows)
        part = memory + (row * k.size(self.blocks) + block) * (columns + 2)
        with k.loop(k.thread, columns, threads) as column:
            values = Strided(transposed(work.values)).line(k, head, column)
            weighted, total = (k.variable(k.constant(0, F32)) for _ in range(2))
            with k.loop(0, KEY_BLOCK, unroll=8) as key:
                weighted.set(fma(weights[key], values(key + first_key), weighted.get()))
                total.set(total.get() + weights[key])
            part[column] = weighted.get()
            with k.when(column.equals(0)):
                part[columns], part[columns + 1] = highest, total.get()

    def merged(self, k: GpuKernel, row: Index, column: Index) -> Reg:
        sizes = k.size(self.blocks), k.size(self.work.columns)
        return normalised(k, self.work, *merged_sums(k, k.reads(self.buffer), row, column, *sizes))

    def merge(self, k: GpuKernel, epilogue: ThreadEpilogue) -> None:
        with k.threads([product(self.work.rows), self.work.columns]) as (row, column):
            epilogue.write(k, row, column, self.merged(k, row, column))

    def _raw_scores(
        self, k: GpuKernel, head: list[Index], query: Index, first_key: Index, own: list[Reg]
    ) -> list[Reg]:
        work, step, pitch = self.work, depth_step(self.work), KEY_BLOCK + 1
        keys, factors = k.local(F32, step * pitch), k.local(F32, step)
        sums = [k.variable(k.constant(0, F32)) for _ in own]
        with k.loop(0, k.size(work.depth), step) as start:
            stage(k, work.queries, head, (query, start), (1, step), factors, 1)
            stage(k, work.keys, head, (first_key, start), (KEY_BLOCK, step), keys, pitch)
            k.barrier()
            with k.loop(0, step, unroll=8) as level:
                for key, total in zip(own, sums, strict=True):
                    total.set(fma(factors[level], keys[level * pitch + key], total.get()))
            k.barrier()
        return [total.get() for total in sums]


def merged_sums(
    k: GpuKernel, memory: Pointer, row: Index, column: Index, blocks: Index, columns: Index
) -> tuple[Reg, Reg]:
    """One element's weighted sum over all the parts of its row, and the total of the weights."""
    parts = memory + row * blocks * (columns + 2)
    highest = highest_of(k, k.constant(-math.inf, F32), parts + columns, blocks, columns + 2)
    weighted, total = (k.variable(k.constant(0, F32)) for _ in range(2))
    with k.loop(0, blocks) as block:
        part = parts + block * (columns + 2)
        share = weight(part[columns], highest)
        weighted.set(fma(share, part[column], weighted.get()))
        total.set(fma(share, part[columns + 1], total.get()))
    return weighted.get(), total.get()

"""Attention over a key-value cache in pages.

OpenCL has no addresses, so the pages lie in the same allocation as their table, which gives their distances
from itself in bytes. A query's pages are dealt out to a fixed number of work-groups, by their numbers alone,
so a token gets the same bits in every pass.
"""

import math
from functools import partial
from typing import NamedTuple

from stolon.codegen.builder.c import INDEX
from stolon.codegen.builder.pointer import Pointer
from stolon.codegen.builder.values import Index, Reg, fma, select, smaller
from stolon.codegen.expressions.lazy import Lazy
from stolon.codegen.expressions.terms import Buffer, Term
from stolon.codegen.gpu.attention.few_queries import merged_sums
from stolon.codegen.gpu.attention.softmax import highest_of, score_operand, weight
from stolon.codegen.gpu.kernel import GpuKernel
from stolon.codegen.gpu.point import ThreadEpilogue, ThreadPoint
from stolon.codegen.schedule import lower_maps
from stolon.codegen.schedule.contractions import stepped
from stolon.codegen.schedule.schedule import Schedule
from stolon.core.dims import Shape, product
from stolon.core.dtypes import F32, I64
from stolon.ir.cache_layer import PAGE_LENGTH, CacheLayer
from stolon.ir.primitives.contractions import Steps

PARTS = 8


class _Table(NamedTuple):
    layer: CacheLayer
    pages: Lazy
    owners: Lazy
    positions: Lazy

    def of_token(self, k: GpuKernel, token: Index) -> list[Reg]:
        """Its owner and its position."""
        return [ThreadPoint(k, [token]).value(x.term).to(INDEX) for x in (self.owners, self.positions)]

    def field(self, k: GpuKernel, table: Pointer, name: str, owner: Reg, head: Index, page: Reg) -> Pointer:
        dtype, offset = self.layer.field(name)
        within = k.passed(self.layer.offset) + head * self.layer.head.itemsize + offset
        return k.beyond(table, table[k.ravel([owner, page], self.pages.shape)] + within.to(I64), dtype)


def append_to_pages(schedule: Schedule, *operands: Lazy, layer: CacheLayer) -> Lazy:
    assert not layer.is_scaled
    table = _Table(layer, *map(schedule.store, operands[:3]))
    keys, values = (lower_maps.flat(schedule, x) for x in operands[3:])
    owners = Lazy.empty(I64, table.owners.shape)

    def write(k: GpuKernel) -> None:
        with k.threads([*keys.shape[:2], max(layer.depth, layer.columns)]) as (token, head, index):
            owner, position = table.of_token(k, token)
            page, row, element = position // PAGE_LENGTH, position % PAGE_LENGTH, k.index(index)
            (k.writes(owners.buffer) + token).store(owner.to(I64), (element + head).equals(0))
            for name, source, place in (
                ("keys", keys, element * PAGE_LENGTH + row),
                ("values", values, row * layer.pitch + element),
            ):
                with k.when(k.within(element, source.shape[2])):
                    field = table.field(k, k.writes(table.pages.buffer), name, owner, head, page)
                    field[place] = ThreadPoint(k, [token, head, element]).value(source.term)

    schedule.launch("append", write)
    return owners


def paged_attention(
    schedule: Schedule, *operands: Lazy, layer: CacheLayer, steps: Steps, nan_to_zero: bool
) -> Lazy:
    *own, starts, queries = map(schedule.store, operands[:5])
    table, rows = _Table(layer, *own), queries.shape[:-1]
    raw = Lazy.empty(F32, (*rows, table.pages.shape[1] * PAGE_LENGTH))  # never stored
    scores = stepped(raw.term, steps, [score_operand(schedule, x) for x in operands[5:]])
    parts = Buffer(F32, product(rows) * PARTS * (layer.columns + 2))
    schedule.launch("attention", _attend, table, starts, queries, raw.buffer, scores, parts)
    write = partial(_merge, parts=parts, rows=rows, columns=layer.columns, nan_to_zero=nan_to_zero)
    return schedule.defer("merge", write, F32, (*rows, layer.columns))


def _attend(
    k: GpuKernel, table: _Table, starts: Lazy, queries: Lazy, raw: Buffer, scores: Term, parts: Buffer
) -> None:
    layer, rows, threads = table.layer, queries.shape[:-1], min(PAGE_LENGTH, k.largest_group)
    k.flops = 2 * raw.count * (layer.depth + layer.columns)
    token, head, member, part = k.groups([*rows, PARTS], threads)
    owner, position = table.of_token(k, token)
    first_page = ThreadPoint(k, [token]).value(starts.term).to(INDEX) // PAGE_LENGTH
    page_scores, weights = k.local(F32, PAGE_LENGTH), k.local(F32, PAGE_LENGTH)
    columns = [k.thread + start for start in range(0, layer.columns, threads)]
    total, *sums = (k.variable(k.constant(0, F32)) for _ in range(1 + len(columns)))
    highest = k.variable(k.constant(-math.inf, F32))

    with k.loop(first_page + ((part - first_page) & PARTS - 1), position // PAGE_LENGTH + 1, PARTS) as page:
        keys, values = (
            table.field(k, k.reads(table.pages.buffer), x, owner, head, page) for x in ("keys", "values")
        )
        count = smaller(position + 1 - page * PAGE_LENGTH, PAGE_LENGTH)  # the rest of the page is not written
        with k.loop(k.thread, count, threads) as key:
            dot = k.variable(k.constant(0, F32))
            with k.loop(0, layer.depth, unroll=8) as level:
                factor = ThreadPoint(k, [token, head, member, level]).value(queries.term)
                dot.set(fma(factor, keys[level * PAGE_LENGTH + key], dot.get()))
            point = ThreadPoint(k, [token, head, member, page * PAGE_LENGTH + key], given={raw: dot.get()})
            page_scores[key] = point.value(scores)
        k.barrier()
        raised = highest_of(k, highest.get(), page_scores, count)
        with k.loop(k.thread, count, threads) as key:
            weights[key] = weight(page_scores[key], raised)
        k.barrier()
        shrink = weight(highest.get(), raised)
        for each in (total, *sums):
            each.set(each.get() * shrink)
        with k.loop(0, count) as key:
            total.set(total.get() + weights[key])
            for column, each in zip(columns, sums, strict=True):
                value = (values + key * layer.pitch + column).load(mask=column < layer.columns)
                each.set(fma(weights[key], value, each.get()))
        highest.set(raised)

    result = k.writes(parts) + k.ravel([token, head, member, part], (*rows, PARTS)) * (layer.columns + 2)
    for column, each in zip(columns, sums, strict=True):
        (result + column).store(each.get(), column < layer.columns)
    with k.when(k.thread.equals(0)):
        result[layer.columns], result[layer.columns + 1] = highest.get(), total.get()


def _merge(
    k: GpuKernel, epilogue: ThreadEpilogue, parts: Buffer, rows: Shape, columns: int, nan_to_zero: bool
) -> None:
    with k.threads([product(rows), columns]) as (row, column):
        weighted, total = merged_sums(k, k.reads(parts), row, column, PARTS, columns)
        quotient = weighted / total
        epilogue.write(k, row, column, select(total > 0.0, quotient, 0.0) if nan_to_zero else quotient)

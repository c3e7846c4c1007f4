"""Attention over pages, for the tokens of prompts and of many replies at once.

The rows of a register tile are queries that share a head of keys: those of a group, and of neighbouring
tokens in one sequence. The softmax is taken over one fixed span of positions at a time, and the spans'
partial results are merged from first to last. With few tokens, each span is a unit of its own, so that
threads can share a head. No sum's order depends on any of that, so a token gets the same bits in every pass.
"""

import math
from dataclasses import dataclass

from stolon.codegen.builder.arithmetic import across_lanes
from stolon.codegen.builder.llvm import CpuPointer
from stolon.codegen.builder.values import Index, Reg, fma, larger, least, select, smaller
from stolon.codegen.cpu.attention.operands import Matrix, multiply
from stolon.codegen.cpu.attention.pages import PageTable, row_of
from stolon.codegen.cpu.epilogue import RowEpilogue
from stolon.codegen.cpu.kernel import CACHE_LINE, CpuKernel
from stolon.codegen.cpu.matmul.tile import FLOATS, Tile
from stolon.codegen.cpu.point import VectorPoint
from stolon.codegen.cpu.transcendental import softmax_exp, softmax_shift
from stolon.codegen.expressions.lazy import Lazy, typical
from stolon.codegen.expressions.terms import Buffer, Term
from stolon.codegen.formats.format import WeightFormat
from stolon.core.dims import Dim, ceil_div, maximum, minimum, product
from stolon.core.dtypes import F32
from stolon.ir.cache_layer import PAGE_LENGTH

SPAN = 4 * PAGE_LENGTH
FEW_TOKENS = 32
MOST_ROWS = 96  # that one reading of a page serves
LOWEST_SCALED = -60.0  # a smaller weight, times a value's scale, could be a slow subnormal number


@dataclass(frozen=True)
class PagedAttention:
    table: PageTable
    starts: Lazy
    queries: Lazy  # [tokens, heads, group, depth]
    raw_scores: Buffer  # never stored
    scores: Term  # over [tokens, heads, group, positions]: the raw ones, scaled and masked
    partials: Lazy  # [tokens, heads, group, parts, `_Partial`]

    @staticmethod
    def new_partials(table: PageTable, queries: Lazy) -> Lazy:
        spans = ceil_div(table.pages.shape[1] * PAGE_LENGTH, SPAN)
        (tokens, heads, group, _), size = queries.shape, table.layer.pitch + 16
        parts = 1 + (spans - 1) * minimum(FEW_TOKENS // maximum(tokens, 1), 1)
        # A memory limit relies on fewer tokens never needing more.
        room = maximum(tokens, minimum(tokens, FEW_TOKENS) * spans) * heads * group * size
        return Lazy.dense(Buffer(F32, room), (tokens, heads, group, parts, size))

    @property
    def parts(self) -> Dim:
        return self.partials.shape[3]

    @property
    def longest_run(self) -> int:
        return max(MOST_ROWS // typical(self.queries.shape[2]), 1)


@dataclass(frozen=True)
class _Partial:
    """One query's result over some positions: its weighted sums, its highest score, and its total weight."""

    k: CpuKernel
    sums: CpuPointer
    columns: int

    @property
    def highest(self) -> CpuPointer:
        return self.sums + self.columns

    @property
    def total(self) -> CpuPointer:
        return self.sums + self.columns + 1

    def clear(self) -> None:
        for column in range(0, self.columns, self.k.lanes):
            (self.sums + column).store(self.k.floats(0))
        self.highest.store(-math.inf)
        self.total.store(0)

    def merge(self, later: "_Partial") -> None:
        lanes, scores = self.k.lanes, [self.highest.load(), later.highest.load()]
        self.highest.store(highest := larger(*scores))
        own, other = (softmax_exp(score - softmax_shift(highest)) for score in scores)
        self.total.store(fma(later.total.load(), other, self.total.load() * own))
        for column in range(0, self.columns, lanes):
            cell = self.sums + column
            cell.store(fma((later.sums + column).load(lanes), other, cell.load(lanes) * own))


def attend_to_pages(k: CpuKernel, work: PagedAttention) -> None:
    """A unit stands for each token, but only the first of a run of neighbours does any work."""
    table, layer, (tokens, heads, *_) = work.table, work.table.layer, work.queries.shape
    longest, length = work.longest_run, table.pages.shape[1] * PAGE_LENGTH
    k.flops = 2 * product(work.queries.shape[:-1]) * length * (layer.depth + layer.columns)
    with k.share([heads, tokens, work.parts], SPAN * (layer.depth + layer.columns)) as (head, token, part):
        first, owner = k.index(token), table.owner(k, token)

        def starts_a_run(token: Reg) -> Reg:
            is_cut = (token % longest).equals(0)
            return is_cut | ~table.owner(k, larger(token - 1, 0)).equals(table.owner(k, token))

        with k.when(starts_a_run(first)):
            end, lowest, highest = k.variable(first), k.variable(k.size(length)), k.variable(0)
            with k.repeat() as leave_if:
                lowest.set(smaller(lowest.get(), k.element(work.starts, [end.get()]).load()))
                highest.set(larger(highest.get(), table.position(k, end.get())))
                end.set(end.get() + 1)
                leave_if(end.get() >= k.size(tokens))
                leave_if(starts_a_run(end.get()))
            start, stop = lowest.get() & -SPAN, highest.get() + 1
            is_split = k.index(k.size(work.parts)) > 1
            with k.when(stop > part * SPAN):
                run = _Run(k, work, owner, head, part, first, end.get())
                limit = select(is_split, smaller(stop, part * SPAN + SPAN), stop)
                with k.loop(larger(start, part * SPAN), limit, SPAN) as key:
                    run.attend(key, stop)


def merge_partials(k: CpuKernel, epilogue: RowEpilogue, work: PagedAttention, nan_to_zero: bool) -> None:
    layer, rows = work.table.layer, work.queries.shape[:-1]
    whole = _Partial(k, k.scratch(F32, layer.pitch + 2), layer.pitch)
    with k.share(rows, work.parts * 64) as query:
        whole.clear()
        reached = work.table.position(k, query[0]) // SPAN + 1
        with k.loop(0, least(reached, k.size(work.parts))) as part:
            whole.merge(_Partial(k, k.element(work.partials, [*query, part, 0]), layer.pitch))
        total = whole.total.load()
        for column in range(0, layer.pitch, k.lanes):
            mean = (whole.sums + column).load(k.lanes) * (1.0 / total)
            (whole.sums + column).store(select(total > 0.0, mean, 0.0) if nan_to_zero else mean)
        epilogue.write(k, k.ravel(query, rows), 0, layer.columns, whole.sums, layer.columns % k.lanes == 0)


class _Run:
    """The queries of neighbouring tokens, for one head of keys."""

    def __init__(
        self, k: CpuKernel, work: PagedAttention, owner: Reg, head: Index, part: Index, first: Reg, end: Reg
    ) -> None:
        self.k, self.work, self.layer = k, work, work.table.layer
        self.owner, self.head, self.part = owner, head, part
        self.first, self.group = first, typical(work.queries.shape[2])
        self.rows = (end - first) * self.group
        # One pitch for all lets the two matmuls share their tiles. The odd line keeps rows in different sets.
        self.pitch = max(SPAN, self.layer.depth, self.layer.pitch) // 16 * 16 + 16
        size = work.longest_run * self.group * self.pitch
        self.queries, self.weights, self.sums = (k.scratch(F32, size) for _ in range(3))
        self.widened = k.scratch(F32, PAGE_LENGTH * max(self.layer.depth, self.layer.pitch))
        self.scales = k.scratch(F32, 2 * SPAN)
        with k.loop(0, self.rows) as row:
            self._partial(row).clear()
            for number, vector in enumerate(row_of(k, work.queries, self._query(row))):
                self.queries[row * self.pitch + number * k.lanes] = vector

    def attend(self, key: Reg, stop: Reg) -> None:
        """To the span that starts at `key`. No query sees `stop` or beyond, where nothing is written yet."""
        k, layer = self.k, self.layer
        count = smaller(stop - key, SPAN)
        first_page, last_page = key // PAGE_LENGTH, (stop - 1) // PAGE_LENGTH
        with k.loop(0, count, PAGE_LENGTH) as at:
            page, is_last = first_page + at // PAGE_LENGTH, at + PAGE_LENGTH >= count
            ahead = self._either(is_last, ("values", first_page), ("keys", smaller(page + 1, last_page)))
            queries = Matrix(self.queries, self.rows, self.pitch, layer.depth, 1)
            scales = [
                (self._field(name, page) + lane, self.scales + start + at + lane)
                for name, start in (("key_scales", 0), ("value_scales", SPAN))
                for lane in range(0, PAGE_LENGTH * layer.is_scaled, k.lanes)
            ]
            for source, _ in scales:
                source.prefetch(1)
            self._multiply(queries, self._field("keys", page), PAGE_LENGTH, self.weights + at, 0, ahead)
            for source, copy in scales:
                copy.store(source.load(k.lanes))
        with k.loop(0, self.rows) as row:
            self._softmax(row, key, count)
        with k.loop(0, count, PAGE_LENGTH) as at:
            page, is_last = first_page + at // PAGE_LENGTH, at + PAGE_LENGTH >= count
            following = smaller(page + 1, last_page)
            ahead = self._either(is_last, ("keys", following), ("values", following))
            weights = Matrix(self.weights + at, self.rows, self.pitch, smaller(count - at, PAGE_LENGTH), 1)
            self._multiply(weights, self._field("values", page), layer.pitch, self.sums, at, ahead)
        with k.loop(0, self.rows) as row:
            self._partial(row).merge(self._latest(row))

    def _softmax(self, row: Reg, key: Reg, count: Reg) -> None:
        k, work, is_scaled = self.k, self.work, self.layer.is_scaled
        query, weights = self._query(row), self.weights + row * self.pitch
        visible = work.table.position(k, query[0]) + 1 - key
        highest = k.variable(k.floats(-math.inf))
        with k.loop(0, count, k.lanes) as at:
            raw = (weights + at).load(k.lanes)
            raw = raw * (self.scales + at).load(k.lanes) if is_scaled else raw
            point = VectorPoint(k, [*query, key + at], k.lanes, given={work.raw_scores: raw})
            score = point.value(work.scores)
            weights[at] = score = select(k.first_lanes(visible - at, k.lanes), score, -math.inf)
            highest.set(larger(highest.get(), score))
        self._latest(row).highest.store(peak := across_lanes("max", highest.get()))
        total = k.variable(k.floats(0))
        with k.loop(0, count, k.lanes) as at:
            score = (weights + at).load(k.lanes) - softmax_shift(peak)
            weight = softmax_exp(score, LOWEST_SCALED) if is_scaled else softmax_exp(score)
            weights[at] = weight * (self.scales + SPAN + at).load(k.lanes) if is_scaled else weight
            total.set(total.get() + weight)
        self._latest(row).total.store(across_lanes("add", total.get()))

    def _multiply(
        self, left: Matrix, panel: CpuPointer, width: int, out: CpuPointer, resume: Index, ahead: Reg
    ) -> None:
        """Meanwhile it fetches as many bytes from `ahead`. Many rows share one widening of the panel."""
        k, largest = self.k, FLOATS.largest_tile(self.k.target)
        stored, row_bytes = WeightFormat(F32, panel.dtype), width * panel.dtype.itemsize

        def by_strips(format: WeightFormat, panel: CpuPointer, fetched: int) -> None:
            for column in range(0, width, largest.width):
                shape = largest._replace(vectors=min(largest.width, width - column) // k.lanes)
                tile = Tile(format, shape, 1, streams=bool(fetched), pitch=width, sums_pitch=self.pitch)
                fetch = ahead + left.depth * (fetched * column // width), fetched * shape.width // width
                multiply(k, tile, left, panel + column, out + column, resume, *fetch)

        if stored == FLOATS:
            by_strips(FLOATS, panel, row_bytes)
            return
        with k.when(self.rows <= 2 * largest.rows):
            by_strips(stored, panel, row_bytes)
        with k.when(self.rows > 2 * largest.rows):
            with k.loop(0, left.depth) as step:
                for line in range(0, row_bytes, CACHE_LINE):
                    CpuPointer.at(ahead + step * row_bytes + line, F32).prefetch()
                for column in range(0, width, k.lanes):
                    self.widened[step * width + column] = stored.load(panel + step * width, column, k.lanes)
            by_strips(FLOATS, self.widened, 0)

    def _field(self, name: str, page: Index) -> CpuPointer:
        return self.work.table.field(self.k, name, self.owner, self.head, page)

    def _either(self, condition: Reg, a: tuple[str, Reg], b: tuple[str, Reg]) -> Reg:
        return select(condition, self._field(*a).address, self._field(*b).address)

    def _query(self, row: Reg) -> list[Index]:
        return [self.first + row // self.group, self.head, row % self.group]

    def _partial(self, row: Reg) -> _Partial:
        partials = self.work.partials
        place = self.k.offset([*self._query(row), self.part, 0], partials.access.strides)
        return _Partial(self.k, self.k.writes(partials.buffer) + place, self.layer.pitch)

    def _latest(self, row: Reg) -> _Partial:
        """That of the present span alone."""
        return _Partial(self.k, self.sums + row * self.pitch, self.layer.pitch)

"""Lowers dot and attention. Each is deferred, to take in the work that follows it."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar, cast

from stolon.backends.cpu.target import Target
from stolon.codegen.cpu import lower_convolutions as convolutions
from stolon.codegen.cpu.attention import pages
from stolon.codegen.cpu.attention.forward import attention as attention_kernel
from stolon.codegen.cpu.attention.gradient import AttentionGradient
from stolon.codegen.cpu.attention.gradient import attention_gradient as attention_gradient_kernel
from stolon.codegen.cpu.attention.paged import PagedAttention, attend_to_pages, merge_partials
from stolon.codegen.cpu.matmul.byte_tile import ByteTile, can_multiply_bytes, rounded_rows
from stolon.codegen.cpu.matmul.packed import PackedMatrix, byte_matmul, float_matmul
from stolon.codegen.cpu.matmul.panels import Panels, cut_into_panels
from stolon.codegen.cpu.matmul.rows import Rows
from stolon.codegen.cpu.matmul.tile import FLOATS
from stolon.codegen.expressions.lazy import Lazy, typical
from stolon.codegen.expressions.terms import Buffer, Literal, accesses, varies_along
from stolon.codegen.formats import choose_format, packed_tables
from stolon.codegen.formats.arm_integers import flipped_product, gains_from_flipping
from stolon.codegen.formats.bfloat16 import EXACT_OPERATORS
from stolon.codegen.formats.blocks import BlockFormat
from stolon.codegen.formats.transposed_blocks import TransposedBlocks
from stolon.codegen.schedule import lower_maps
from stolon.codegen.schedule.backend import Rule
from stolon.codegen.schedule.contractions import (
    Attention,
    as_rows,
    dot_shape,
    gradient_places,
    stepped,
    transposed,
    with_fewest_batches,
)
from stolon.codegen.schedule.schedule import Schedule
from stolon.core.dims import Dim
from stolon.core.dtypes import F32
from stolon.ir.cache_layer import PAGE_LENGTH, CacheLayer
from stolon.ir.primitives.contractions import Steps

LONG_SEQUENCE = 512

_Made = TypeVar("_Made")


def rules(target: Target) -> dict[str, Rule]:
    contractions = _Contractions(target)
    return {
        "dot": contractions.dot,
        "packed_dot": contractions.packed_dot,
        "conv": partial(convolutions.conv, target=target),
        "pool": convolutions.pool,
        "attention": contractions.attention,
        "attention_gradient": contractions.attention_gradient,
        "append_to_pages": append_to_pages,
        "paged_attention": paged_attention,
    }


class _Contractions:
    """Those of one program. Weights, rounded rows and masks that several of them read are made once."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._made: dict[tuple[object, ...], object] = {}

    def dot(self, schedule: Schedule, a: Lazy, b: Lazy) -> Lazy:
        if gains_from_flipping(a, b, target := self._target):
            return flipped_product(schedule, a, b, [len(b.shape) - 2], partial(self.dot, schedule, b=b))
        if schedule.origin.op_type in EXACT_OPERATORS:
            target = target.at_precision("exact")
        shape, key = dot_shape(a, b), (a.dtype, b, target)
        format = self._once(partial(choose_format, *key), "format", key)
        stored, private = schedule.store_for_one(format.left_operand(schedule, a, -1))
        a, b = with_fewest_batches(schedule, stored, schedule.store(format.right_operand(schedule, b)))
        rows = Rows(a, len(b.shape) - 2)

        def pack() -> Panels:
            panels = cut_into_panels(b, format, target, rows.run, warm=schedule.repeated)
            if panels.packed and panels.fold == 1:
                schedule.packed_tables += packed_tables(format, b, panels.packed, panels.tile.width)
            return panels

        panels = self._once(pack, "panels", key, b.shape if b.is_constant else b, rows.run, schedule.repeated)
        write = convolutions.matmul_kernel(rows, panels, stored, private, grouped=False)
        return schedule.defer("dot", write, format.dtype, shape)

    def packed_dot(
        self, schedule: Schedule, x: Lazy, *weights: Lazy, bits: int, may_round: bool, transposed_to: int = 0
    ) -> Lazy:
        (levels, _, zeros), target = weights, self._target
        rounds, columns = may_round and can_multiply_bytes(target), transposed_to or levels.shape[0]
        tile = ByteTile.shape(target) if rounds else FLOATS.largest_tile(target)
        format = (TransposedBlocks if transposed_to else BlockFormat).of(levels, zeros, bits, tile.width)

        def pack() -> Buffer:
            packed = format.packed(*weights)
            schedule.packed_tables += format.tables(packed, *weights)
            return packed

        packed = self._once(pack, "blocks", format, weights)
        right = PackedMatrix(format, packed, typical(x.shape[-1]), typical(columns))
        if rounds:
            left = self._once(partial(rounded_rows, schedule, x, format), "rounded", x, format)
            write = partial(byte_matmul, left=left, right=right)
        else:
            write = partial(float_matmul, left=as_rows(schedule, x), right=right)
        return schedule.defer("dot", write, F32, (*x.shape[:-1], columns))

    def attention(self, schedule: Schedule, *operands: Lazy, steps: Steps, nan_to_zero: bool) -> Lazy:
        queries, keys, values, *others = operands
        by_head = partial(_by_head, schedule, target=self._target)
        queries, keys, values = map(by_head, (queries, transposed(keys), values))
        stored = schedule.store(queries, inner=-1), keys, values
        work = Attention.of(stored, steps, [self._score_operand(schedule, x) for x in others], nan_to_zero)
        return work.deferred(schedule, partial(attention_kernel, work=work))

    def attention_gradient(
        self, schedule: Schedule, *operands: Lazy, steps: Steps, back: Steps, nan_to_zero: bool
    ) -> Lazy:
        queries, keys, values, incoming, *others = operands
        queries, keys, values, incoming = map(schedule.store, (queries, transposed(keys), values, incoming))
        others, used = [self._score_operand(schedule, x) for x in others], sum(count for *_, count in steps)
        forward = Attention.of((queries, keys, values), steps, others[:used], nan_to_zero)
        raw = Lazy.dense(forward.raw_scores, (*forward.rows, forward.key_count))
        whole, results = gradient_places(queries, keys, values)
        work = AttentionGradient(forward, incoming, stepped(raw.term, back, others[used:]), results)
        if whole.shape != (0,):
            schedule.launch("attention_gradient", attention_gradient_kernel, work)
        return whole

    def _score_operand(self, schedule: Schedule, operand: Lazy) -> Lazy:
        """The kernel's lanes are queries, so a mask should be contiguous along them."""
        if isinstance(operand.term, Literal):
            return operand
        inner = -2 if varies_along(operand.term, -2) else None
        return self._once(partial(schedule.store, operand, inner=inner), "mask", operand)

    def _once(self, make: Callable[[], _Made], *key: object) -> _Made:
        if key not in self._made:
            self._made[key] = make()
        return cast("_Made", self._made[key])


def append_to_pages(schedule: Schedule, *operands: Lazy, layer: CacheLayer) -> Lazy:
    table = pages.PageTable(layer, *map(schedule.store, operands[:3]))
    keys, values = (_read_in_rows(schedule, x) for x in operands[3:])
    owners = Lazy.empty(table.owners.dtype, table.owners.shape)
    schedule.launch("append", pages.append_to_pages, table, keys, values, owners)
    return owners


def paged_attention(
    schedule: Schedule, *operands: Lazy, layer: CacheLayer, steps: Steps, nan_to_zero: bool
) -> Lazy:
    table = pages.PageTable(layer, *map(schedule.store, operands[:3]))
    starts, queries = schedule.store(operands[3]), _read_in_rows(schedule, operands[4])
    grid = (*queries.shape[:-1], table.pages.shape[1] * PAGE_LENGTH)
    raw, others = Lazy.empty(F32, grid), [_read_in_rows(schedule, x) for x in operands[5:]]
    scores, partials = stepped(raw.term, steps, others), PagedAttention.new_partials(table, queries)
    work = PagedAttention(table, starts, queries, raw.buffer, scores, partials)
    schedule.launch("attention", attend_to_pages, work)
    write = partial(merge_partials, work=work, nan_to_zero=nan_to_zero)
    return schedule.defer("merge", write, F32, (*queries.shape[:-1], layer.columns))


def _read_in_rows(schedule: Schedule, x: Lazy) -> Lazy:
    """A kernel that reads it by vectors computes it on the way, if that is little work."""
    is_along = all(access.strides[-1] in (0, 1) for access in accesses(x.term))
    return x if is_along and lower_maps.is_cheap(schedule, x) else schedule.store(x, inner=-1)


def holds_whole_vectors(size: Dim, target: Target) -> bool:
    return isinstance(size, int) and size > 0 and size % target.lanes == 0


def _by_head(schedule: Schedule, x: Lazy, target: Target) -> Lazy:
    """Each head's rows together, where that is free or the rows are many.

    Rows that lie a whole layer's width apart fall into a few of the cache's sets, and push each other out.
    """
    is_free = not x.is_stored or bool(schedule.awaited(x))
    is_long = isinstance(x.shape[-2], int) and x.shape[-2] >= LONG_SEQUENCE
    repeats = any(size != 1 and not varies_along(x.term, axis) for axis, size in enumerate(x.shape))
    suits = holds_whole_vectors(x.shape[-1], target) and x.natural_order()[-1] == len(x.shape) - 1
    return schedule.dense(x) if (is_free or is_long) and suits and not repeats else schedule.store(x)

"""Attention for one query, as in decoding, where a vector of queries would be nearly empty.

Lanes run along the depth for the scores, along the keys for softmax, and along the columns for the
result. Keys and values are each read once, in order.
"""

import math

from stolon.codegen.builder.arithmetic import across_lanes
from stolon.codegen.builder.llvm import CpuPointer
from stolon.codegen.builder.values import Index, Reg, fma, larger, least, select
from stolon.codegen.cpu.epilogue import RowEpilogue
from stolon.codegen.cpu.kernel import CpuKernel
from stolon.codegen.cpu.point import VectorPoint
from stolon.codegen.cpu.transcendental import softmax_exp, softmax_shift
from stolon.codegen.schedule.contractions import Attention
from stolon.core.dims import ceil_div
from stolon.core.dtypes import F32

VECTORS = 4  # of columns, summed side by side


def suits_single_queries(work: Attention) -> bool:
    return work.keys.access.strides[-1] == work.values.access.strides[-1] == 1


def single_query(
    k: CpuKernel, epilogue: RowEpilogue, work: Attention, head: list[Index], query: Index, row: Index
) -> None:
    keys, columns = work.values.shape[-2:]
    weights = k.scratch(F32, ceil_div(keys, k.lanes) * k.lanes)
    results = k.scratch(F32, ceil_div(columns, VECTORS * k.lanes) * VECTORS * k.lanes)
    highest = _scores(k, work, head, query, weights)
    sums = k.variable(k.floats(0))
    with k.loop(0, k.size(keys), k.lanes) as key:
        weight = softmax_exp((weights + key).load(k.lanes) - highest)
        (weights + key).store(weight)
        sums.set(sums.get() + weight)
    total = across_lanes("add", sums.get())

    with k.loop(0, k.size(columns), VECTORS * k.lanes) as first:
        lanes = range(0, VECTORS * k.lanes, k.lanes)
        masks = [k.first_lanes(k.size(columns) - first - lane, k.lanes) for lane in lanes]
        parts = [k.variable(k.floats(0)) for _ in lanes]
        with k.loop(0, k.size(keys)) as key:
            values, weight = k.element(work.values, [*head, key, 0]) + first, (weights + key).load()
            for lane, mask, part in zip(lanes, masks, parts, strict=True):
                part.set(fma((values + lane).load(k.lanes, mask), weight, part.get()))
        for lane, part in zip(lanes, parts, strict=True):
            (results + first + lane).store(select(work.is_defined(k, total), part.get() * (1.0 / total), 0.0))
    epilogue.write(k, row, 0, k.size(columns), results, columns % k.lanes == 0)


def _scores(k: CpuKernel, work: Attention, head: list[Index], query: Index, scores: CpuPointer) -> Reg:
    """Fills `scores`, padded with minus infinity, and returns what softmax should subtract."""
    keys, depth = work.keys.shape[-2:]
    vector = k.element(work.queries, [*head, query, 0])
    highest = k.variable(k.floats(-math.inf))
    with k.loop(0, k.size(keys), k.lanes) as first:
        count = least(k.size(keys) - first, k.lanes)
        with k.loop(first, first + count) as key:
            other, products = k.element(work.keys, [*head, key, 0]), k.variable(k.floats(0))

            def step(at: Index, mask: Reg | None) -> None:
                a, b = ((row + at).load(k.lanes, mask) for row in (vector, other))
                products.set(fma(a, b, products.get()))

            k.each_vector(k.size(depth), step)
            (scores + key).store(across_lanes("add", products.get()))
        mask, raw = k.first_lanes(count, k.lanes), (scores + first).load(k.lanes)
        point = VectorPoint(k, [*head, query, first], k.lanes, mask, given={work.raw_scores: raw})
        score = select(mask, point.value(work.scores), -math.inf)
        (scores + first).store(score)
        highest.set(larger(highest.get(), score))
    return softmax_shift(across_lanes("max", highest.get()))

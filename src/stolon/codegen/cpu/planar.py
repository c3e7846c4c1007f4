"""Convolution with too few filters to fill a vector, whose lanes run along the width instead.

The input is copied first: padded, a channel at a time, and with each phase of the stride in a row of its own.
A unit keeps a few vectors of one line in registers, for all the filters of a group.
"""

import math
from contextlib import ExitStack
from dataclasses import dataclass

from stolon.backends.cpu.target import Target
from stolon.codegen.builder.values import Index, fma
from stolon.codegen.cpu.epilogue import RowEpilogue
from stolon.codegen.cpu.kernel import CpuKernel
from stolon.codegen.cpu.matmul.folding import best_fold
from stolon.codegen.cpu.matmul.tile import pinned
from stolon.codegen.expressions.lazy import Lazy, likely
from stolon.core.dims import Dim, Shape, ceil_div, product
from stolon.core.dtypes import F32
from stolon.ir.window import Window

MOST_VECTORS = 8
LONGEST_SUM = 2048  # it is taken in one run
# In cycles: one pixel of a matmul and each of its taps, and an element that is copied to another layout.
MATMUL_ROW, MATMUL_TAP, COPY = 6, 1.5, 1.5


@dataclass(frozen=True)
class PlanarConv:
    data: Lazy  # [batch, groups, channels, *lines, phases, width]
    weights: Lazy  # [groups, channels, taps, filters]
    window: Window
    extents: Shape  # of the result
    vectors: int


def planar_vectors(weights: Shape, window: Window, groups: int, width: Dim, target: Target) -> int | None:
    """The vectors in a unit, if this kernel is the quickest for such a convolution."""
    if not all(isinstance(size, int) and size > 0 for size in weights) or (length := likely(width)) <= 0:
        return None
    filters, depth, taps = likely(weights[0]) // groups, likely(weights[1]), math.prod(window.sizes)
    if filters > target.lanes // 2 or depth * taps > LONGEST_SUM:
        return None
    needed, most = -(-length // target.lanes), min((target.registers - 1) // (filters + 1), MOST_VECTORS)
    vectors = -(-needed // (units := -(-needed // most)))
    step = max(filters * vectors / 2, vectors + filters / 2, 4)  # multiplying, loading or waiting
    copies = COPY * (depth * math.prod(window.strides) + filters)
    if depth == filters == 1:  # a depthwise convolution fills its lanes with groups
        other = -(-groups // target.lanes) * taps / groups
    else:
        run = window.sizes[-1] if depth == 1 else 1
        other = best_fold(depth * run, taps // run, filters, target)[0] + MATMUL_TAP * taps / run + MATMUL_ROW
    return vectors if depth * taps * step * units / length + copies < 0.8 * other else None


def planar(k: CpuKernel, epilogue: RowEpilogue, work: PlanarConv) -> None:
    data, window, (*lines, width) = work.data, work.window, work.extents
    batch, groups, depth = data.shape[:3]
    filters, run = likely(work.weights.shape[-1]), work.vectors * k.lanes
    k.flops = 2 * batch * product(work.extents) * product(work.weights.shape)
    results, cost = k.scratch(F32, filters * run), work.vectors * product(work.weights.shape[1:])

    with k.share([batch, groups, *lines, ceil_div(width, run)], cost) as (image, group, *line, number):
        left, count = k.block(number, run, width)
        sums = [k.variable(k.floats(0)) for _ in range(filters * work.vectors)]
        with k.loop(0, k.size(depth)) as channel, ExitStack() as loops:
            taps = [loops.enter_context(k.loop(0, size)) for size in window.sizes]
            axes = zip(line, taps, window.strides, window.dilations, strict=False)
            place: list[Index] = [index * stride + tap * gap for index, tap, stride, gap in axes]
            shift, stride = taps[-1] * window.dilations[-1], window.strides[-1]
            row = k.element(data, [image, group, channel, *place, shift % stride, left + shift // stride])
            factors = k.element(work.weights, [group, channel, k.ravel(taps, window.sizes), 0])
            values = [(row + lane).load(k.lanes) for lane in range(0, run, k.lanes)]
            for position, total in enumerate(sums):
                which, vector = divmod(position, work.vectors)
                total.set(pinned(k, fma(values[vector], factors[which], total.get())))
        for position, total in enumerate(sums):
            results[position * k.lanes] = total.get()
        with k.loop(0, filters) as filter:
            at = k.ravel([image, group, filter, *line], [batch, groups, filters, *lines])
            epilogue.write(k, at, left, count, results + filter * run, width % k.lanes == 0)

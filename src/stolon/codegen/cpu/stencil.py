"""Windows that treat each channel alone: depthwise convolution and pooling, channels last.

A unit is a run of neighbouring output pixels. For one vector of channels it keeps them all in
registers, and loads each input column once for all the windows that cover it.
"""

import math
from contextlib import ExitStack

from stolon.codegen.builder import arithmetic
from stolon.codegen.builder.llvm import CpuPointer
from stolon.codegen.builder.values import Index, Reg, fma, select
from stolon.codegen.cpu.epilogue import RowEpilogue
from stolon.codegen.cpu.kernel import CpuKernel
from stolon.codegen.schedule.contractions import Stencil
from stolon.core.dims import ceil_div

PIXELS = 8
WIDEST_UNROLLED = 9


def stencil(k: CpuKernel, epilogue: RowEpilogue, work: Stencil) -> None:
    data, window, combine, weights = work
    _, *spatial, channels = data.shape
    *outer, width = work.pixels
    dtype, strides, taps = data.dtype, data.access.strides, math.prod(window.sizes)
    lanes = k.target.lanes_for(dtype)
    pitch = ceil_div(channels, lanes) * lanes
    k.flops = work.flops
    neutral = arithmetic.neutral(k, combine, dtype, lanes)
    padding, results = k.scratch(dtype, lanes), k.scratch(dtype, PIXELS * pitch)
    padding.store(neutral)
    size, stride, gap, low = window.sizes[-1], window.strides[-1], window.dilations[-1], window.pads[-1][0]
    unrolled = size if size <= WIDEST_UNROLLED else 1
    cost = PIXELS * ceil_div(channels, lanes) * (taps + epilogue.work.cost + 4)

    with k.share([*outer, ceil_div(width, PIXELS)], cost) as (image, *position, run):
        left, count = k.block(run, PIXELS, width)

        def slide(channel: Index, mask: Reg | None) -> None:
            totals = [k.variable(neutral) for _ in range(PIXELS)]
            with ExitStack() as loops:
                line: list[Index] = [image]
                tap: Index = 0
                for axis, index in enumerate(position):
                    shift = loops.enter_context(k.loop(0, window.sizes[axis]))
                    padded = shift * window.dilations[axis] + index * window.strides[axis]
                    line.append(padded - k.size(window.pads[axis][0]))
                    loops.enter_context(k.when(k.within(line[-1], spatial[axis])))
                    tap = tap * window.sizes[axis] + shift
                first = loops.enter_context(k.loop(0, size)) if unrolled < size else 0
                row = k.element(data, [*line, 0, 0]) + channel
                start = k.index(left * stride + first * gap - k.size(low))
                factors = []
                if weights is not None:
                    for i in range(unrolled):
                        of_tap = k.reads(weights.buffer) + (tap * size + first + i) * k.size(channels)
                        factors.append((of_tap + channel).load(lanes, mask))
                uses = [
                    (pixel * stride + i * gap, pixel, i) for pixel in range(PIXELS) for i in range(unrolled)
                ]
                loaded: dict[int, Reg] = {}
                for column, pixel, i in sorted(uses):
                    if column not in loaded:
                        address = (row + (start + column) * k.size(strides[-2])).address
                        address = select(k.within(start + column, spatial[-1]), address, padding.address)
                        loaded[column] = CpuPointer.at(address, dtype).load(lanes, mask)
                    value, total = loaded[column], totals[pixel].get()
                    totals[pixel].set(
                        fma(value, factors[i], total) if factors else arithmetic.apply(combine, value, total)
                    )
            for pixel, variable in enumerate(totals):
                (results + k.size(pitch * pixel) + channel).store(variable.get())

        whole = channels % lanes == 0
        k.each_vector(k.size(channels), slide, lanes, whole=whole)
        first_row = k.ravel([image, *position], work.pixels) + left
        with k.loop(0, count) as pixel:
            epilogue.write(k, first_row + pixel, 0, k.size(channels), results + pixel * k.size(pitch), whole)

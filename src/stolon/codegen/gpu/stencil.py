"""Windows that treat each channel alone: depthwise convolution and pooling. A thread makes one result."""

from contextlib import ExitStack

from stolon.codegen.builder import arithmetic
from stolon.codegen.builder.pointer import register_dtype
from stolon.codegen.builder.values import Index, fma, select
from stolon.codegen.gpu.kernel import GpuKernel
from stolon.codegen.gpu.point import ThreadEpilogue
from stolon.codegen.schedule.contractions import Stencil
from stolon.core.dims import product
from stolon.core.dtypes import BOOL

WIDEST_UNROLLED = 7


def stencil(k: GpuKernel, epilogue: ThreadEpilogue, work: Stencil) -> None:
    data, window, combine, weights = work
    (_, *spatial, channels), pixels, k.flops = data.shape, work.pixels, work.flops
    dtype = register_dtype(epilogue.result.dtype)
    neutral = arithmetic.neutral(k, combine, dtype)

    with k.threads([product(pixels), channels]) as (pixel, channel):
        image, *position = k.unravel(pixel, pixels)
        point, total = k.window_origin(window, position), k.variable(neutral)
        inside = k.constant(True, BOOL)
        tap: Index = 0
        with ExitStack() as loops:
            for axis, size in enumerate(window.sizes):
                is_unrolled = axis == len(spatial) - 1 and size <= WIDEST_UNROLLED
                shift = loops.enter_context(k.loop(0, size, unroll=is_unrolled))
                point[axis], tap = shift * window.dilations[axis] + point[axis], tap * size + shift
                if window.pads[axis] != (0, 0):
                    inside = k.within(point[axis], spatial[axis]) & inside
            offset = k.offset([image, *point, channel], data.access.strides, data.access.offset)
            value = select(inside, (k.reads(data.buffer) + offset).load(mask=inside).to(dtype), neutral)
            if weights is None:
                total.set(arithmetic.apply(combine, value, total.get()))
            else:
                place = k.offset([tap, channel], weights.access.strides, weights.access.offset)
                total.set(fma(value, k.reads(weights.buffer)[place].to(dtype), total.get()))
        epilogue.write(k, pixel, channel, total.get())

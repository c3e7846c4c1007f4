"""Windows that treat each channel alone: depthwise convolution and pooling. A thread makes one result."""

import math
from contextlib import ExitStack

from stolon.codegen.builder import arithmetic
from stolon.codegen.builder.pointer import register_dtype
from stolon.codegen.builder.values import Index, fma, select
from stolon.codegen.expressions.lazy import Lazy
from stolon.codegen.gpu.epilogue import ThreadEpilogue
from stolon.codegen.gpu.kernel import GpuKernel
from stolon.codegen.gpu.matmul.matrices import window_origin
from stolon.core.dims import product
from stolon.core.dtypes import BOOL
from stolon.ir.primitives.reductions import identity
from stolon.ir.window import Window

WIDEST_UNROLLED = 7


def stencil(
    k: GpuKernel, epilogue: ThreadEpilogue, data: Lazy, window: Window, combine: str, weights: Lazy | None
) -> None:
    """`data` is [batch, *spatial, channels], and `weights` is [taps, channels]."""
    batch, *spatial, channels = data.shape
    pixels, dtype = (batch, *window.positions(tuple(spatial))), register_dtype(epilogue.result.dtype)
    k.flops = (2 if weights else 1) * product(pixels) * channels * math.prod(window.sizes)
    neutral = k.constant(identity(combine, dtype), dtype)

    with k.threads([product(pixels), channels]) as (pixel, channel):
        image, *position = k.unravel(pixel, pixels)
        point, total = window_origin(k, window, position), k.variable(neutral)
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

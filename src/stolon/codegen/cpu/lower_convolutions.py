"""Lowers convolution and pooling, and chooses the kernel for each by its shape."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from stolon.backends.cpu.target import Target
from stolon.codegen.cpu.chains.layers import BandedKernel
from stolon.codegen.cpu.lookahead import Lookahead
from stolon.codegen.cpu.matmul.matmul import matmul
from stolon.codegen.cpu.matmul.panels import Panels, cut_into_panels
from stolon.codegen.cpu.matmul.rows import Rows, products_done
from stolon.codegen.cpu.matmul.winograd import winograd
from stolon.codegen.cpu.matmul.winograd_plan import plan_winograd
from stolon.codegen.cpu.planar import PlanarConv, planar, planar_vectors
from stolon.codegen.cpu.stencil import stencil
from stolon.codegen.expressions.lazy import Lazy, typical
from stolon.codegen.expressions.terms import Literal
from stolon.codegen.formats import choose_format
from stolon.codegen.formats.arm_integers import flipped_product, gains_from_flipping
from stolon.codegen.formats.format import WeightFormat
from stolon.codegen.formats.integers import widened
from stolon.codegen.schedule import lower_maps
from stolon.codegen.schedule.contractions import (
    Stencil,
    channels_first,
    is_depthwise,
    is_one_pixel,
    stored_by_pixel,
    transposed,
    weights_by_tap,
    windowed_shape,
)
from stolon.codegen.schedule.schedule import Schedule
from stolon.core.dims import ceil_div, maximum, product
from stolon.core.dtypes import F32, I32
from stolon.ir.window import Window
from stolon.storage.pieces import is_finite

FEW_CHANNELS = 8  # fewer are read where they lie: making them contiguous would cost more than it saves
CACHED_WEIGHTS = 256 << 10  # bytes; so few need no prefetching, which leaves that to the input


def conv(schedule: Schedule, x: Lazy, weights: Lazy, *, window: Window, groups: int, target: Target) -> Lazy:
    width = window.positions(x.shape[2:])[-1]
    if x.dtype == F32 and (vectors := planar_vectors(weights.shape, window, groups, width, target)):
        return _planar(schedule, x, weights, window, groups, vectors, target)
    if gains_from_flipping(x, weights, target) and not is_depthwise(weights, groups):
        x, window = _without_padding(schedule, x, window)
        multiply = partial(conv, schedule, weights=weights, window=window, groups=groups, target=target)
        axes = range(1, len(weights.shape))
        return flipped_product(schedule, x, weights, axes, multiply, lambda y: y.transpose([1, 0, *axes[1:]]))
    by_tap = weights_by_tap(schedule, weights, groups)
    if is_depthwise(weights, groups):
        if x.dtype.itemsize == 1:
            x, by_tap = widened(schedule, x, I32), widened(schedule, by_tap, I32)
        x, private = schedule.store_for_one(x, inner=1)
        return _stencil(schedule, Stencil.depthwise(schedule, x, window, by_tap), private)
    format = choose_format(x.dtype, by_tap, target)
    if groups == 1 and (plan := plan_winograd(x.shape, weights, window, target, format.factors)):
        x, private = schedule.store_for_one(x, inner=1)
        data = stored_by_pixel(schedule, x)
        write = partial(winograd, data=data, plan=plan)
        by_patches = BandedKernel(write, data, private, window, plan.panels.nbytes, plan.lines)
        shape = windowed_shape(x, weights.shape[0], window)
        return channels_first(schedule.defer("winograd", by_patches, F32, shape))
    return _as_matmul(schedule, x, by_tap, window, format, target)


def pool(schedule: Schedule, x: Lazy, *, window: Window, combine: str) -> Lazy:
    x, private = schedule.store_for_one(x, inner=1)
    return _stencil(schedule, Stencil(stored_by_pixel(schedule, x), window, combine), private)


def matmul_kernel(
    left: Rows, right: Panels, data: Lazy, private: bool, *, grouped: bool, window: Window | None = None
) -> Callable[..., None]:
    """`left` is a view of `data`, which is as `BandedKernel` has it."""
    write = partial(matmul, left=left, right=right, grouped=grouped)
    if not right.packed or product(left.batch) != 1:
        return write
    if right.nbytes <= CACHED_WEIGHTS:
        write = partial(write, lookahead=Lookahead(data, product(left.extents), window))
    return BandedKernel(write, data, private, window, right.nbytes)


def _stencil(schedule: Schedule, work: Stencil, private: bool) -> Lazy:
    write: Callable[..., None] = partial(stencil, work=work)
    if len(work.window.sizes) == 2:
        write = BandedKernel(write, work.data, private, work.window)
    return work.deferred(schedule, write, work.data.dtype)


def _planar(
    schedule: Schedule, x: Lazy, weights: Lazy, window: Window, groups: int, vectors: int, target: Target
) -> Lazy:
    extents, run, stride = window.positions(x.shape[2:]), vectors * target.lanes, window.strides[-1]
    # The rows are so long that the last unit's vectors, too, stay inside.
    (low, _), reach = window.pads[-1], ceil_div(extents[-1], run) * run + (window.spans[-1] - 1) // stride
    length = maximum(reach, ceil_div(low + x.shape[-1], stride))
    pads = ((0, 0), (0, 0), *window.pads[:-1], (low, length * stride - low - x.shape[-1]))
    source = schedule.store(x) if schedule.awaited(x) and x.natural_order()[-1] != len(pads) - 1 else x
    padded = lower_maps.pad(schedule, source, Lazy((), Literal(F32, 0)), pads=pads, order=range(len(pads)))
    by_phase = (x.shape[0], groups, weights.shape[1], *padded.shape[2:-1], length, stride)
    split = schedule.reshape(padded, by_phase)
    by_tap = schedule.dense(weights_by_tap(schedule, weights, groups).transpose([0, 2, 1, 3]))
    work = PlanarConv(schedule.dense(transposed(split)), by_tap, window, extents, vectors)
    return schedule.defer("planar", partial(planar, work=work), F32, (x.shape[0], weights.shape[0], *extents))


def _as_matmul(
    schedule: Schedule, x: Lazy, by_tap: Lazy, window: Window, format: WeightFormat, target: Target
) -> Lazy:
    groups, _, depth, filters = by_tap.shape
    shape, by_tap = windowed_shape(x, groups * filters, window), format.right_operand(schedule, by_tap)
    by_group = (x.shape[0], groups, depth, *x.shape[2:])
    is_planar = x.shape[1] in range(FEW_CHANNELS) and not schedule.awaited(x) and x.natural_order()[-1] != 1
    if format.factors > 1:
        x, private = format.left_operand(schedule, schedule.reshape(x, by_group), 2), False
    elif is_planar:
        x, window = _without_padding(schedule, x, window)
        x, private = schedule.reshape(schedule.store(x), (*by_group[:3], *x.shape[2:])), False
    else:
        x, private = schedule.store_for_one(x, inner=1)
        x = schedule.reshape(x, by_group)
    data = x.transpose([1, 0, *range(3, len(x.shape)), 2])
    rows = Rows(data, 1, window)
    if is_one_pixel(window) and (flat := data.reshape((groups, product(data.shape[1:-1]), data.shape[-1]))):
        rows = Rows(flat, 1)
    elif window.pads[-1] == (0, 0) and (longer := _with_longer_rows(rows)):
        rows = longer
    elif set(window.pads) == {(0, 0)} and format.factors == 1 and depth in range(1, window.sizes[-1] + 1):
        rows, by_tap = _along_the_width(rows), by_tap.transpose([0, 2, 1, 3])
    is_known = by_tap.is_constant and by_tap.dtype == F32
    if is_known and products_done(window, x.shape[3:]) < 1 and is_finite(by_tap.array()):
        rows = replace(rows, skips_padding=True)
    steps = product(by_tap.shape[1:3])
    matrix = schedule.store(schedule.reshape(by_tap, (groups, steps, filters)))
    image = schedule.reshape(data.narrow(0, 0, 1), data.shape[1:])
    panels, slid = cut_into_panels(matrix, format, target, rows.run), None if is_one_pixel(window) else window
    write = matmul_kernel(rows, panels, image, private, grouped=True, window=slid)
    return channels_first(schedule.defer("conv", write, format.dtype, shape))


def _unfolded(rows: Rows) -> tuple[Lazy, Window]:
    """As [groups, batch, *spatial, taps along the width, channels], and the window that is left to slide."""
    assert rows.window is not None
    data, access, (sizes, strides, gaps, pads) = rows.data, rows.data.access, rows.window
    *outer, step, across = access.strides
    shape = (*data.shape[:-2], rows.extents[-1], sizes[-1], data.shape[-1])
    steps = (*outer, step * strides[-1] * (shape[-3] != 1), step * gaps[-1] * (sizes[-1] > 1), across)
    window = Window((*sizes[:-1], 1), (*strides[:-1], 1), (*gaps[:-1], 1), pads)
    return Lazy(shape, replace(access, strides=steps)), window


def _with_longer_rows(rows: Rows) -> Rows | None:
    """A tap costs as much as several steps. Those along the width are one, if their channels are in a row."""
    data, window = _unfolded(rows)
    merged = data.reshape((*data.shape[:-2], product(data.shape[-2:])))
    return Rows(merged, 1, window) if merged else None


def _along_the_width(rows: Rows) -> Rows:
    """With fewer channels than taps along the width, the two change places."""
    data, (sizes, strides, gaps, pads) = _unfolded(rows)
    last = len(data.shape) - 1
    slid = Window((typical(data.shape[-1]), *sizes), (1, *strides), (1, *gaps), ((0, 0), *pads))
    return Rows(data.transpose([0, 1, last, *range(2, last)]), 1, slid)


def _without_padding(schedule: Schedule, x: Lazy, window: Window) -> tuple[Lazy, Window]:
    """The kernel's row of zeros stands in only for contiguous channels, so others are padded in memory."""
    if set(window.pads) != {(0, 0)}:
        x = lower_maps.pad(schedule, x, Lazy((), Literal(x.dtype, 0)), pads=((0, 0), (0, 0), *window.pads))
    return x, window._replace(pads=((0, 0),) * len(window.pads))

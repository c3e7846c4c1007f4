"""Sampling images at places that a tensor gives: grids and regions of interest."""

from collections.abc import Sequence
from functools import partial, reduce

from stolon.core.dtypes import F64, I64, is_float
from stolon.frontend.operators.interpolation import contributions, interpolate
from stolon.frontend.registry import Context, operator
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.ir.primitive import expect
from stolon.ir.primitives.reductions import identity
from stolon.ir.reading import read_dims


@operator("GridSample", since=16)
@operator("GridSample", domain="com.microsoft")
def grid_sample(
    x: Value, grid: Value, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Value:
    mode = mode.removeprefix("bi")  # as they were called before opset 20
    borders = {"zeros": "zeros", "border": "edge", "reflection": "centres" if align_corners else "rims"}
    expect(mode in ("nearest", "linear", "cubic"), f"the mode cannot be {mode!r}")
    expect(padding_mode in borders, f"padding_mode cannot be {padding_mode!r}")
    expect(x.rank == grid.rank > 2, f"the grid {grid} does not fit {x}")
    grid = ops.with_shape(
        ops.widen(grid), (x.shape[0], *grid.shape[1:-1], x.rank - 2), "the grid does not fit"
    )
    coordinates = []
    for axis, extent in enumerate(x.shape[2:]):
        doubled = ops.select(grid, -1, x.rank - 3 - axis) + 1  # the grid lists x before y
        coordinates.append(doubled / 2 * (extent - 1) if align_corners else (doubled * extent - 1) / 2)
    planes = ops.stack(coordinates, 0)  # so that the grid's pairs are taken apart once, and not for each tap
    coordinates = [ops.select(planes, 0, axis) for axis in range(x.rank - 2)]
    images = x if mode == "nearest" else ops.widen(x) if is_float(x.dtype) else ops.cast(x, F64)
    batch = ops.iota(x.builder, x.shape[0], 0, x.rank - 1)
    y = interpolate(ops.move_axis(images, 1, -1), [batch], coordinates, mode, borders[padding_mode])
    return ops.move_axis(ops.cast(y, x.dtype), -1, 1)


@operator("AffineGrid", since=20)
def affine_grid(theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    extents = read_dims(size)[2:]
    rank = len(extents)
    expect(rank in (2, 3) and theta.rank == 3, f"needs a batch of 2-D or 3-D transforms, got {theta}")
    matrices = ops.with_shape(
        ops.widen(theta), (theta.shape[0], rank, rank + 1), "theta does not fit the size"
    )
    *columns, grid = (
        ops.reshape(column, (theta.shape[0], *(1,) * rank, rank))
        for column in ops.split(matrices, 2, [1] * (rank + 1))
    )
    for axis, (extent, column) in enumerate(zip(extents, reversed(columns), strict=True), 1):
        doubled = ops.cast(ops.iota(theta.builder, extent, axis, rank + 2), grid.dtype) * 2
        gaps = ops.maximum(theta.builder.value(extent - 1, grid.dtype), 1)
        grid = grid + column * ((doubled / gaps if align_corners else (doubled + 1) / extent) - 1)
    return ops.cast(grid, theta.dtype)


@operator("RoiAlign", since=10)
def roi_align(
    context: Context,
    x: Value,
    boxes: Value,
    batch_indices: Value,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    """Works on the axes `[boxes, bins down, bins across, samples down, samples across, channels]`."""
    expect(
        x.rank == 4 and batch_indices.rank == 1,
        f"needs images and a list of indices, got {x} and {batch_indices}",
    )
    expect(mode.lower() in ("avg", "max"), f"the mode cannot be {mode!r}")
    builder, centred = context.builder, context.opset >= 16 and coordinate_transformation_mode == "half_pixel"
    boxes = ops.with_shape(ops.widen(boxes), (batch_indices.shape[0], 4), "each index needs a box")
    boxes = boxes * spatial_scale - (0.5 if centred else 0)
    left, top, right, bottom = (ops.unsqueeze(side, 2, 3, 4) for side in ops.split(boxes, 1, [1] * 4))

    starts, bins = [top, left], (output_height, output_width)
    spans = [end - start for start, end in zip(starts, (bottom, right), strict=True)]
    widths = [(span if centred else ops.maximum(span, 1)) / n for span, n in zip(spans, bins, strict=True)]
    which = ops.unsqueeze(_image_index(batch_indices, x), 1, 2, 3, 4)
    if sampling_ratio > 0:
        samples = [builder.value(sampling_ratio, boxes.dtype)] * 2
        numbers = [ops.iota(builder, sampling_ratio, axis, 5) for axis in (3, 4)]
        count = samples[0] * samples[1]
    else:  # a box takes as many samples as suit its size, so the first axis lists the samples of all boxes
        samples = [ops.maximum(ops.apply("ceil", width), 0) for width in widths]
        count, (owners, *numbers) = samples[0] * samples[1], _listed(*samples)
        starts, widths, samples, (which,) = (
            [ops.gather(x, owners) for x in group] for group in (starts, widths, samples, [which])
        )

    coordinates, inside = [], builder.constant(True)
    for axis, extent in enumerate(x.shape[2:]):
        bin_, width = ops.cast(ops.iota(builder, bins[axis], axis + 1, 5), boxes.dtype), widths[axis]
        place = (
            starts[axis] + bin_ * width + (ops.cast(numbers[axis], boxes.dtype) + 0.5) * width / samples[axis]
        )
        coordinates.append(ops.clip(place, 0, extent - 1))
        inside = inside & (place >= -1) & (place <= extent)

    # ONNX's test data takes the largest weighted corner, not the largest interpolated value.
    combine, count = "add" if mode.lower() == "avg" else "max", ops.unsqueeze(count, -1)
    corners = contributions(ops.move_axis(ops.widen(x), 1, -1), [which], coordinates, "linear", "edge")
    values = ops.where(ops.unsqueeze(inside, -1), reduce(partial(ops.apply, combine), corners), 0)
    if sampling_ratio > 0:
        y = ops.reduce(values, combine, (3, 4))
    else:
        empty = ops.full(
            builder, (boxes.shape[0], *values.shape[1:]), identity(combine, values.dtype), values.dtype
        )
        y = ops.scatter(empty, values, owners, combine=combine)
    y = y / ops.maximum(count, 1) if combine == "add" else ops.where(count > 0, y, 0)
    return ops.move_axis(ops.cast(ops.squeeze(y, 3, 4), x.dtype), -1, 1)


def _listed(down: Value, across: Value) -> list[Value]:
    """From the samples that each box takes in a bin, each sample's box and its numbers down and across."""
    builder = down.builder
    down, across = (ops.cast(ops.squeeze(n, 1, 2, 3, 4), I64) for n in (down, across))
    counts = ops.cast(ops.cast(down, F64) * ops.cast(across, F64), I64)
    (total,) = read_dims(ops.cast(ops.reduce(ops.cast(counts, F64), "add", [0]), I64))  # which cannot wrap
    ends = ops.cumulate(counts, "add", 0)
    marks = ops.scatter(
        ops.full(builder, [total + 1], 0, I64), ops.full(builder, ends.shape, 1, I64), ends, combine="add"
    )
    owners = ops.narrow(ops.cumulate(marks, "add", 0), 0, 0, total)
    number, across = ops.iota(builder, total) - ops.gather(ends - counts, owners), ops.gather(across, owners)
    return [owners, *(ops.unsqueeze(ops.apply(op, number, across), 1, 2, 3, 4) for op in ("div", "rem"))]


@operator("MaxRoiPool")
def max_roi_pool(
    x: Value, regions: Value, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Value:
    """Works on the axes `[regions, bins down, bins across, pixels down, pixels across, channels]`."""
    expect(x.rank == 4 and regions.rank == 2, f"needs images and a list of regions, got {x} and {regions}")
    expect(len(pooled_shape) == 2 and min(pooled_shape) > 0, "pooled_shape must be two positive sizes")
    regions = ops.with_shape(ops.widen(regions), (regions.shape[0], 5), "a region is an index and a box")
    which, *box = (ops.unsqueeze(column, 2, 3, 4) for column in ops.split(regions, 1, [1] * 5))
    left, top, right, bottom = (_round_half_away(side * spatial_scale) for side in box)

    builder, pixels, filled = x.builder, [], x.builder.constant(True)
    for axis, start, end in ((1, top, bottom), (2, left, right)):
        bins, extent = pooled_shape[axis - 1], x.shape[axis + 1]
        width = ops.maximum(end - start + 1, 1) / bins
        bin_ = ops.cast(ops.iota(builder, bins, axis, 5), width.dtype)
        first, stop = (
            ops.cast(ops.clip(ops.apply(rounding, edge * width) + start, 0, extent), I64)
            for rounding, edge in (("floor", bin_), ("ceil", bin_ + 1))
        )
        longest = ops.reduce(stop - first, "max", range(5), keepdims=False)
        (most,) = read_dims(ops.unsqueeze(ops.maximum(longest, 1), 0))
        # A shorter bin repeats its last pixel, which leaves the maximum as it is.
        pixels.append(ops.maximum(ops.minimum(first + ops.iota(builder, most, axis + 2, 5), stop - 1), 0))
        filled = filled & (first < stop)

    covered = ops.gather(ops.move_axis(x, 1, -1), _image_index(which, x), *pixels)
    y = ops.where(ops.unsqueeze(filled, -1), ops.reduce(covered, "max", (3, 4)), 0)
    return ops.move_axis(ops.squeeze(y, 3, 4), -1, 1)


def _image_index(index: Value, images: Value) -> Value:
    """A gather would wrap a negative one, so that becomes one which it reports."""
    return ops.cast(ops.where(index < 0, images.shape[0], index), I64)


def _round_half_away(x: Value) -> Value:
    return ops.where(x < 0, ops.apply("ceil", x - 0.5), ops.apply("floor", x + 0.5))

"""The largest value in each bin of a region of interest."""

from collections.abc import Sequence

from stolon.core.dtypes import I64
from stolon.frontend.registry import operator
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.ir.primitive import expect
from stolon.ir.reading import read_dims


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

    image = ops.where(which < 0, x.shape[0], which)  # a gather reports this, but would wrap a negative one
    covered = ops.gather(ops.move_axis(x, 1, -1), ops.cast(image, I64), *pixels)
    y = ops.where(ops.unsqueeze(filled, -1), ops.reduce(covered, "max", (3, 4)), 0)
    return ops.move_axis(ops.squeeze(y, 3, 4), -1, 1)


def _round_half_away(x: Value) -> Value:
    return ops.where(x < 0, ops.apply("ceil", x - 0.5), ops.apply("floor", x + 0.5))

"""Resize and Upsample."""

from collections.abc import Mapping, Sequence
from functools import reduce

from stolon.core import dims
from stolon.core.dims import Dim, ceil_div
from stolon.core.dtypes import F32, F64, is_float
from stolon.frontend.operators.interpolation import REACH, along, clamped_index, filter_weight, picked
from stolon.frontend.operators.resize_axes import ResizeAxis, by_scales, by_sizes, cropped
from stolon.frontend.registry import operator
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.ir.primitive import Mismatch, expect

# The ways of choosing the nearest pixel that, when enlarging by a whole factor, just repeat each one.
_REPEATING = {("asymmetric", "floor"), ("tf_half_pixel_for_nn", "floor")} | {
    (transform, rounding)
    for transform in ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
    for rounding in ("round_prefer_floor", "round_prefer_ceil")
}


@operator("Upsample", since=7)
def upsample_by_attribute(x: Value, *, scales: Sequence[float], mode: str = "nearest") -> Value:
    return upsample(x, x.builder.constant(scales, F32), mode=mode)


@operator("Upsample", since=9)
@operator("Resize", since=10)
def upsample(x: Value, scales: Value, *, mode: str = "nearest") -> Value:
    if mode != "nearest":
        mode = mode.removeprefix("bi")
        return resize(x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric")
    indices = {}
    for axis, scaling in by_scales(x, range(x.rank), scales).items():
        if not scaling.is_identity:
            enlarges = x.builder.assume.at_most(scaling.denominator, scaling.numerator)
            indices[axis] = _nearest(scaling, "asymmetric", "floor" if enlarges else "ceil")
    return picked(x, indices)


@operator("Resize", since=11)
def resize(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    expect(mode == "nearest" or mode in REACH, f"the mode cannot be {mode!r}")
    transform, axes = coordinate_transformation_mode, [ops.axis_of(i, x.rank) for i in axes or range(x.rank)]
    expect(len(set(axes)) == len(axes), f"the axes {axes} repeat")
    # Opset 11 cannot leave an input out, so there an empty one stands for an absent one.
    scales, sizes = (
        None if v is None or x.builder.assume.equal(dims.product(v.shape), 0) else v for v in (scales, sizes)
    )
    if scales is not None and sizes is None:
        scalings = by_scales(x, axes, scales)
    elif sizes is not None and scales is None:
        scalings = by_sizes(x, axes, sizes, keep_aspect_ratio_policy)
    else:
        raise Mismatch("needs either scales or sizes")
    if transform == "tf_crop_and_resize" and roi is not None:
        scalings = cropped(scalings, roi)
    scalings = {axis: scaling for axis, scaling in scalings.items() if not scaling.is_identity}

    if mode == "nearest":
        indices = {axis: _nearest(scaling, transform, nearest_mode) for axis, scaling in scalings.items()}
        y = picked(x, indices)
    else:
        y = ops.widen(x) if is_float(x.dtype) else ops.cast(x, F32 if x.dtype.itemsize <= 2 else F64)
        for axis, scaling in _in_order(scalings):
            y = _filtered(y, axis, scaling, transform, mode, cubic_coeff_a, antialias, exclude_outside)
        y = ops.cast(y if is_float(x.dtype) else ops.apply("round", y), x.dtype)
    if transform == "tf_crop_and_resize":
        for axis, scaling in scalings.items():
            places = along(scaling.exact_coordinates(transform), axis, x.rank)
            y = ops.where((places < 0) | (places > scaling.extent - 1), extrapolation_value, y)
    return y


def _in_order(scalings: Mapping[int, ResizeAxis]) -> list[tuple[int, ResizeAxis]]:
    """The last axis takes gathers, so it is resampled while the image is smallest."""
    enlarges = all(
        isinstance(x.numerator, dims.Expr) or dims.bounds(x.numerator - x.denominator)[0] >= 0
        for x in scalings.values()
    )
    return sorted(scalings.items(), key=lambda item: -item[0] if enlarges else item[0])


def _nearest(scaling: ResizeAxis, transform: str, rounding: str) -> Value:
    factor = dims.exact_quotient(scaling.numerator, scaling.denominator)
    if isinstance(factor, int) and (transform, rounding) in _REPEATING:
        return ops.iota(scaling.builder, scaling.size) / factor
    places = scaling.exact_coordinates(transform)
    match rounding:
        case "floor" | "ceil":
            pixels = ops.apply(rounding, places)
        case "round_prefer_floor":
            pixels = ops.apply("ceil", places - 0.5)
        case "round_prefer_ceil":
            pixels = ops.apply("floor", places + 0.5)
        case _:
            raise Mismatch(f"nearest_mode cannot be {rounding!r}")
    return clamped_index(pixels, scaling.extent)


def _filtered(
    x: Value,
    axis: int,
    scaling: ResizeAxis,
    transform: str,
    mode: str,
    sharpness: float,
    antialias: int,
    exclude_outside: int,
) -> Value:
    """`x`, resampled along one axis."""
    places = scaling.coordinates(transform, x.dtype)
    # Against aliasing, a filter is widened by as much as the image shrinks.
    reach: Dim = REACH[mode]
    if antialias:
        reach = dims.maximum(ceil_div(reach * scaling.denominator, dims.maximum(scaling.numerator, 1)), reach)
    steps = ops.cast(ops.iota(x.builder, 2 * reach, 0, 2) + 1 - reach, x.dtype)
    pixels = ops.apply("floor", places) + steps
    distances = (pixels - places) * ops.minimum(scaling.scale(x.dtype), 1) if antialias else pixels - places
    weights = filter_weight(ops.minimum(abs(distances), REACH[mode]), mode, sharpness)
    if exclude_outside:
        weights = ops.where((pixels >= 0) & (pixels < scaling.extent), weights, 0)
    if exclude_outside or antialias:
        total = ops.reduce(weights, "add", [0])
        weights = weights / ops.where(ops.equal(total, 0), 1, total)
    indices = clamped_index(pixels, scaling.extent)
    weights = ops.unsqueeze(weights, *range(2, 1 + x.rank - axis))
    if antialias:
        return ops.reduce(ops.gather(x, indices, axis=axis) * weights, "add", [axis], keepdims=False)
    # So few taps are best spelled out, which leaves the step elementwise and free to fuse.
    taps = ([ops.select(v, 0, tap) for v in (indices, weights)] for tap in range(2 * REACH[mode]))
    return reduce(Value.__add__, (ops.gather(x, index, axis=axis) * weight for index, weight in taps))

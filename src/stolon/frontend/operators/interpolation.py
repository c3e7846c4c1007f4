"""Reading an image between its pixels. The centre of pixel i lies at the coordinate i."""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from itertools import product
from typing import NamedTuple

from stolon.core.dims import Dim
from stolon.core.dtypes import I64
from stolon.ir import ops
from stolon.ir.graph import Operand, Value
from stolon.ir.primitive import expect

REACH = {"linear": 1, "cubic": 2}  # the distance from which a filter's weight is zero
MOST_TAPS = 4096  # for one result; each is a gather of its own


def filter_weight(d: Value, mode: str, sharpness: float = -0.75) -> Value:
    """The triangle filter, or Keys' cubic with the slope `sharpness` at 1. `d` is a distance within reach."""
    if mode == "linear":
        return 1 - d
    near = (d - 1) * ((d * (sharpness + 2) - 1) * d - 1)
    return ops.where(d <= 1, near, (d - 1) * (d - 2) * (d - 2) * sharpness)


def clamped_index(pixel: Value, extent: Dim) -> Value:
    return ops.clip(ops.cast(pixel, I64), 0, extent - 1)


def reflected(coordinate: Value, low: float, high: Operand) -> Value:
    """Where `coordinate` lands between mirrors at `low` and `high`."""
    width = coordinate.builder.value(high, coordinate.dtype) - low
    travelled = ops.apply("rem", abs(coordinate - low), width * 2)
    return ops.where(width > 0, ops.minimum(travelled, width * 2 - travelled), 0) + low


def interpolate(
    images: Value, which: Sequence[Value], coordinates: Sequence[Value], mode: str, border: str
) -> Value:
    """`images[*which, *coordinates]`, where `images` has its channels last and the coordinates are floats.

    `mode` is nearest, linear or cubic. Past the edge, `border` gives "zeros", repeats the "edge", or
    reflects in a mirror that stands at the outer pixels' "centres" or "rims".
    """
    return reduce(Value.__add__, contributions(images, which, coordinates, mode, border))


def contributions(
    images: Value, which: Sequence[Value], coordinates: Sequence[Value], mode: str, border: str
) -> Iterator[Value]:
    """The weighted pixels that `interpolate` adds up."""
    count = 1 if mode == "nearest" else (2 * REACH[mode]) ** len(coordinates)
    expect(count <= MOST_TAPS, f"{len(coordinates)} axes are too many for {mode} interpolation")
    axes = zip(coordinates, images.shape[len(which) : -1], strict=True)
    for taps in product(*(_taps(coordinate, extent, mode, border) for coordinate, extent in axes)):
        pixels = ops.gather(images, *which, *(tap.pixel for tap in taps))
        if border == "zeros":
            inside = reduce(Value.__and__, (tap.inside for tap in taps))
            pixels = ops.where(ops.unsqueeze(inside, -1), pixels, images.builder.value(0, images.dtype))
        if mode != "nearest":
            weight = reduce(Value.__mul__, (tap.weight for tap in taps))
            pixels = pixels * ops.unsqueeze(ops.cast(weight, images.dtype), -1)
        yield pixels


class _Tap(NamedTuple):
    pixel: Value
    inside: Value
    weight: Value


def _taps(coordinate: Value, extent: Dim, mode: str, border: str) -> list[_Tap]:
    last = coordinate.builder.value(extent - 1, coordinate.dtype)

    def tap(pixel: Value, weight: Value) -> _Tap:
        if border in ("centres", "rims"):
            margin = 0.5 if border == "rims" else 0
            pixel = reflected(pixel, -margin, last + margin)
        return _Tap(clamped_index(pixel, extent), (pixel >= 0) & (pixel <= last), weight)

    if mode == "nearest":
        return [tap(ops.apply("round", coordinate), coordinate.builder.value(1, coordinate.dtype))]
    below = ops.apply("floor", coordinate)
    # Each tap's side is known. `abs` would have no slope on a pixel's centre, where learnt offsets start.
    fraction, steps = coordinate - below, range(1 - REACH[mode], 1 + REACH[mode])
    distances = {step: step - fraction if step > 0 else fraction - step for step in steps}
    return [tap(below + step, filter_weight(d, mode)) for step, d in distances.items()]


def picked(x: Value, indices: Mapping[int, Value]) -> Value:
    """One gather, with a vector of indices for each axis from the first indexed one to the last."""
    if not indices:
        return x
    axes = range(min(indices), max(indices) + 1)
    vectors = [indices[axis] if axis in indices else ops.iota(x.builder, x.shape[axis]) for axis in axes]
    return ops.gather(x, *(along(vector, i, len(axes)) for i, vector in enumerate(vectors)), axis=axes[0])


def along(vector: Value, axis: int, rank: int) -> Value:
    return ops.unsqueeze(vector, *(other for other in range(rank) if other != axis))

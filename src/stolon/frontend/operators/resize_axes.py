"""The geometry of a resize: how long each axis becomes, and where its new pixels lie among the old."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from stolon.core.dims import Dim
from stolon.core.dtypes import F32, F64, I64, DType, is_float
from stolon.core.limits import MOST_AXES
from stolon.ir import ops
from stolon.ir.graph import Builder, Value
from stolon.ir.primitive import Mismatch, expect
from stolon.ir.reading import read_array, read_dims

LARGEST_DENOMINATOR = 256  # of a scale whose product with a size is taken to need no rounding
LONGEST_SIDE = 4096  # of the ratios of sizes that a float32 scale is taken to stand for


@dataclass(frozen=True)
class ResizeAxis:
    """One axis, from `extent` pixels to `size`. The scale is a ratio of its own, as `size` is rounded."""

    builder: Builder
    extent: Dim
    size: Dim
    numerator: Dim
    denominator: Dim
    crop: tuple[Value, Value] | None = None  # the start and the end, as fractions of the axis
    computed: Value | None = None  # the scale, if only a run knows it. The ratio is then a lower bound

    @property
    def is_identity(self) -> bool:
        return self.numerator == self.denominator and self.crop is None

    def scale(self, dtype: DType) -> Value:
        if self.computed is not None:
            return ops.cast(self.computed, dtype)
        return self.builder.value(self.numerator, dtype) / self.denominator

    def coordinates(self, transform: str, dtype: DType) -> Value:
        extent, size = (self.builder.value(length, dtype) for length in (self.extent, self.size))
        new, scale = ops.cast(ops.iota(self.builder, self.size), dtype), self.scale(dtype)
        match transform:
            case "asymmetric":
                return new / scale
            case "half_pixel":
                return (new + 0.5) / scale - 0.5
            case "half_pixel_symmetric":
                return extent / 2 * (1 - size / (scale * extent)) + (new + 0.5) / scale - 0.5
            case "pytorch_half_pixel":
                return ops.where(size > 1, (new + 0.5) / scale - 0.5, 0)
            case "tf_half_pixel_for_nn":
                return (new + 0.5) / scale
            case "align_corners":
                return new * (extent - 1) / ops.maximum(size - 1, 1)
            case "tf_crop_and_resize":
                start, end = (self.builder.value(side, F32) for side in self.crop or (0, 1))
                start, end = ops.cast(start, dtype), ops.cast(end, dtype)
                spread = start * (extent - 1) + new * (end - start) * (extent - 1) / (size - 1)
                return ops.where(size > 1, spread, (start + end) * 0.5 * (extent - 1))
        raise Mismatch(f"coordinate_transformation_mode cannot be {transform!r}")

    def exact_coordinates(self, transform: str) -> Value:
        """Those that miss a pixel's centre or border only through rounding are put on it."""
        places = self.coordinates(transform, F64)
        # A ratio has only the error of this arithmetic. A computed scale or a crop came rounded to float32.
        error = 2**-49 if self.computed is None and self.crop is None else 2**-24
        margin = self.builder.value(self.extent, F64) * error
        tie = ops.apply("round", places * 2) * 0.5
        return ops.where(abs(places - tie) <= margin, tie, places)


def by_scales(x: Value, axes: Sequence[int], scales: Value) -> dict[int, ResizeAxis]:
    expect(is_float(scales.dtype), f"the scales must be floats, got {scales}")
    factors = _factors(scales)
    expect(len(factors) == len(axes), f"needs {len(axes)} scales, got {len(factors)}")
    scalings = {}
    for axis, factor in zip(axes, factors, strict=True):
        if isinstance(factor, Value):
            (size,) = read_dims(ops.cast(x.builder.value(x.shape[axis], F32) * factor, I64))
            scalings[axis] = ResizeAxis(x.builder, x.shape[axis], size, size, x.shape[axis], computed=factor)
            continue
        expect(2**-32 < factor < 2**32, f"the scales {factors} are out of range")
        extent, (numerator, denominator) = x.shape[axis], factor.as_integer_ratio()
        if denominator <= LARGEST_DENOMINATOR:
            size = extent * numerator // denominator
        else:  # 0.7 is stored as a little less, yet in float32 it takes 10 pixels to 7
            (size,) = read_dims(ops.cast(x.builder.value(extent, F32) * factor, I64))
        scalings[axis] = ResizeAxis(x.builder, extent, size, *_meant(factor).as_integer_ratio())
    return scalings


def _meant(scale: float) -> Fraction:
    """The ratio that a float32 stands for, such as 3/5 for 0.6000000238."""
    ratio = Fraction(scale).limit_denominator(LONGEST_SIDE)
    return ratio if float(F32.type(ratio)) == scale else Fraction(scale)


def _factors(scales: Value) -> list[float | Value]:
    """Before opset 11, exporters resize to a size by joining ones to ratios that vary with the input."""
    if scales.op != "concat" or scales.rank != 1 or scales.dtype != F32:
        return list(read_array(scales).ravel().tolist())
    factors: list[float | Value] = []
    for part in scales.node.inputs:
        if part.array is not None:
            factors += part.array.tolist()
        else:
            count = part.builder.assume.concrete(part.shape[0])
            expect(count <= MOST_AXES, f"{part} has more scales than a tensor has axes")
            factors += [ops.reshape(ops.narrow(part, 0, i, 1), ()) for i in range(count)]
    return factors


def by_sizes(x: Value, axes: Sequence[int], sizes: Value, policy: str) -> dict[int, ResizeAxis]:
    expect(
        policy in ("stretch", "not_larger", "not_smaller"), f"keep_aspect_ratio_policy cannot be {policy!r}"
    )
    assume, wanted = x.builder.assume, read_dims(sizes)
    expect(len(wanted) == len(axes), f"needs {len(axes)} sizes, got {len(wanted)}")
    scalings = {}
    for axis, size in zip(axes, wanted, strict=True):
        extent = x.shape[axis]
        # The batch and the channels nearly always stay as they are, and knowing it spares their gathers.
        new = extent if axis < min(2, x.rank - 2) and assume.equal(size, extent, likely=True) else size
        scalings[axis] = ResizeAxis(x.builder, extent, new, new, extent)
    if policy == "stretch":
        return scalings

    lead, *others = scalings.values()
    for other in others:
        if assume.at_most(other.size * lead.extent, lead.size * other.extent) == (policy == "not_larger"):
            lead = other

    def in_proportion(extent: Dim) -> ResizeAxis:
        rounded = (2 * extent * lead.size + lead.extent) // (2 * lead.extent)
        return lead if extent == lead.extent else replace(lead, extent=extent, size=rounded)

    return {axis: in_proportion(scaling.extent) for axis, scaling in scalings.items()}


def cropped(scalings: Mapping[int, ResizeAxis], roi: Value) -> dict[int, ResizeAxis]:
    """`roi` lists all the starts and then all the ends. It stays a tensor, so one program serves all."""
    count = len(scalings)
    sides = ops.split(ops.with_shape(roi, [2 * count], "roi does not fit the axes"), 0, [1] * 2 * count)
    result = {}
    for (axis, scaling), start, end in zip(scalings.items(), sides[:count], sides[count:], strict=True):
        whole = start.array == 0 and end.array == 1  # None equals neither
        result[axis] = scaling if whole else replace(scaling, crop=(start, end))
    return result

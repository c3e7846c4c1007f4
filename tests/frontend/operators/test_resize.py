import math
from fractions import Fraction

import numpy as np
import pytest

import stolon
from stolon.core.errors import ModelError
from stolon.frontend.lowering import lower
from stolon.frontend.model_file import ModelFile
from stolon.storage.source import Source
from tests.helpers.models import run_interpreter
from tests.helpers.sketches import assert_agrees, assert_gives, noise, outputs, sketch
from tests.helpers.sweeps import Draw, attributes

f32, i64 = np.float32, np.int64
TRANSFORMS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]


@pytest.mark.sweep
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_modes(run, mode, transform):
    draw = Draw(mode + transform)
    antialias = int(mode != "nearest" and draw.random() < 0.4)
    options = attributes(
        mode=mode,
        coordinate_transformation_mode=transform,
        nearest_mode=draw.choice(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]),
        antialias=antialias,
        exclude_outside=draw.randint(0, int(antialias or mode == "cubic")),
    )
    nodes = f'y = Resize{options}(x, "", scales) y1 = Resize{options}(x, "", "", sizes)'
    x = draw.floats(1, 2, *draw.ints(2, 4, 11))
    scales, sizes = f32([1, 1, *draw.sample([0.5, 0.6, 1.5, 2, 3], 2)]), i64([1, 2, *draw.ints(2, 1, 16)])
    assert_agrees(run, nodes, {"x": x}, 19, scales=scales, sizes=sizes)


HALF = Fraction(1, 2)
ROUNDINGS = {
    "floor": math.floor,
    "ceil": math.ceil,
    "round_prefer_floor": lambda place: math.ceil(place - HALF),
    "round_prefer_ceil": lambda place: math.floor(place + HALF),
}


def nearest_pixels(transform, rounding, extent, size, scale):
    """The standard's formulas, in exact arithmetic."""

    def place(i):
        centred = (i + HALF) / scale - HALF
        return {
            "asymmetric": i / scale,
            "half_pixel": centred,
            "half_pixel_symmetric": centred + (extent - size / scale) / 2,
            "pytorch_half_pixel": centred if size > 1 else 0,
            "tf_half_pixel_for_nn": centred + HALF,
            "align_corners": Fraction(i * (extent - 1), max(size - 1, 1)),
        }[transform]

    return [min(max(ROUNDINGS[rounding](place(i)), 0), extent - 1) for i in range(size)]


@pytest.mark.sweep
@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("transform", [*TRANSFORMS, "tf_half_pixel_for_nn"])
def test_ties_between_nearest_pixels_are_exact(transform, rounding):
    """By sizes, by scales that only a run knows, and by constant ones."""
    resize = "Resize" + attributes(coordinate_transformation_mode=transform, nearest_mode=rounding)
    nodes = f"""length = Shape(like) sizes = Concat<axis=0>(row, length) y = {resize}(x, "", "", sizes)
        ratio = Reshape(given, row) scales = Concat<axis=0>(one, ratio) y1 = {resize}(x, "", scales)"""
    pairs = [(20, 6), (14, 8), (14, 38), (7, 19), (10, 6), (36, 21), (38, 12), (28, 8), (30, 9), (3, 1)]
    feeds = {"x": f32([[0]]), "like": f32([0]), "given": np.array(1, f32)}
    with stolon.load(sketch(nodes, feeds, 19, row=[1], one=f32([1]))) as model:
        for extent, size in pairs:
            x, scale = np.arange(extent, dtype=f32)[None], Fraction(size, extent)
            by_sizes, by_computed = model.run(
                {"x": x, "like": np.zeros(size, f32), "given": f32(scale)}
            ).values()
            (by_constant,) = outputs(
                run_interpreter, f'y = {resize}(x, "", k)', {"x": x}, 19, k=f32([1, scale])
            )
            for (y,) in (by_sizes, by_computed, by_constant):
                assert y.tolist() == nearest_pixels(transform, rounding, extent, len(y), scale), (
                    extent,
                    size,
                )


def test_a_near_tie_on_a_long_axis_is_no_tie(run):
    extent, size = 10007, 9973
    expected = f32(nearest_pixels("half_pixel", "round_prefer_ceil", extent, size, Fraction(size, extent)))
    nodes = 'y = Resize<nearest_mode="round_prefer_ceil">(x, "", "", sizes)'
    assert_gives(run, nodes, {"x": np.arange(extent, dtype=f32)}, expected, sizes=[size])


@pytest.mark.parametrize(("op", "opset"), [("Upsample", 9), ("Resize", 10)])
def test_ties_before_opset_11(run, op, opset):
    expected = f32(nearest_pixels("asymmetric", "floor", 14, 46, Fraction(46, 14)))
    feeds = {"x": np.arange(14, dtype=f32)}
    assert_gives(run, f"y = {op}(x, scales)", feeds, expected, opset, scales=f32([46 / 14]))


@pytest.mark.parametrize(("start", "extent", "size"), [(1, 4, 4), (3, 11, 8), (7, 11, 4), (1, 31, 10)])
def test_a_crop_keeps_its_ties_and_its_last_pixel(run, start, extent, size):
    options = attributes(
        coordinate_transformation_mode="tf_crop_and_resize", nearest_mode="floor", extrapolation_value=-1.0
    )
    first = Fraction(start, 10)
    expected = f32([(first + (1 - first) * i / (size - 1)) * (extent - 1) // 1 for i in range(size)])
    feeds = {"x": np.arange(extent, dtype=f32), "roi": f32([first, 1])}
    assert_gives(run, f'y = Resize{options}(x, roi, "", sizes)', feeds, expected, sizes=[size])


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(("op", "opset", "scale"), [("Upsample", 9, 1.5), ("Resize", 10, 0.7)])
def test_before_opset_11(run, op, opset, scale, mode):
    feeds = {"x": noise(1, 2, 10, 3), "scales": f32([1, 1, scale, 3])}
    assert_agrees(run, f'y = {op}<mode="{mode}">(x, scales)', feeds, opset)


def test_opset_11_leaves_an_input_out_by_emptying_it(run):
    nodes = 'y = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn">(x, none, none, sizes)'
    assert_agrees(run, nodes, {"x": noise(1, 2, 3, 4)}, 11, none=f32([]), sizes=i64([1, 2, 5, 7]))


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
@pytest.mark.parametrize("shape", [(5, 8), (8, 5)])
def test_keeping_the_aspect_ratio(run, policy, shape):
    options = attributes(mode="linear", axes=[2, 3], keep_aspect_ratio_policy=policy)
    assert_agrees(
        run, f'y = Resize{options}(x, "", "", sizes)', {"x": noise(1, 2, *shape)}, sizes=i64([6, 6])
    )


def test_a_crop_applies_even_at_scale_one(run):
    options = attributes(
        mode="linear", coordinate_transformation_mode="tf_crop_and_resize", extrapolation_value=-1.0
    )
    feeds = {"x": f32([0, 2, 6]), "roi": f32([0.75, 1.25])}
    assert_gives(run, f"y = Resize{options}(x, roi, scales)", feeds, f32([4, 6, -1]), scales=f32([1]))


def test_channels_last_to_the_shape_of_another_image(run):
    nodes = 'sizes = Shape(other) y = Resize<mode="linear">(x, "", "", sizes)'
    assert_agrees(run, nodes, {"x": noise(1, 3, 4, 2), "other": noise(1, 6, 5, 2)})


def test_doubling_is_one_gather_for_every_size():
    model = sketch('y = Resize(x, "", scales)', {"x": noise(1, 2, 3, 4)}, scales=f32([1, 1, 2, 2]))
    file = ModelFile(Source(model.SerializeToString()))
    graph = lower(file, file.signature().inputs)
    (x,), (y,) = graph.inputs, graph.outputs
    assert (y.op, y.node.inputs[0]) == ("gather", x)
    assert y.shape == (*x.shape[:2], 2 * x.shape[2], 2 * x.shape[3])
    assert graph.guards == {"": []}


@pytest.mark.parametrize("scales", [[0], [-1], [np.nan], [2, 2]])
def test_bad_scales(run, scales):
    with pytest.raises(ModelError, match="scales"):
        outputs(run, 'y = Resize(x, "", scales)', {"x": noise(3)}, scales=f32(scales))


def test_antialiasing_to_nothing(run):
    nodes = 'y = Resize<mode="linear", antialias=1>(x, "", "", sizes)'
    assert_gives(run, nodes, {"x": noise(4, 4)}, np.empty((0, 3), np.float32), sizes=[0, 3])

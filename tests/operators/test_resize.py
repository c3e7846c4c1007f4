import numpy as np
import pytest
from sketches import assert_agrees, assert_gives, noise, outputs, sketch
from sweeps import Draw, attributes

from stolon.core.errors import ModelError
from stolon.core.source import Source
from stolon.frontend.lowering import lower
from stolon.frontend.model_file import ModelFile

f32, i64 = np.float32, np.int64
TRANSFORMS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]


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

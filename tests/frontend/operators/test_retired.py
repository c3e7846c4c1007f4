"""Operators that left the standard, against ONNX Runtime."""

import numpy as np
import pytest

import stolon
from tests.helpers.models import assert_close, run_onnxruntime
from tests.helpers.sketches import SPECIAL, assert_agrees, assert_gives, noise, outputs, sketch

BOUNDS = {"starts": np.int32([1, -3]), "ends": np.int32([100, -1]), "axes": np.int32([3, 2])}


@pytest.mark.parametrize("opset", [7, 9])
def test_each(run, opset):
    nodes = """
        y = ImageScaler<scale=0.5, bias=[1.0, 2.0, -3.0]>(x)
        y1 = Affine<alpha=0.3, beta=-2.0>(x)
        y2 = Affine(x)
        y3 = Scale<scale=-1.5>(x)
        y4 = ScaledTanh<alpha=2.0, beta=0.4>(x)
        y5 = ParametricSoftplus<alpha=0.5, beta=3.0>(x)
        y6 = ThresholdedRelu<alpha=0.3>(x)
        y7 = Crop<border=[1, 2, 3, 0]>(x)
        y8 = Crop<border=[2, 1, 0, 0], scale=[2, 3]>(x)
        y9 = DynamicSlice(x, starts, ends, axes)"""
    assert_agrees(run, nodes, {"x": noise(2, 3, 5, 7), **BOUNDS}, opset)


def test_half_floats_are_carried(run):
    nodes = """big = ImageScaler<scale=1024.0, bias=[0.0, 1024.0]>(x) t = Crop<border=[1, 0, 0, 0]>(big)
        y = Affine<alpha=0.0009765625>(t)"""
    x = np.float16([100, 200, 300, 400]).reshape(1, 2, 1, 2)
    assert_gives(run, nodes, {"x": x}, np.float16([200, 401]).reshape(1, 2, 1, 1), 8)


def test_a_slice_of_the_leading_axes(run):
    assert_agrees(run, "y = DynamicSlice(x, starts, ends)", {"x": noise(4, 5, 2)}, 9, **BOUNDS)


def test_softplus_does_not_overflow(run):
    model = sketch("y = ParametricSoftplus<alpha=2.0, beta=3.0>(x)", {"x": SPECIAL}, 8)
    assert_close(run(model, {"x": SPECIAL}), run_onnxruntime(model, {"x": SPECIAL}))


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ("y = ImageScaler<bias=[1.0]>(x)", "each channel needs a bias"),
        ("y = Crop<border=[1, 1]>(x)", "border"),
        ("y = Crop<border=[0, 3, 0, 3]>(x)", "negative"),
        ("y = Crop<border=[1, 1, 0, 0], scale=[5, 2]>(x)", "ends after"),
    ],
)
def test_bad_attributes(run, nodes, cause):
    with pytest.raises((stolon.ModelError, stolon.InputError), match=cause):
        outputs(run, nodes, {"x": noise(2, 3, 5, 7)}, 8)

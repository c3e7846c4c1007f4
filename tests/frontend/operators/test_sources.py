import numpy as np
import onnx
import pytest

from stolon.core.errors import InputError
from tests.helpers.sketches import assert_agrees, assert_gives, noise, outputs, sketch

f32, i64 = np.float32, np.int64


@pytest.mark.parametrize("dtype", [np.int16, np.int32, i64, f32])
@pytest.mark.parametrize(
    "scalars", [(0, 5, 1), (2, 9, 3), (9, 2, -3), (4, 4, 1), (5, 0, 2), (-30000, 30000, 25000)]
)
def test_range_of_fed_scalars(run, dtype, scalars):
    feeds = dict(zip("abc", dtype(scalars), strict=True))
    assert_gives(run, "y = Range(a, b, c)", feeds, np.arange(*scalars).astype(dtype))


@pytest.mark.parametrize("length", [0, 1, 2, 9])
def test_range_up_to_a_size(run, length):
    assert_agrees(run, "n = Size(x) y = Range(two, n, two)", {"x": noise(length)}, two=i64(2))


@pytest.mark.parametrize("dtype", [i64, f32])
def test_a_step_of_zero_is_an_input_error(run, dtype):
    with pytest.raises(InputError, match="zero"):
        outputs(run, "y = Range(a, b, c)", dict(zip("abc", dtype([0, 5, 0]), strict=True)))


@pytest.mark.parametrize("shape", [[], [0], [2, 1, 3]])
def test_constant_of_a_fed_shape(run, shape):
    assert_agrees(run, "y = ConstantOfShape<value=int32[1]{7}>(s)", {"s": i64(shape)})


def test_a_negative_size_is_an_input_error(run):
    with pytest.raises(InputError, match="negative"):
        outputs(run, "y = ConstantOfShape(s)", {"s": i64([2, -1])})


def test_arithmetic_on_sizes_wraps_like_any_other(run):
    nodes = (
        "n = Shape(x) m = Cast<to=6>(n) p = Mul(m, big) y = Div(p, big) q = Mul(n, huge) y1 = Div(q, huge)"
    )
    for length in (1, 3):
        assert_agrees(run, nodes, {"x": noise(length)}, big=np.int32(2**30), huge=i64(2**62))


def test_eye_like(run):
    assert_agrees(run, "y = EyeLike<k=-1, dtype=7>(x)", {"x": noise(3, 2)})


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_a_sparse_constant(run, indices):
    model = sketch("c = Constant<value_float=0.0>() y = Add(x, c)", {"x": f32([1])})
    parts = map(onnx.numpy_helper.from_array, (f32([4, 5]), i64(indices)))
    sparse = onnx.helper.make_attribute("sparse_value", onnx.helper.make_sparse_tensor(*parts, [2, 3]))
    model.graph.node[0].attribute[0].CopyFrom(sparse)
    np.testing.assert_array_equal(run(model, {"x": f32([1])})[0], [[1, 5, 1], [1, 1, 6]])

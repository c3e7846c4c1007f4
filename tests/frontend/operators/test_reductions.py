import numpy as np
import pytest

from stolon.core.errors import InputError
from tests.helpers.sketches import assert_agrees, assert_gives, noise, outputs

f32, i32, i64 = np.float32, np.int32, np.int64
KINDS = ["Sum", "Prod", "Max", "Min", "Mean", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"]


@pytest.mark.parametrize("kind", KINDS)
def test_axes_as_an_attribute(run, kind):
    nodes = f"y = Reduce{kind}<axes=[0, -1], keepdims=0>(x) y1 = Reduce{kind}(x)"
    for shape in ((2, 3, 4), (1, 3, 1)):
        assert_agrees(run, nodes, {"x": abs(noise(*shape)) + 0.5}, 11)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("Sum", 0), ("Prod", 1), ("Max", -np.inf), ("Mean", np.nan), ("LogSumExp", -np.inf)],
)
def test_an_empty_axis(run, kind, expected):
    assert_gives(run, f"y = Reduce{kind}(x, a)", {"x": noise(2, 0)}, f32([[expected]] * 2), a=i64([1]))


def test_reducing_no_axes_still_squares(run):
    assert_gives(run, "y = ReduceSumSquare<noop_with_empty_axes=1>(x)", {"x": f32([-2, 3])}, f32([4, 9]))


@pytest.mark.parametrize("op", ["ReduceMax", "ReduceMin", "ReduceLogSumExp"])
def test_nan_propagates(run, op):
    assert_gives(run, f"y = {op}(x)", {"x": f32([1, np.nan, 2])}, f32([np.nan]))


def test_log_sum_exp_survives_extremes(run):
    x = f32([[1000, -1000], [np.inf, 1], [-np.inf, -np.inf]])
    assert_gives(
        run, "y = ReduceLogSumExp<keepdims=0>(x, a)", {"x": x}, f32([1000, np.inf, -np.inf]), a=i64([1])
    )


@pytest.mark.parametrize(
    ("op", "x", "expected"),
    [
        ("ReduceSum", i64([2**60, 1]), 2**60 + 1),
        ("ReduceMean", i32([2**31 - 1] * 3), 2**31 - 1),
        ("ReduceMean", i32([-3, -4]), -3),
        ("ReduceL2", i32([300_000, 400_000]), 500_000),
        ("ReduceSum", np.ones(3000, np.float16), 3000),
    ],
)
def test_nothing_is_lost_on_the_way(run, op, x, expected):
    assert_gives(run, f"y = {op}(x)", {"x": x}, np.array([expected], x.dtype))


@pytest.mark.parametrize("op", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize("last", [0, 1])
def test_ties_between_extremes(run, op, last):
    x = i32([[5, 1, 5, 1], [2, 2, 2, 2]])
    assert_agrees(run, f"y = {op}<axis=-1, keepdims=0, select_last_index={last}>(x)", {"x": x})


def test_nan_and_infinities_have_positions(run):
    x = f32([[1, np.nan, 9, np.nan], [-np.inf] * 4])
    assert_gives(run, "y = ArgMax<axis=1>(x)", {"x": x}, i64([[1], [0]]))


def test_an_empty_axis_has_no_position(run):
    with pytest.raises(InputError, match="empty"):
        outputs(run, "y = ArgMax(x)", {"x": noise(0)})


@pytest.mark.parametrize("options", ["exclusive=1", "reverse=1", "exclusive=1, reverse=1"])
@pytest.mark.parametrize("length", [0, 1, 5])
def test_running_sum(run, options, length):
    assert_agrees(run, f"y = CumSum<{options}>(x, a)", {"x": noise(2, length, 3)}, a=i64(-2))


def test_an_exclusive_product_passes_a_zero(run):
    assert_gives(run, "y = CumProd<exclusive=1>(x, a)", {"x": f32([2, 0, 3])}, f32([1, 2, 0]), 26, a=i64(0))


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("opset", [7, 11, 13])
def test_the_opset_decides_the_axes_of_softmax(run, op, opset):
    for shape in ((2, 3, 4), (2, 1, 1), (2, 0, 3)):
        assert_agrees(run, f"y = {op}(x) y1 = {op}<axis=1>(x)", {"x": noise(*shape)}, opset)


def test_log_softmax_of_ties_and_masked_classes(run):
    assert_agrees(run, "y = LogSoftmax(x)", {"x": f32([[3, 3, -np.inf], [1, 0, 1]])})

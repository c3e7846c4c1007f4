import numpy as np
import pytest

from stolon.core.errors import InputError, ModelError
from tests.helpers.sketches import SPECIAL, assert_agrees, assert_gives, noise, outputs

f32, i32, i64 = np.float32, np.int32, np.int64


@pytest.mark.parametrize(
    ("left", "right"),
    [((2, 3), (2, 3)), ((2, 1), (1, 3)), ((1, 1), (2, 3)), ((3,), (2, 1)), ((0, 3), (1, 3)), ((), (0,))],
)
def test_symbolic_sizes_broadcast(run, left, right):
    assert_agrees(run, "y = Sub(a, b)", {"a": noise(*left), "b": noise(*right) + 1})


def test_sizes_that_do_not_broadcast_are_an_input_error(run):
    with pytest.raises(InputError, match="Add node"):
        outputs(run, "y = Add(a, b)", {"a": noise(2), "b": noise(3)})


def test_operands_of_two_types_are_a_model_error(run):
    with pytest.raises(ModelError, match="float32 and int64"):
        outputs(run, "y = Add(x, one)", {"x": noise(2)}, one=i64(1))


@pytest.mark.parametrize(
    "nodes", ["y = Add(x)", "y = Relu<slope=1>(x)", 'y = Add("", x)', "y = Concat(x, x)"]
)
def test_a_node_that_breaks_its_schema_is_a_model_error(run, nodes):
    with pytest.raises(ModelError, match="node 'y'"):
        outputs(run, nodes, {"x": noise(2)})


def test_integer_division_truncates_and_never_traps(run):
    a, b = i64([2**55 + 3, -7, 7, 5, -(2**63)]), i64([3, 2, -2, 0, -1])
    assert_gives(run, "y = Div(a, b)", {"a": a, "b": b}, i64([(2**55 + 3) // 3, -3, -3, 0, -(2**63)]))


@pytest.mark.parametrize("dtype", [np.int8, i64, f32])
@pytest.mark.parametrize(("fmod", "reference"), [(0, np.mod), (1, np.fmod)])
def test_mod_takes_the_sign_that_is_asked_for(run, dtype, fmod, reference):
    a, b = dtype([[-128], [-7], [-6], [0], [7], [127]]), dtype([-128, -3, -1, 3, 127])
    assert_gives(run, f"y = Mod<fmod={fmod}>(a, b)", {"a": a, "b": b}, reference(a, b), opset=28)


@pytest.mark.parametrize("length", [0, 1, 7, 8])
def test_mod_of_a_size(run, length):
    nodes = "n = Shape(x) m = Neg(n) y = Mod(m, divisors)"
    assert_agrees(run, nodes, {"x": noise(length)}, divisors=i64([4, -3]))


@pytest.mark.parametrize(
    ("base", "exponent", "expected"),
    [
        (i64([3, -2, 1, -1, 5]), i64([39, 63, -4, -3, -1]), i64([3**39, -(2**63), 1, -1, 0])),
        (i32([4, 9, 10]), f32([0.5, 1.5, -1]), i32([2, 27, 0])),
        (f32([-1, -1]), i64([2**24 + 1, 2**24]), f32([-1, 1])),
    ],
)
def test_pow_rounds_neither_operand(run, base, exponent, expected):
    assert_gives(run, "y = Pow(a, b)", {"a": base, "b": exponent}, expected)
    assert_gives(run, "y = Pow(a, b)", {"a": base}, expected, b=exponent)


@pytest.mark.parametrize("exponent", [f32(1), f32(2), f32([3]), f32([[2]]), i64(2), f32(0), f32(-2)])
def test_pow_by_a_constant(run, exponent):
    assert_agrees(run, "y = Pow(x, e)", {"x": f32([np.nan, -np.inf, -2.5, 0, 0.5, 3])}, e=exponent)


@pytest.mark.parametrize(("op", "reference"), [("Min", np.minimum), ("Max", np.maximum)])
def test_nan_passes_through_min_and_max_from_either_side(run, op, reference):
    a, b = SPECIAL, SPECIAL[:, None]
    assert_gives(run, f"y = {op}(a, b)", {"a": a, "b": b}, reference(a, b))


@pytest.mark.parametrize("x", [SPECIAL, np.uint8([0, 1, 255]), i64([-(2**63), 0, 5])])
def test_sign(run, x):
    assert_gives(run, "y = Sign(x)", {"x": x}, np.sign(x))


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (7, "y = Clip<min=-1.0, max=2.0>(x)"),
        (11, "y = Clip(x, low, high)"),
        (13, "y = Clip(x, high, low)"),
        (13, 'y = Clip(x, "", high)'),
    ],
)
def test_clip(run, opset, nodes):
    assert_agrees(run, nodes, {"x": SPECIAL[2:]}, opset, low=f32(-1), high=f32(2))


def test_clip_without_a_bound_stops_at_the_last_finite_value(run):
    x, largest = f32([np.nan, -np.inf, np.inf]), np.finfo(f32).max
    assert_gives(run, "y = Clip(x, low)", {"x": x}, f32([np.nan, 0, largest]), low=f32(0))


@pytest.mark.parametrize(("direction", "expected"), [("LEFT", [-6, -128, 0, 0]), ("RIGHT", [-2, -1, -1, -1])])
def test_a_shift_past_the_width_leaves_only_the_sign(run, direction, expected):
    feeds = {"x": np.int8(-3), "n": np.int8([1, 7, 8, -1])}
    assert_gives(run, f'y = BitShift<direction="{direction}">(x, n)', feeds, np.int8(expected), opset=28)


def test_the_mean_of_half_floats_does_not_overflow(run):
    x = np.float16([60000])
    assert_gives(run, "y = Mean(x, x, x)", {"x": x}, x)

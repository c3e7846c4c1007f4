import numpy as np
import pytest
from onnx import TensorProto

import stolon
from stolon.core.errors import InputError, ModelError
from tests.helpers.models import run_interpreter
from tests.helpers.sketches import assert_agrees, assert_gives, outputs, sketch, words

f32, i64 = np.float32, np.int64


def casts(*names, options=""):
    """Nodes that take `x` through each type in turn. The options go to the first."""
    values = ["x", *(f"t{i}" for i in range(len(names) - 1)), "y"]
    return " ".join(
        f"{values[i + 1]} = Cast<to={getattr(TensorProto, name)}{'' if i else options}>({values[i]})"
        for i, name in enumerate(names)
    )


def test_a_chain_keeps_its_losses(run):
    assert_gives(run, casts("INT32", "BOOL"), {"x": f32([-0.4, 0.7, 1.5])}, np.array([False, False, True]))


def test_integers_wrap(run):
    assert_agrees(run, casts("INT8"), {"x": i64([200, -200, 2**40 + 1])})


def test_only_zero_is_false(run):
    assert_gives(run, casts("BOOL"), {"x": f32([0, -0.0, 1e-30, np.nan])}, np.bool_([0, 0, 1, 1]))


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("FLOAT8E4M3FN", "", [448, -448, np.nan, 3]),
        ("FLOAT8E4M3FN", ", saturate=0", [np.nan, np.nan, np.nan, 3]),
        ("FLOAT8E5M2", "", [57344, -57344, np.nan, 3]),
        ("FLOAT8E5M2", ", saturate=0", [np.inf, -np.inf, np.nan, 3]),
    ],
)
def test_float8_saturation(run, name, options, expected):
    x = f32([1e6, -np.inf, np.nan, 3.1])
    assert_gives(run, casts(name, "FLOAT", options=options), {"x": x}, f32(expected))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (', round_mode="up"', [1, 2, 2, 2.0**127, np.nan]),
        (', round_mode="down"', [1, 1, 1, 2.0**127, np.nan]),
        (', round_mode="nearest", saturate=0', [1, 1, 2, np.nan, np.nan]),
    ],
)
def test_rounding_to_a_power_of_two(run, options, expected):
    x = f32([1, 1.25, 1.5, np.inf, np.nan])
    assert_gives(run, casts("FLOAT8E8M0", "FLOAT", options=options), {"x": x}, f32(expected), opset=24)


def test_one_narrow_format_converts_to_another(run):
    nodes = casts("INT4", "FLOAT8E5M2", "UINT4", "FLOAT")
    assert_gives(run, nodes, {"x": i64([3, 7, 18])}, f32([3, 7, 2]))


@pytest.mark.parametrize("x", [f32([0.1, -2, 1e20, np.nan, -np.inf]), i64([2**62 + 1, -3]), np.array(True)])
def test_numbers_to_strings(run, x):
    assert_agrees(run, casts("STRING"), {"x": x})


def test_strings_to_numbers(run):
    assert_agrees(run, casts("FLOAT"), {"x": words("1E-2", "+inf", "-INF", "nan")})
    assert_gives(run, casts("INT64"), {"x": words(str(2**62 + 1), "-7", "100.5")}, i64([2**62 + 1, -7, 100]))


def test_a_string_that_is_no_number_is_an_input_error(run):
    with pytest.raises(InputError, match="seven"):
        outputs(run, casts("FLOAT"), {"x": words("seven")})


def test_a_bit_cast_needs_equal_widths(run):
    with pytest.raises(ModelError, match="width"):
        outputs(run, f"y = BitCast<to={TensorProto.INT4}>(x)", {"x": np.uint8([1])}, 26)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "name",
    ["FLOAT8E4M3FN", "FLOAT8E4M3FNUZ", "FLOAT8E5M2", "FLOAT8E5M2FNUZ", "FLOAT4E2M1", "INT4", "UINT4", "INT2"],
)
def test_kernels_convert_narrow_formats_as_numpy_does(name):
    """Every half float is tried with its neighbours, which covers each tie and each edge of a range."""
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    with np.errstate(invalid="ignore"):
        x = np.concatenate(
            [halves, np.nextafter(halves, np.inf), np.nextafter(halves, -np.inf), halves * 4096]
        )
        feeds = {"x": x, "wide": x * np.float64(1 + 2**-40), "whole": np.arange(-600, 600)}
    cast = f"Cast<to={getattr(TensorProto, name)}, saturate=0>"
    model = sketch(f"y = {cast}(x) y1 = {cast}(wide) y2 = {cast}(whole) y3 = Cast<to=1>(y)", feeds, 25)
    with stolon.load(model) as loaded:
        assert loaded.summary({name: x.shape for name, x in feeds.items()}).host_ops == []
        for found, expected in zip(loaded.run(feeds).values(), run_interpreter(model, feeds), strict=True):
            assert found.dtype == expected.dtype
            np.testing.assert_array_equal(found.view(np.uint8), expected.view(np.uint8))

"""The kernel and the layout that a convolution gets by its shape, at every vector width."""

import numpy as np
import pytest

from tests.helpers.fences import fenced, guarded_memory
from tests.helpers.kernels import WIDTHS, families
from tests.helpers.models import assert_close, load_for, parse, run_interpreter

rng = np.random.default_rng(0)
pytestmark = pytest.mark.parametrize("width", sorted(WIDTHS), ids=lambda width: f"{width * 8}bit")


def noise(*shape):
    return rng.standard_normal(shape, dtype=np.float32)


def check(model, width, *shapes, tolerance=1e-5):
    """Between fences, and with the same bits on one thread as on many."""
    for x in (noise(*shape) for shape in shapes):
        results = []
        for at_start, threads in [(True, 1), (False, 9)]:
            with guarded_memory(at_start), load_for(model, [WIDTHS[width]], threads) as loaded:
                results.append(loaded.run({"x": fenced(x, at_start)})["y"].copy())
        np.testing.assert_array_equal(*results)
        assert_close(results[:1], run_interpreter(model, {"x": x}), tolerance)


def conv(weights, attributes=""):
    sizes = ",".join("HWD"[: weights.ndim - 2])
    text = f"g (float[N,C,{sizes}] x) => (y) {{ r = Abs(x) c = Conv<{attributes}>(r, w, b) y = Relu(c) }}"
    return parse(text.replace("<>", ""), w=weights, b=noise(len(weights)))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((1, 1, 1, 64), "strides=[1,2]"),
        ((2, 3, 3, 39), "pads=[1,19,1,19]"),
        ((2, 1, 5, 9), "group=2, dilations=[2,3], strides=[2,3], pads=[4,12,0,7]"),
    ],
)
def test_few_filters_run_along_the_width(width, shape, attributes):
    model, channels = conv(noise(*shape), attributes), shape[1] * (2 if "group" in attributes else 1)
    assert "planar" in families(model)
    check(model, width, (1, channels, 9, 64), (2, channels, 10, 333))


@pytest.mark.sweep
@pytest.mark.parametrize(("channels", "filters"), [(32, 3), (24, 8), (8, 12), (48, 24), (6, 40), (640, 16)])
def test_narrow_products_take_several_steps_at_once(width, channels, filters):
    model = conv(noise(filters, channels, 3, 2) / 8, "strides=[2,2], pads=[1,1,1,0]")
    check(model, width, (1, channels, 1, 1), (2, channels, 13, 9))


@pytest.mark.parametrize("corner", [1, np.inf])
def test_taps_in_the_padding_are_skipped_unless_a_weight_is_infinite(width, corner):
    weights = noise(20, 20, 3, 3)
    weights[0, 0, 0, 0] = corner
    text = "g (float[N,20,11,14] x) => (y) { y = Conv<dilations=[9,9], pads=[9,9,9,9]>(x, w) }"
    check(parse(text, w=weights), width, (2, 20, 11, 14))


def test_winograd_takes_deep_layers_a_chunk_of_channels_at_a_time(width):
    model = conv(noise(80, 320, 3, 3) / 32, "pads=[1,1,1,1]")
    assert "winograd" in families(model)
    check(model, width, (1, 320, 37, 35), tolerance=1e-4)


def test_a_transposed_convolution_writes_its_phases_in_place(width):
    text = """g (float[N,32,H,W] x) => (y) {
        p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x) t = ConvTranspose<strides=[2,2]>(p, w, b)
        s = Conv(x, v) j = Concat<axis=1>(t, s) y = ReduceMax(j, axes) }"""
    model = parse(text, w=noise(32, 32, 2, 2), b=noise(32), v=noise(32, 32, 1, 1), axes=[1])
    # The input is turned for each reader, and each part is joined. The phases take no copy of their own.
    assert families(model).count("pointwise") == 4
    check(model, width, (1, 32, 6, 10))


@pytest.mark.parametrize("step", [2, 3, 4, 9, 40])
def test_copies_that_turn_or_thin_out_a_matrix(width, step):
    text = f"g (float[N,M,{step}] x) => (y) {{ t = Transpose<perm=[0,2,1]>(x) y = Neg(t) }}"
    check(parse(text), width, (1, 1, step), (2, 16, step), (3, 301, step), tolerance=0)

import numpy as np
import pytest

from stolon.core.errors import InputError
from tests.helpers.models import assert_close
from tests.helpers.sketches import assert_agrees, assert_gives, noise, outputs
from tests.helpers.sweeps import Draw, attributes

f32, i64 = np.float32, np.int64


@pytest.mark.parametrize("seed", range(12))
def test_conv(run, seed):
    draw = Draw(seed)
    (extents, window), groups = draw.window(), draw.randint(1, 2)
    nodes = f"y = Conv{attributes(group=groups, **window)}(x, w, b)"
    w, b = draw.floats(3 * groups, 2, *window["kernel_shape"]), draw.floats(3 * groups)
    assert_agrees(run, nodes, {"x": draw.floats(2, 2 * groups, *extents)}, draw.choice([7, 22]), w=w, b=b)


@pytest.mark.parametrize("seed", range(16))
def test_conv_transpose(run, seed):
    draw = Draw(seed)
    (extents, window), groups = draw.window(), draw.randint(1, 2)
    extra = [draw.randrange(stride) for stride in window["strides"]]
    nodes = f"y = ConvTranspose{attributes(group=groups, output_padding=extra, **window)}(x, w, b)"
    w, b = draw.floats(2 * groups, 3, *window["kernel_shape"]), draw.floats(3 * groups)
    assert_agrees(run, nodes, {"x": draw.floats(2, 2 * groups, *extents)}, w=w, b=b)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("pads=[4, 3]", [20]),
        ('auto_pad="SAME_UPPER"', [1, 10, 0, 2, 20, 0, 3, 30, 0]),
        ("output_shape=[5]", [0, 2, 20, 0, 3]),
        ('output_shape=[5], auto_pad="SAME_UPPER"', [10, 0, 2, 20, 0]),
    ],
)
def test_what_conv_transpose_keeps(run, options, expected):
    nodes = f"y = ConvTranspose<strides=[3], {options}>(x, w)"
    assert_gives(run, nodes, {"x": f32([[[1, 2, 3]]]), "w": f32([[[1, 10]]])}, f32([[expected]]))


def test_the_channels_must_match_the_weights(run):
    with pytest.raises(InputError, match="channels"):
        outputs(run, "y = Conv(x, w)", {"x": noise(1, 3, 5)}, w=noise(2, 4, 3))


def test_a_causal_convolution_resumes_from_its_state(run):
    x, w = noise(2, 3, 9), noise(3, 1, 3)
    node = 'y, y1 = CausalConvWithState<dilation=2, activation="silu">'
    whole, last_state = outputs(run, f"{node}(x, w)", {"x": x}, 29, w=w)
    start, state = outputs(run, f"{node}(x, w)", {"x": x[..., :2]}, 29, w=w)
    rest, state = outputs(run, f'{node}(x, w, "", past)', {"x": x[..., 2:], "past": state}, 29, w=w)
    assert_close([np.concatenate([start, rest], 2), state], [whole, last_state])


@pytest.mark.parametrize(("groups", "offset_groups"), [(1, 2), (2, 1)])
def test_deform_conv(run, groups, offset_groups):
    draw, taps = Draw(0), offset_groups * 6
    options = attributes(group=groups, offset_group=offset_groups, strides=[2, 1], pads=[1, 0, 0, 1])
    feeds = {
        "x": draw.floats(2, 4, 6, 5),
        "o": draw.floats(2, taps * 2, 3, 5),
        "m": draw.floats(2, taps, 3, 5),
    }
    nodes = f"y = DeformConv{options}(x, w, o, b, m)"
    assert_agrees(run, nodes, feeds, w=draw.floats(4, 4 // groups, 3, 2), b=draw.floats(4))


def test_col2im_adds_overlapping_blocks(run):
    nodes = "y = Col2Im<strides=[2, 1], dilations=[1, 2], pads=[1, 0, 0, 1]>(x, image, block)"
    assert_agrees(run, nodes, {"x": noise(2, 12, 12), "image": i64([6, 5])}, block=i64([3, 2]))

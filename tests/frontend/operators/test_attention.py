import numpy as np
import pytest

from stolon.core.errors import InputError
from tests.helpers.models import assert_close
from tests.helpers.sketches import assert_agrees, noise, outputs
from tests.helpers.sweeps import Draw, attributes

f32 = np.float32


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(8))
def test_grouped_heads_with_a_mask_and_a_past(run, seed):
    draw = Draw(seed)
    groups, sharing = draw.ints(2, 1, 2)
    heads, new, past = groups * sharing, draw.randint(1, 4), draw.randint(0, 3)
    mask = draw.floats(*draw.choice([(), (heads,), (2, 1), (2, heads)]), new, past + new)
    feeds = {
        "x": draw.floats(2, heads, new, 4),
        "k": draw.floats(2, groups, new, 4),
        "v": draw.floats(2, groups, new, 3),
        "mask": draw.choice([mask, mask > 0]),
        "past_k": draw.floats(2, groups, past, 4),
        "past_v": draw.floats(2, groups, past, 3),
    }
    options = attributes(is_causal=draw.randint(0, 1), softcap=draw.choice([0.0, 2.0]))
    assert_agrees(run, f"y, y1, y2 = Attention{options}({', '.join(feeds)})", feeds, draw.choice([23, 24]))


def test_a_query_that_sees_nothing_gives_zero_but_nan_still_shows(run):
    feeds = {
        "x": f32([1, np.nan, 1]).reshape(1, 1, 3, 1),
        "k": f32([0, 0]).reshape(1, 1, 2, 1),
        "v": f32([2, 4]).reshape(1, 1, 2, 1),
        "mask": f32([[-np.inf, -np.inf], [0, 0], [0, 0]]),
    }
    found = outputs(run, "y = Attention(x, k, v, mask)", feeds, 23)
    assert_close(found, [f32([0, np.nan, 3]).reshape(1, 1, 3, 1)])


SPELLINGS = {
    "operator": "y = Attention<scale=0.0625>(x, k, v)",
    "scaled keys": """t = Transpose<perm=[0,1,3,2]>(k) small = Mul(t, scale) s = MatMul(x, small)
        w = Softmax(s) y = MatMul(w, v)""",
}


@pytest.mark.parametrize("nodes", SPELLINGS.values(), ids=SPELLINGS)
def test_scores_that_fit_only_once_they_are_scaled(run, nodes):
    x, k, v = (f32(column).reshape(1, 1, -1, 1) for column in ([3e19, -3e19], [3e19, 2e19], [2, 4]))
    assert_close(outputs(run, nodes, {"x": x, "k": k, "v": v}, 23, scale=f32(0.0625)), [v])


def test_a_scale_above_one_does_not_overflow_the_queries(run):
    x, k, v = (f32(column).reshape(1, 1, -1, 1) for column in ([3e38, -3e38], [3e-9, 2e-9], [2, 4]))
    assert_close(outputs(run, "y = Attention<scale=4.0>(x, k, v)", {"x": x, "k": k, "v": v}, 23), [v])


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("value", [np.inf, 3e38])
def test_the_smallest_weights_still_carry_a_huge_value(run, queries, value):
    x, k, v = (f32(column).reshape(1, 1, -1, 1) for column in ([1] * queries, [0, -87], [1, value]))
    found = outputs(run, "y = Attention(x, k, v)", {"x": x, "k": k, "v": v}, 23)
    assert_close(found, [x * f32(1 + value * np.exp(-87))])


def test_a_window_follows_each_sequence_of_an_external_cache(run):
    v = np.tile(f32([1, 2, 4, 8]).reshape(4, 1), (2, 1, 1, 1))
    feeds = {"x": noise(2, 1, 1, 1), "k": v * 0, "v": v, "lengths": np.int64([2, 4])}
    found = outputs(run, 'y = Attention<left_window_size=1>(x, k, v, "", "", "", lengths)', feeds, 25)
    assert_close(found, [f32([1.5, 6]).reshape(2, 1, 1, 1)])


def test_the_key_heads_must_divide_the_query_heads(run):
    with pytest.raises(InputError, match="divide"):
        outputs(run, "y = Attention(x, k, k)", {"x": noise(1, 3, 2, 4), "k": noise(1, 2, 2, 4)}, 23)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("turning", [4, 8])
def test_rotary_embedding(run, interleaved, turning):
    options = attributes(interleaved=interleaved, rotary_embedding_dim=turning, num_heads=3)
    feeds = {"x": noise(2, 2, 24), "positions": np.int64([[0, 1], [6, 4]])}
    angles = noise(7, turning // 2)
    nodes = f"y = RotaryEmbedding{options}(x, cos, sin, positions)"
    assert_agrees(run, nodes, feeds, 23, cos=np.cos(angles), sin=np.sin(angles))

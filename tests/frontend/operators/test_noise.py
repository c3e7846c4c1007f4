import numpy as np
import pytest

from tests.helpers.sketches import assert_gives, noise, outputs

f32 = np.float32
MANY = np.zeros((100, 100), f32)


def test_a_seed_repeats_and_its_absence_does_not(run):
    nodes = " ".join(
        f"y{i} = RandomNormalLike{options}(x)"
        for i, options in enumerate(["<seed=0.25>", "<seed=0.5>", "", ""])
    )
    first, second = (outputs(run, nodes, {"x": noise(8)}) for _ in range(2))
    assert [np.array_equal(a, b) for a, b in zip(first, second, strict=True)] == [True, True, False, False]
    assert len({y.tobytes() for y in first}) == 4


@pytest.mark.parametrize(
    ("node", "mean", "deviation"),
    [
        ("RandomNormal<shape=[100, 100], mean=3.0, scale=2.0, seed=1.0>()", 3, 2),
        ("RandomUniformLike<low=-1.0, high=5.0, seed=-1.0>(x)", 2, 3**0.5),
        ("Bernoulli<seed=1.0>(x)", 0.2, 0.4),
    ],
)
def test_moments(run, node, mean, deviation):
    (y,) = outputs(run, f"y = {node}", {"x": MANY + 0.2})
    assert (y.dtype, y.shape) == (MANY.dtype, MANY.shape)
    assert (y.mean(), y.std()) == pytest.approx((mean, deviation), rel=0.05)


def test_multinomial_follows_its_logits(run):
    logits = f32([[0, -np.inf, np.log(3)], [-np.inf, 500, -np.inf]])
    (y,) = outputs(run, "y = Multinomial<sample_size=4000, seed=1.0>(x)", {"x": logits})
    assert y.dtype == np.int32
    assert np.bincount(y[0]) / 4000 == pytest.approx([0.25, 0, 0.75], rel=0.1)
    assert (y[1] == 1).all()


@pytest.mark.parametrize(
    ("opset", "node"), [(7, "Dropout<ratio=0.9>(x)"), (13, "Dropout(x, ratio, training)")]
)
def test_dropout_does_nothing_outside_training(run, opset, node):
    feeds = {"x": noise(5), "ratio": f32(0.9), "training": False}
    assert_gives(run, f"y = {node}", feeds, noise(5), opset)


def test_dropout_in_training_scales_what_it_keeps(run):
    feeds = {"x": MANY + 1, "ratio": f32(0.75), "training": True}
    y, kept = outputs(run, "y, y1 = Dropout<seed=3>(x, ratio, training)", feeds)
    np.testing.assert_array_equal(y, kept * 4)
    assert kept.mean() == pytest.approx(0.25, abs=0.02)

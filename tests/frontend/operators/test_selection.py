import numpy as np
import pytest

from stolon.core.errors import InputError
from tests.helpers.sketches import assert_agrees, assert_gives, noise, outputs, words

f32, i64 = np.float32, np.int64


@pytest.mark.parametrize("x", [f32([[0, 2], [np.nan, 0]]), f32([[0, 0]]), f32([[0, 1]]), noise(0, 2)])
def test_what_follows_nonzero_takes_its_size(run, x):
    assert_agrees(run, "y = NonZero(x) t = Transpose(y) y1 = GatherND(x, t) y2 = Shape(y1)", {"x": x})


@pytest.mark.parametrize("condition", [[0, 1], [0, 0, 0], [1, 0, 1]])
def test_compress(run, condition):
    nodes = "y = Compress<axis=-1>(x, c) y1 = Compress(x, c)"
    assert_agrees(run, nodes, {"x": noise(2, 3), "c": np.bool_(condition)})


@pytest.mark.parametrize("options", ["sorted=0", "sorted=1", "sorted=0, axis=-1", "sorted=1, axis=0"])
@pytest.mark.parametrize(
    "x", [i64([[2, -1, 2], [0, 7, 0], [2, -1, 2]]), words(["b", "a", "b"], ["", "a", ""])]
)
def test_unique(run, options, x):
    assert_agrees(run, f"y, y1, y2, y3 = Unique<{options}>(x)", {"x": x})


def test_unique_of_nothing(run):
    found = outputs(run, "y, y1, y2, y3 = Unique<axis=0>(x)", {"x": noise(0, 2)})
    assert [y.shape for y in found] == [(0, 2), (0,), (0,), (0,)]


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("k", [0, 1, 4, 6])
def test_top_k_gives_ties_to_the_first(run, largest, k):
    x = i64([[3, -(2**63), 3, 2**63 - 1, 3, 0], [1] * 6]).T.copy()
    assert_agrees(run, f"y, y1 = TopK<axis=0, largest={largest}>(x, k)", {"x": x, "k": i64([k])})


def test_top_k_by_attribute(run):
    assert_agrees(run, "y, y1 = TopK<k=2>(x)", {"x": noise(2, 3, 5)}, 9)


def test_top_k_does_not_hide_nan(run):
    assert_gives(run, "v, y = TopK(x, k)", {"x": f32([1, np.nan, 5])}, i64([1, 2]), k=i64([2]))


def test_k_beyond_the_axis_is_an_input_error(run):
    with pytest.raises(InputError, match="larger than the axis"):
        outputs(run, "y, y1 = TopK(x, k)", {"x": noise(2)}, k=i64([3]))


@pytest.mark.parametrize("centred", [0, 1])
@pytest.mark.parametrize("limits", ["", ", most", ", most, overlap", ", most, overlap, least"])
def test_non_max_suppression(run, centred, limits):
    nodes = f"y = NonMaxSuppression<center_point_box={centred}>(boxes, scores{limits})"
    feeds = {"boxes": abs(noise(2, 30, 4)), "scores": noise(2, 3, 30)}
    assert_agrees(run, nodes, feeds, most=i64([20]), overlap=f32([0.3]), least=f32([0.1]))


def test_a_score_of_nan_does_not_pass_a_threshold(run):
    feeds = {"boxes": f32([[[0, 0, 1, 1], [2, 2, 3, 3], [4, 4, 5, 5]]]), "scores": f32([[[1, np.nan, 2]]])}
    nodes = "y = NonMaxSuppression(boxes, scores, most, zero, zero)"
    assert_agrees(run, nodes, feeds, most=i64([3]), zero=f32([0]))


def test_determinants(run):
    assert_agrees(run, "y = Det(x)", {"x": noise(2, 3, 3)})

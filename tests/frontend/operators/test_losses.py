import numpy as np
import pytest

from stolon.core.errors import InputError
from tests.helpers.sketches import assert_agrees, assert_gives, noise, outputs

f32, i64 = np.float32, np.int64


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_weighted_cross_entropy(run, reduction):
    nodes = f'y, y1 = SoftmaxCrossEntropyLoss<reduction="{reduction}", ignore_index=-100>(x, labels, w)'
    assert_agrees(run, nodes, {"x": noise(2, 3, 2), "labels": i64([[2, -100], [0, 1]])}, w=f32([1, 2, 5]))


def test_an_ignored_row_may_hold_anything(run):
    feeds = {"x": f32([[-np.inf, np.nan], [-1, -2]]), "labels": np.int32([7, 1])}
    assert_gives(run, "y = NegativeLogLikelihoodLoss<ignore_index=7>(x, labels)", feeds, f32(2))


@pytest.mark.parametrize("label", [-1, 3])
def test_a_label_out_of_range(run, label):
    with pytest.raises(InputError, match="NegativeLogLikelihoodLoss"):
        outputs(run, "y = NegativeLogLikelihoodLoss(x, labels)", {"x": noise(1, 3), "labels": i64([label])})

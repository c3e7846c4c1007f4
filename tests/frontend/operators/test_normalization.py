import numpy as np
import pytest

from tests.helpers.models import assert_close
from tests.helpers.sketches import assert_agrees, assert_gives, noise, outputs
from tests.helpers.sweeps import Draw

f32 = np.float32


def parameters(*shape):
    draw = Draw(0)
    return {name: abs(draw.floats(*shape)) + 0.1 for name in "sbmv"}


@pytest.mark.parametrize(
    ("nodes", "opset", "shape"),
    [
        ("y = BatchNormalization(x, s, b, m, v)", 9, [4]),
        ("y = BatchNormalization<spatial=0>(x, s, b, m, v)", 7, [4, 3, 5]),
        ("y, y1, y2, y3, unused = BatchNormalization<momentum=0.7>(x, s, b, m, v)", 9, [4]),
        ("y, y1, y2 = BatchNormalization<training_mode=1>(x, s, b, m, v)", 15, [4]),
        ("y = InstanceNormalization(x, s, b)", 7, [4]),
        ("y = GroupNormalization<num_groups=2>(x, s, b)", 21, [4]),
        ("y, y1, y2 = LayerNormalization<axis=2>(x, s, b)", 17, [3, 5]),
        ("y, y1 = SimplifiedLayerNormalization<axis=2>(x, s)", 11, [3, 5]),
        ("y = RMSNormalization<axis=-2>(x, s)", 23, [5]),
        ("y = MeanVarianceNormalization<axes=[1, 3]>(x)", 13, []),
        ("y = LpNormalization<axis=1, p=1>(x)", 7, []),
        ("y = LRN<size=3, alpha=0.5>(x)", 7, []),
    ],
)
def test_with_symbolic_sizes(run, nodes, opset, shape):
    assert_agrees(run, nodes, {"x": noise(2, 4, 3, 5)}, opset, **parameters(*shape))


@pytest.mark.parametrize(
    ("nodes", "opset"),
    [
        ("y = LayerNormalization(x, s, b)", 1),
        ("y = LayerNormalization<stash_type=0>(x, s, b)", 12),
        ("y = LayerNormalization<stash_type=0>(x, s, b)", 17),
        ("y = SimplifiedLayerNormalization(x, s)", 1),
        ("y = SimplifiedLayerNormalization<stash_type=0>(x, s)", 17),
        ("y = MeanVarianceNormalization(x)", 1),
        ("y = MeanVarianceNormalization<across_channels=1>(x)", 7),
        ("y = MeanVarianceNormalization<normalize_variance=0>(x)", 8),
        ("y = MeanVarianceNormalization<across_channels=1, normalize_variance=0>(x)", 8),
    ],
)
def test_what_onnx_runtime_takes_beyond_the_standard(run, nodes, opset):
    assert_agrees(run, nodes, {"x": noise(2, 4, 3, 5)}, opset, **parameters(5))


def test_unnamed_outputs_do_not_select_training(run):
    nodes = 'y = BatchNormalization(x, s, b, m, v) y1, "", "", "", "" = BatchNormalization(x, s, b, m, v)'
    plain, spelled_out = outputs(run, nodes, {"x": noise(2, 4, 3)}, 9, **parameters(4))
    assert_close([spelled_out], [plain])


def test_opset_18_scales_whole_groups(run):
    nodes = "y = GroupNormalization<num_groups=2, epsilon=0.0>(x, s, b)"
    assert_gives(
        run, nodes, {"x": f32([[0, 2, 5, 1]])}, f32([[8, 12, 23, 17]]), 18, s=f32([2, 3]), b=f32([10, 20])
    )


def test_a_large_mean_costs_no_precision(run):
    (y,) = outputs(
        run, "y = LayerNormalization<epsilon=0.0>(x, s)", {"x": f32([1e5, 1e5 + 2])}, s=f32([1, 1])
    )
    assert_close([y], [f32([-1, 1])])


def test_squares_of_half_floats_do_not_overflow(run):
    x, ones = np.float16([[300, -300]]), np.float16([1, 1])
    assert_gives(run, "y = RMSNormalization(x, s)", {"x": x}, np.sign(x), 23, s=ones)


def test_a_zero_vector_stays_zero(run):
    assert_gives(run, "y = LpNormalization(x)", {"x": f32([[0, 0], [0, 4]])}, f32([[0, 0], [0, 1]]))


def test_an_even_lrn_window_leans_forwards(run):
    (y,) = outputs(run, "y = LRN<size=2, alpha=2.0, beta=1.0, bias=0.0>(x)", {"x": f32([[[1], [2]]])})
    assert_close([y], [f32([[[1 / 5], [2 / 4]]])])

import numpy as np
import pytest

from stolon.core.errors import InputError
from tests.helpers.sketches import assert_agrees, assert_gives, noise, outputs

i64 = np.int64


@pytest.mark.parametrize("shape", [[0, -1], [-1], [4, 0, 2], [1, -1, 0, 1], [24, 1]])
def test_reshape_by_a_constant_or_by_a_feed(run, shape):
    assert_agrees(run, "y = Reshape(x, s)", {"x": noise(2, 3, 4)}, s=i64(shape))
    assert_agrees(run, "y = Reshape(x, s)", {"x": noise(2, 3, 4), "s": i64(shape)})


def test_a_size_that_turns_out_zero_copies_unless_zero_is_allowed(run):
    feeds = {"x": noise(3, 0), "like": noise(0, 0)}
    assert_gives(run, "s = Shape(like) y = Reshape(x, s)", feeds, noise(3, 0))
    assert_gives(run, "s = Shape(like) y = Reshape<allowzero=1>(x, s)", feeds, noise(0, 0))


def test_an_empty_batch_flattens(run):
    assert_gives(run, "y = Reshape(x, s)", {"x": noise(0, 3, 4)}, noise(0, 12), s=i64([0, -1]))


@pytest.mark.parametrize("shape", [[5, -1], [7], [-2, 3], [-1, -1], [-2, -3]])
def test_a_shape_that_does_not_fit_is_an_input_error(run, shape):
    with pytest.raises(InputError, match="Reshape node"):
        outputs(run, "y = Reshape(x, s)", {"x": noise(2, 3), "s": i64(shape)})


@pytest.mark.parametrize("shape", [(1, 3, 1), (2, 3, 4), (1, 1, 1), (0, 1, 2)])
def test_squeeze_finds_the_symbolic_ones(run, shape):
    assert_agrees(run, "y = Squeeze(x)", {"x": noise(*shape)})


def test_a_wrong_guess_at_a_rank_is_not_held_against_the_model(run):
    assert_agrees(run, "m = Squeeze(x) y = Transpose<perm=[1, 0]>(m)", {"x": noise(2, 1, 3)})


def test_axes_as_attributes(run):
    assert_agrees(run, "y = Unsqueeze<axes=[-1, 0]>(x) y1 = Squeeze<axes=[2]>(y)", {"x": noise(2, 1)}, 11)


@pytest.mark.parametrize("axis", [-3, -1, 0, 3])
def test_flatten(run, axis):
    assert_agrees(run, f"y = Flatten<axis={axis}>(x)", {"x": noise(2, 3, 4)})


@pytest.mark.parametrize(
    ("shape", "target"), [((3, 1), [2, 1, 4]), ((3, 4), [1]), ((1, 1), [0, 2]), ((0, 2), [1, 1]), ((2,), [])]
)
def test_expand_broadcasts_both_ways(run, shape, target):
    x = noise(*shape)
    expected = x * np.ones(target, x.dtype)
    assert_gives(run, "y = Expand(x, s)", {"x": x, "s": i64(target)}, expected)
    assert_gives(run, "y = Expand(x, s)", {"x": x}, expected, s=i64(target))


@pytest.mark.parametrize("repeats", [[2, 3], [1, 1], [0, 2]])
def test_tile(run, repeats):
    assert_agrees(run, "y = Tile(x, r)", {"x": noise(2, 3), "r": i64(repeats)})


@pytest.mark.parametrize("mode", ["DCR", "CRD"])
def test_space_to_depth_undoes_depth_to_space(run, mode):
    x, spread = noise(2, 8, 3, 5), f'DepthToSpace<blocksize=2, mode="{mode}">(x)'
    assert_agrees(run, f"y = {spread}", {"x": x})
    assert_gives(run, f't = {spread} y = SpaceToDepth<blocksize=2, mode="{mode}">(t)', {"x": x}, x, 28)

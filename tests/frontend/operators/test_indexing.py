import numpy as np
import pytest

from stolon.core.errors import InputError
from tests.helpers.sketches import assert_agrees, assert_gives, noise, outputs, words

f32, i32, i64 = np.float32, np.int32, np.int64


@pytest.mark.parametrize("indices", [i64(-1), i32([[1]]), i64([[0, -3], [2, 2]]), i64([])])
def test_gather_by_constant_and_fed_indices(run, indices):
    assert_agrees(run, "y = Gather<axis=1>(x, i)", {"x": noise(2, 3, 4)}, i=indices)
    assert_agrees(run, "y = Gather<axis=1>(x, i)", {"x": noise(2, 3, 4), "i": indices})


@pytest.mark.parametrize("op", ["Gather(x, i)", "GatherElements(x, i)", "ScatterElements(x, i, u)"])
@pytest.mark.parametrize("index", [3, -4, 2**62])
def test_an_index_out_of_range_is_an_input_error(run, op, index):
    with pytest.raises(InputError, match="node 'y'"):
        outputs(run, f"y = {op}", {"x": noise(3), "i": i64([index]), "u": noise(1)})


@pytest.mark.parametrize("index", [3, -4])
def test_a_constant_index_is_checked_too(run, index):
    with pytest.raises(InputError, match="Gather node"):
        outputs(run, "y = Gather(x, i)", {"x": noise(3)}, i=i64(index))


def test_gather_of_strings(run):
    assert_agrees(run, "y = Gather(x, i)", {"x": words("a", "bc"), "i": i64(1)})


def test_element_indices_may_cover_part_of_the_data(run):
    feeds = {"x": noise(3, 4), "i": i64([[3, -4, 1], [0, 2, -1]]), "u": noise(2, 3) + 5}
    assert_agrees(run, "y = GatherElements<axis=1>(x, i) y1 = ScatterElements<axis=1>(x, i, u)", feeds)
    assert_agrees(run, "y = Scatter<axis=1>(x, i, u)", feeds | {"i": feeds["i"] % 4}, 9)


@pytest.mark.parametrize(("batch_dims", "shape"), [(0, (2,)), (0, (0, 1)), (1, (2, 5, 2)), (2, (2, 3, 1))])
def test_gather_nd(run, batch_dims, shape):
    indices = np.random.default_rng(0).integers(-2, 2, shape)
    assert_agrees(run, f"y = GatherND<batch_dims={batch_dims}>(x, i)", {"x": noise(2, 3, 4), "i": indices})


@pytest.mark.parametrize("reduction", ["add", "mul", "max", "min"])
def test_repeated_indices_are_all_combined(run, reduction):
    feeds = {"x": noise(3, 2), "i": i64([[1], [-2], [0]]), "u": noise(3, 2)[::-1].copy()}
    assert_agrees(run, f'y = ScatterND<reduction="{reduction}">(x, i, u)', feeds)


@pytest.mark.parametrize(
    ("dtype", "first", "more"),
    [
        (np.int8, 127, 126),
        (np.int8, -3, 1),
        (i64, 2**63 - 1, 2**63 - 2),
        (i64, -(2**63), 2),
        (np.uint64, 2**64 - 1, 2**63),
    ],
)
def test_the_mean_of_integers_is_exact_and_rounds_down(run, dtype, first, more):
    feeds = {"x": dtype([first, first]), "i": i64([0, 0]), "u": dtype([more, more])}
    expected = dtype([(first + 2 * more) // 3, first])
    assert_gives(run, 'y = ScatterElements<reduction="mean">(x, i, u)', feeds, expected, 29)


def test_an_index_without_coordinates_addresses_everything(run):
    feeds = {"x": f32([1, 2]), "i": np.zeros((2, 0), i64), "u": f32([[10, 20], [100, 200]])}
    assert_gives(run, 'y = ScatterND<reduction="add">(x, i, u)', feeds, f32([111, 222]))


def test_a_circular_cache_wraps_and_a_linear_one_does_not(run):
    feeds = {"x": np.zeros((2, 3), f32), "u": f32([[1, 2], [3, 4]]), "at": i64([0, 2])}
    nodes = 'y = TensorScatter<axis=1, mode="circular">(x, u, at)'
    assert_gives(run, nodes, feeds, f32([[1, 2, 0], [4, 0, 3]]), 24)
    with pytest.raises(InputError):
        outputs(run, nodes.replace("circular", "linear"), feeds, 24)


@pytest.mark.parametrize("axes", ["batch_axis=0, time_axis=1", "batch_axis=1, time_axis=0"])
def test_reverse_sequence(run, axes):
    assert_agrees(run, f"y = ReverseSequence<{axes}>(x, n)", {"x": noise(3, 3, 2), "n": i64([3, 0, 2])})


@pytest.mark.parametrize("k", [-1, 1, 2**63 - 1])
def test_trilu_clears_even_nan(run, k):
    x = np.full((2, 3, 4), np.nan, f32)
    assert_gives(run, "y = Trilu<upper=0>(x, k)", {"x": x, "k": i64(k)}, np.tril(x, min(k, 4)))


@pytest.mark.parametrize(("opset", "last"), [(9, [2, 2, 2]), (11, [2, 2, 5])])
def test_one_hot_counts_from_the_end_since_opset_11(run, opset, last):
    feeds, expected = {"i": f32([1.7, 3, -1]), "depth": f32(3)}, f32([[2, 5, 2], [2, 2, 2], last])
    assert_gives(run, "y = OneHot(i, depth, v)", feeds, expected, opset, v=f32([2, 5]))

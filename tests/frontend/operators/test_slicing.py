import numpy as np
import pytest

from stolon.core.errors import InputError
from stolon.frontend.lowering import lower
from stolon.frontend.model_file import ModelFile
from stolon.storage.source import Source
from tests.helpers.interpreter import interpret
from tests.helpers.sketches import assert_agrees, assert_gives, noise, outputs, sketch, words

f32, i64 = np.float32, np.int64
LOWEST, HIGHEST = -(2**63), 2**63 - 1


@pytest.mark.parametrize(
    "bounds",
    [
        (1, HIGHEST, 1),
        (-2, 2**31 - 1, 1),
        (LOWEST, -1, 2),
        (3, 1, 1),
        (HIGHEST, HIGHEST, 1),
        (0, 1000, HIGHEST),
        (-1, LOWEST, -1),
        (10, 1, -4),
        (-100, -200, -1),
        (3, HIGHEST, -1),
    ],
)
@pytest.mark.parametrize("length", [0, 1, 12])
def test_slice_clamps_constant_and_fed_bounds(run, bounds, length):
    start, end, step = (i64([bound]) for bound in bounds)
    nodes, x = "y = Slice(x, start, end, axis, step)", noise(2, length)
    assert_agrees(run, nodes, {"x": x}, start=start, end=end, axis=i64([-1]), step=step)
    assert_agrees(run, nodes, {"x": x, "start": start, "end": end}, axis=i64([-1]), step=step)


def test_slice_by_attributes(run):
    assert_agrees(run, "y = Slice<starts=[1, -3], ends=[100, -1], axes=[2, 0]>(x)", {"x": noise(4, 2, 3)}, 9)


@pytest.mark.parametrize("length", [0, 1, 5, 9])
def test_the_tail_of_a_table_by_a_size(run, length):
    nodes = "n = Shape(x) s = Neg(n) y = Slice(table, s, end)"
    assert_agrees(run, nodes, {"x": noise(length)}, table=noise(5), end=i64([HIGHEST]))


@pytest.mark.parametrize("lengths", [(0, 2), (2, 0), (0, 0), (1, 3)])
def test_concat(run, lengths):
    assert_agrees(
        run, "y = Concat<axis=-1>(a, b)", {"a": noise(2, lengths[0]), "b": noise(2, lengths[1]) + 1}
    )


def test_parts_that_do_not_line_up_are_an_input_error(run):
    with pytest.raises(InputError, match="Concat node"):
        outputs(run, "y = Concat<axis=1>(a, b)", {"a": noise(2, 3), "b": noise(1, 3)})


@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (7, "Split<axis=1, split=[1, 0, 5]>(x)"),
        (11, "Split<axis=-1>(x)"),
        (13, "Split<axis=1>(x, sizes)"),
        (18, "Split<num_outputs=3>(x)"),
    ],
)
def test_split(run, opset, node):
    assert_agrees(run, f"y, y1, y2 = {node}", {"x": noise(7, 6), "sizes": i64([2, 4, 0])}, opset)


def test_an_uneven_split_needs_num_outputs(run):
    with pytest.raises(InputError, match="add up"):
        outputs(run, "y, y1 = Split(x)", {"x": noise(5)}, 13)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
@pytest.mark.parametrize("shape", [(1, 2), (4, 3)])
def test_padding_may_be_longer_than_the_axis(run, mode, shape):
    x = noise(*shape)
    expected, pads = np.pad(x, [(2, 0), (7, 8)], mode), i64([2, 7, 0, 8])
    assert_gives(run, f'y = Pad<mode="{mode}">(x, p)', {"x": x}, expected, p=pads)
    assert_gives(run, f'y = Pad<mode="{mode}">(x, p)', {"x": x, "p": pads}, expected)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_negative_padding_crops_first(run, mode):
    x = noise(5)
    assert_gives(run, f'y = Pad<mode="{mode}">(x, p)', {"x": x}, np.pad(x[2:], (0, 4), mode), p=i64([-2, 4]))


def test_pad_by_attributes(run):
    assert_agrees(run, "y = Pad<pads=[1, 0, 0, 2], value=1.5>(x)", {"x": noise(0, 3)}, 7)


def test_strings_are_padded_with_empty_ones(run):
    assert_gives(run, "y = Pad(x, p)", {"x": words("a")}, words("", "a"), p=i64([1, 0]))


def test_an_empty_axis_has_no_edge(run):
    with pytest.raises(InputError):
        outputs(run, 'y = Pad<mode="edge">(x, p)', {"x": noise(0)}, p=i64([1, 1]))


def test_center_crop_pad_rounds_towards_the_start(run):
    assert_agrees(run, "y = CenterCropPad<axes=[-1, 0]>(x, s)", {"x": noise(5, 2, 4), "s": i64([7, 2])})


def test_an_end_that_cannot_fit_is_guessed_to_be_clamped():
    """The first variant serves, so the interpreter raises no `GuardFailed`."""
    nodes = "n = Shape(x)\n end = Add(n, four)\n y = Slice(table, zero, end)"
    model = sketch(nodes, {"x": noise(3)}, table=noise(4), four=i64([4]), zero=i64([0]))
    file = ModelFile(Source(model.SerializeToString()))
    (y,) = interpret(lower(file, file.signature().inputs), [noise(3)])
    np.testing.assert_array_equal(y, noise(4))

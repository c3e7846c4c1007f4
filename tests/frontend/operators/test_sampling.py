import numpy as np
import pytest

from stolon.core.errors import InputError, MemoryLimitError
from tests.helpers.models import run_compiled
from tests.helpers.sketches import assert_agrees, assert_gives, noise, outputs
from tests.helpers.sweeps import Draw, attributes

f32, i64 = np.float32, np.int64


@pytest.mark.sweep
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(
    ("mode", "opset", "rank"), [("nearest", 20, 3), ("bilinear", 16, 2), ("cubic", 20, 2)]
)
def test_grid_sample_far_past_the_edges(run, mode, opset, rank, padding):
    draw = Draw(mode + padding)
    nodes = " ".join(
        f"y{align} = GridSample{attributes(mode=mode, padding_mode=padding, align_corners=align)}(x, grid)"
        for align in (0, 1)
    )
    feeds = {"x": draw.floats(2, 3, *draw.ints(rank, 1, 5)), "grid": 2 * draw.floats(2, *[4] * rank, rank)}
    assert_agrees(run, nodes, feeds, opset)


def test_a_wild_grid_reads_nothing(run):
    feeds = {"x": f32([[[np.inf, np.inf]]]), "grid": f32([[[1e30], [-1e30], [3]]])}
    assert_gives(run, "y = GridSample(x, grid)", feeds, f32([[[0, 0, 0]]]))


@pytest.mark.parametrize("extents", [(3, 4), (2, 4, 3)])
def test_affine_grid(run, extents):
    feeds = {"x": noise(2, len(extents), len(extents) + 1), "size": i64([2, 1, *extents])}
    assert_agrees(run, "y = AffineGrid(x, size) y1 = AffineGrid<align_corners=1>(x, size)", feeds)


@pytest.mark.parametrize("opset", [10, 16])
@pytest.mark.parametrize(("mode", "ratio"), [("avg", 0), ("avg", 2), ("max", 1)])
def test_roi_align_of_unlike_boxes(run, mode, ratio, opset):
    options = attributes(mode=mode, sampling_ratio=ratio, output_height=2, output_width=3, spatial_scale=0.5)
    boxes = f32([[1, 2, 3, 5], [-7, -5, 21, 19], [4, 4, 4, 4], [0, 3, 13, 6]])
    feeds = {"x": noise(2, 3, 7, 8), "boxes": boxes, "images": i64([1, 0, 1, 0])}
    assert_agrees(run, f"y = RoiAlign{options}(x, boxes, images)", feeds, opset)


def test_a_boundless_region_is_refused():
    feeds = {"x": noise(1, 1, 4, 4), "boxes": f32([[0, 0, np.inf, 1e30]] * 2), "images": i64([0, 0])}
    with pytest.raises(MemoryLimitError):
        outputs(run_compiled, "y = RoiAlign(x, boxes, images)", feeds)


@pytest.mark.parametrize("image", [-1, 2])
def test_a_region_of_no_image_is_refused(image):
    feeds = {"x": noise(2, 1, 4, 4), "boxes": f32([[0, 0, 2, 2]]), "images": i64([image])}
    with pytest.raises(InputError, match="out of range"):
        outputs(run_compiled, "y = RoiAlign(x, boxes, images)", feeds)


def test_roi_align_without_boxes(run):
    feeds = {"x": noise(1, 3, 4, 4), "boxes": noise(0, 4), "images": i64([])}
    assert_gives(run, "y = RoiAlign(x, boxes, images)", feeds, noise(0, 3, 1, 1))

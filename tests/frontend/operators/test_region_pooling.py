import numpy as np
import pytest

from stolon.core.errors import InputError
from tests.helpers.sketches import assert_agrees, noise, outputs


@pytest.mark.parametrize("scale", [1.0, 0.5])
def test_regions_inside_across_and_outside_the_image(run, scale):
    regions = np.float32([[0, 1, 1, 7, 5], [1, -3, -5, 30, 4.5], [1, 4, 4, 2, 2], [0, 40, 40, 50, 50]])
    nodes = f"y = MaxRoiPool<pooled_shape=[2, 3], spatial_scale={scale}>(x, regions)"
    assert_agrees(run, nodes, {"x": noise(2, 3, 9, 11), "regions": regions})


@pytest.mark.parametrize("image", [-1, 2])
def test_an_image_out_of_range(run, image):
    feeds = {"x": noise(2, 1, 4, 4), "regions": np.float32([[image, 0, 0, 2, 2]])}
    with pytest.raises(InputError, match="MaxRoiPool"):
        outputs(run, "y = MaxRoiPool<pooled_shape=[1, 1]>(x, regions)", feeds)

import numpy as np
import pytest

from tests.helpers.models import assert_close
from tests.helpers.sketches import assert_agrees, assert_gives, noise, outputs
from tests.helpers.sweeps import Draw, attributes

f32 = np.float32


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(16))
def test_sliding_pools(run, seed):
    draw = Draw(seed)
    extents, window = draw.window()
    window["ceil_mode"] = draw.randint(0, 1)
    nodes = f"""
        y, y1 = MaxPool{attributes(storage_order=draw.randint(0, 1), **window)}(x)
        y2 = AveragePool{attributes(count_include_pad=draw.randint(0, 1), **window)}(x)
        y3 = LpPool{attributes(p=draw.randint(1, 3), **window)}(x)"""
    assert_agrees(run, nodes, {"x": draw.floats(2, 2, *extents).round()}, 22)  # rounded, to have ties


def test_global_pools(run):
    nodes = "y = GlobalAveragePool(x) y1 = GlobalMaxPool(x) y2 = GlobalLpPool<p=3>(x)"
    assert_agrees(run, nodes, {"x": noise(2, 3, 4, 5)}, 7)


def test_the_overhang_of_ceil_mode_is_not_counted(run):
    nodes = "y = AveragePool<kernel_shape=[2], strides=[2], ceil_mode=1, count_include_pad=1>(x)"
    assert_gives(run, nodes, {"x": f32([[[2, 4, 9]]])}, f32([[[3, 9]]]))


def test_same_padding_is_never_negative(run):
    nodes = 'y = MaxPool<kernel_shape=[1], strides=[3], auto_pad="SAME_UPPER">(x)'
    assert_gives(run, nodes, {"x": f32([[[1, 2, 3, 4, 5, 6]]])}, f32([[[1, 4]]]))


def test_padding_never_wins_and_nan_always_does(run):
    nodes = "y, y1 = MaxPool<kernel_shape=[2], strides=[2], pads=[1, 1]>(x)"
    found = outputs(run, nodes, {"x": f32([[[-np.inf, 5, np.nan, -3]]])})
    assert_close(found, [f32([[[-np.inf, np.nan, -3]]]), np.int64([[[0, 2, 3]]])], tolerance=0)


def test_max_pool_of_bytes(run):
    nodes = "y = MaxPool<kernel_shape=[2], pads=[1, 0]>(x)"
    assert_gives(run, nodes, {"x": np.int8([[[-128, -5, -9]]])}, np.int8([[[-128, -5, -5]]]))


def test_unpooling_puts_the_maxima_back(run):
    window = "<kernel_shape=[2, 2], strides=[2, 2]>"
    assert_agrees(run, f"p, i = MaxPool{window}(x) y = MaxUnpool{window}(p, i)", {"x": noise(2, 3, 4, 6)})

"""Products by cuBLAS. Their elements are small integers, so any order of summing is exact."""

from contextlib import closing

import numpy as np
import pytest

from stolon import DeviceError
from stolon.backends.gpu.abi import BLAS_MATMUL, BlasMatmul
from tests.backends.rig import Rig


@pytest.fixture(scope="module", params=["cuda"])
def rig(request):
    with closing(Rig(request.param)) as rig:
        assert rig.driver.target.has_blas
        yield rig


def lay_out(rig, matrices, transposed):
    """With NaNs between the rows. An axis of one element gets a stride of 0."""
    stored = matrices.mT if transposed else matrices
    batch, height, width = stored.shape
    address = rig.put(np.pad(stored, [(0, 0), (0, 1), (0, 3)], constant_values=np.nan))
    return address, (width + 3) * (height > 1), (height + 1) * (width + 3) * (batch > 1)


def multiply(rig, product):
    rig.queue.launch(rig.module, BLAS_MATMUL, 1, 1, [*product, 0, 0])


@pytest.mark.parametrize("a_transposed", [0, 1])
@pytest.mark.parametrize("b_transposed", [0, 1])
@pytest.mark.parametrize(
    ("a_batch", "b_batch", "rows", "columns", "depth"),
    [
        (1, 1, 3, 5, 7),
        (2, 2, 7, 3, 5),
        (3, 1, 1, 4, 2),
        (1, 3, 4, 1, 2),
        (2, 2, 3, 4, 1),
        (2, 2, 3, 4, 0),
        (2, 2, 0, 4, 3),
        (0, 1, 2, 4, 3),
    ],
)
def test_products_match_numpy(rig, a_batch, b_batch, rows, columns, depth, a_transposed, b_transposed):
    random = np.random.default_rng(0)
    left = random.integers(-9, 9, (a_batch, rows, depth)).astype(np.float32)
    right = random.integers(-9, 9, (b_batch, depth, columns)).astype(np.float32)
    expected = left @ right
    a, a_pitch, a_stride = lay_out(rig, left, a_transposed)
    b, b_pitch, b_stride = lay_out(rig, right, b_transposed)
    c = rig.put(np.full(expected.size + 1, -1, np.float32))
    layout = (a_transposed, b_transposed, a_pitch, b_pitch, len(expected), a_stride, b_stride)
    product = BlasMatmul(a, b, c, rows, columns, depth, *layout, precision=0)
    spoiled = rig.put(np.full(expected.size, np.nan, np.float32))
    for _ in range(3):  # directly, as it is captured, and from the graph
        rig.queue.copy(c, spoiled, expected.nbytes)
        rig.queue.replay(product, rig.module, lambda: multiply(rig, product))
        assert rig.get(c, expected.size + 1, np.float32) == [*expected.ravel(), -1]


def test_products_keep_all_of_float32(rig):
    size, value = 64, 1 + 2**-20  # which TF32 would round to 1
    a, b = rig.put(np.full((size, size), value, np.float32)), rig.put(np.eye(size, dtype=np.float32))
    c = rig.put(np.zeros((size, size), np.float32))
    multiply(rig, BlasMatmul(a, b, c, size, size, size, 0, 0, size, size, 1, 0, 0, precision=0))
    assert set(rig.get(c, size * size, np.float32)) == {value}


def test_overlapping_rows_are_refused(rig):
    x = rig.put(np.zeros(4, np.float32))
    with pytest.raises(DeviceError, match="rows of 2 elements that are 1 apart"):
        multiply(rig, BlasMatmul(x, x, x, 2, 2, 2, 0, 0, 1, 2, 1, 0, 0, 0))

"""Matmuls whose depth is a vocabulary, and those whose left side is transposed, at each vector width."""

import numpy as np
import pytest

import stolon
from tests.helpers.fences import fenced, guarded_memory
from tests.helpers.kernels import WIDTHS
from tests.helpers.models import assert_close, load_for, parse

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize("width", WIDTHS)
def test_a_transposed_left_side_with_many_columns(width):
    model = parse("g (float[K,M] a, float[K,N] b) => (float[M,N] y) { t = Transpose(a) y = MatMul(t, b) }")
    with guarded_memory(1), load_for(model, [WIDTHS[width]], 2) as loaded:
        for depth, rows, columns in [(300, 601, 403), (1, 1, 1), (0, 5, 7), (129, 13, 130)]:
            a, b = (RANDOM.standard_normal((depth, n), np.float32) for n in (rows, columns))
            assert_close(loaded.run({"a": fenced(a, 1), "b": fenced(b, 1)}).values(), [a.T @ b])


def test_a_very_deep_matmul_gives_the_same_bits_under_a_limit():
    weights, x = (RANDOM.standard_normal(shape, np.float32) for shape in [(16400, 380), (20, 16400)])
    model = parse("g (float[N,16400] x) => (float[N,380] y) { y = MatMul(x, w) }", w=weights)
    free, limited = (stolon.load(model, memory_limit=limit).run({"x": x})["y"] for limit in (None, "16MiB"))
    assert_close([free], [x @ weights])
    np.testing.assert_array_equal(limited, free)

import numpy as np
import pytest

from stolon.core.dims import symbol
from stolon.core.dtypes import F32
from stolon.ir import ops
from stolon.ir.graph import Builder
from stolon.passes.decoding.last_row import keep_last_row

N = symbol("in0.1")
X, W = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in ((1, 5, 4), (4, 4)))


@pytest.mark.parametrize(
    ("head", "rows"),
    [
        (ops.matmul, 1),
        (lambda x, w: ops.exp(ops.matmul(x, w) / 3) * 3 + x, 1),
        (lambda x, w: ops.reshape(ops.matmul(ops.reshape(x, (N, 4)), w), (1, N, 4)), 1),
        (lambda x, w: (y := ops.matmul(x, w)) - ops.reduce(y, "max", [1]), N),  # which needs every row
        (lambda x, w: ops.reshape(ops.matmul(x, w), (1, 2 * N, 2)), N),
    ],
    ids=["matmul", "capped", "flattened", "shared", "refolded"],
)
def test_the_row_is_right_and_no_more_is_multiplied_than_it_needs(head, rows):
    builder = Builder()
    x = builder.input(F32, (1, N, 4))
    whole = builder.finish([-x, head(x, builder.constant(W))])
    cut = keep_last_row(whole, 1)
    (other, row), (_, expected) = (graph.evaluate([X], {"in0.1": 5}) for graph in (cut, whole))
    np.testing.assert_allclose(row, expected[:, -1:], rtol=1e-6)
    np.testing.assert_array_equal(other, -X)
    assert [node.output.shape[-2] for node in cut.nodes if node.op == "dot"] == [rows]

"""Matrix products."""

from stolon.frontend.registry import Context, operator
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.ir.primitive import expect


@operator("MatMul")
def matmul(_: Context, a: Value, b: Value) -> Value:
    return ops.matmul(a, b)


@operator("Gemm", since=7)
def gemm(
    _: Context,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    trans_a: int = 0,
    trans_b: int = 0,
) -> Value:
    expect(a.rank == b.rank == 2, f"needs two matrices, got {a} and {b}")
    y = ops.matmul(ops.move_axis(a, 0, trans_a and 1), ops.move_axis(b, 0, trans_b and 1)) * alpha
    return y if c is None or beta == 0 else y + ops.broadcast_to(c * beta, y.shape)

"""MatMul and Gemm."""

from stolon.core.dtypes import F64, is_integer
from stolon.frontend.registry import Context, operator
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.ir.primitive import expect

operator("MatMul")(ops.matmul)


@operator("Gemm", since=7)
def gemm(
    context: Context,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    trans_a: int = 0,
    trans_b: int = 0,
) -> Value:
    expect(b.rank == 2 and (a.rank == 2 or context.opset >= 29), f"needs two matrices, got {a} and {b}")
    rows = ops.move_axis(a, -1, -2) if trans_a and a.rank > 1 else a
    y = ops.matmul(ops.widen(rows), ops.widen(ops.move_axis(b, -1, -2) if trans_b else b))
    if is_integer(y.dtype) and (alpha % 1 or beta % 1):
        y = ops.cast(y, F64)
    y = y if alpha == 1 else y * alpha
    if c is not None and beta != 0:
        c = context.builder.conform(ops.cast(c, y.dtype), y.shape)
        y = y + (c if beta == 1 else c * beta)
    return ops.cast(y, a.dtype)

"""Large float32 matmuls, as launches of the driver's own library."""

from stolon.backends.gpu.abi import BLAS_MATMUL, PRECISIONS, BlasMatmul
from stolon.codegen.expressions.lazy import Lazy, typical
from stolon.codegen.expressions.terms import Buffer, Cursor
from stolon.codegen.gpu.kernel import GpuKernel
from stolon.codegen.schedule.schedule import Schedule
from stolon.core.dims import Dim, Shape, bounds, maximum, minimum, product
from stolon.core.dtypes import F32

# Less than this gains more from a fused epilogue. A symbolic size counts as large.
SHORTEST_SIDE, FEWEST_PRODUCTS = 32, 1 << 22


def blas_matmul(schedule: Schedule, a: Lazy, b: Lazy) -> Buffer | None:
    """The dense result, if the matmul is large and BLAS can read both operands where they lie."""
    *batch, rows, depth = a.shape
    count, columns = product(batch), b.shape[-1]
    sides = [typical(size) for size in (rows, columns, depth)]
    is_large = min(sides) >= SHORTEST_SIDE and typical(count * rows * columns * depth) >= FEWEST_PRODUCTS
    if not is_large or (a.dtype, b.dtype) != (F32, F32):
        return None
    left, right = _operand("a", a, tuple(batch)), _operand("b", b, tuple(batch))
    if left is None or right is None:
        return None
    result = Buffer(F32, count * rows * columns)

    def write(k: GpuKernel) -> None:
        sizes = {"batch": count, "rows": rows, "columns": columns, "depth": depth}
        arguments = {**left, **right, "c": result, **sizes, "precision": PRECISIONS.index(k.target.precision)}
        k.delegate(BLAS_MATMUL, (arguments[field] for field in BlasMatmul._fields), result)
        k.units, k.flops = minimum(result.count, 1), 2 * result.count * depth

    schedule.launch("dot", write)
    return result


def _operand(name: str, x: Lazy, batch: Shape) -> dict[str, Buffer | Dim] | None:
    """Its fields of `BlasMatmul`."""
    flat = x.broadcast((*batch, *x.shape[-2:])).reshape((product(batch), *x.shape[-2:]))
    if flat is None or isinstance(x.buffer, Cursor):
        return None
    between, down, across = flat.access.strides
    pitch, step, length = (down, across, x.shape[-1]) if across == 1 else (across, down, x.shape[-2])
    if step != 1 or bounds(pitch - length)[0] < 0 or bounds(between)[0] < 0:
        return None
    start, buffer = x.access.offset, x.buffer
    if start != 0:
        buffer = Cursor(F32, buffer.count - start, whole=buffer, start=start, step=0)
    return {
        name: buffer,
        f"{name}_transposed": int(across != 1),
        f"{name}_pitch": maximum(pitch, 1),
        f"{name}_batch_stride": between,
    }

"""How a `Launch` on a GPU is called.

It runs `units` work-groups of `grain` threads, along one axis, and is skipped if there are none. An `Address`
becomes a pointer, which in OpenCL is two parameters: a `global char *` and a `long` offset in bytes. A size
becomes a 64-bit integer. Two more arguments follow the launch's own: a pointer to the status, which is one
64-bit integer, and the launch's number. A kernel whose check fails stores `number << CHECK_BITS | check`
there, if the status is still 0, and goes on without touching the memory in question.
"""

from typing import NamedTuple

CHECK_BITS = 16
POINTER_BYTES, SIZE_BYTES = 16, 8  # among the arguments, in OpenCL
MOST_ARGUMENT_BYTES = 1024  # all that OpenCL promises. CUDA has room for at least four times as much

PRECISIONS = ("exact", "tf32", "bf16")
BLAS_MATMUL = "blas_matmul"  # a kernel that the driver provides; its arguments are a `BlasMatmul`


class BlasMatmul(NamedTuple):
    """`c[i] = a[i] @ b[i]` in float32, for `i` up to `batch`. Matrices are row-major, and sizes in elements.

    A transposed operand lies as [depth, rows] or [columns, depth]. `c` is dense. `depth` may be 0.
    """

    a: int
    b: int
    c: int
    rows: int
    columns: int
    depth: int
    a_transposed: int
    b_transposed: int
    a_pitch: int
    b_pitch: int
    batch: int
    a_batch_stride: int
    b_batch_stride: int
    precision: int  # its place in `PRECISIONS`

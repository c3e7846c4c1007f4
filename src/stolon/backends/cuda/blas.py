"""Matmuls by cuBLAS."""

import ctypes
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from functools import cache, partial
from typing import Any

from cuda.bindings import driver as cu
from cuda.pathfinder import load_nvidia_dynamic_lib

from stolon.backends.cuda.context import CudaContext, call
from stolon.backends.gpu.abi import PRECISIONS, BlasMatmul
from stolon.core.errors import DeviceError
from stolon.system.extras import pip_install

WORKSPACE_BYTES = 32 << 20  # the most that NVIDIA recommends for any architecture

CUDA_R_32F = 0
# CUBLAS_COMPUTE_32F, and its forms that may round factors for the tensor cores: FAST_TF32 and FAST_16BF.
COMPUTE_TYPES = {"exact": 68, "tf32": 77, "bf16": 75}
CUBLAS_GEMM_DEFAULT = -1

_MATRIX = (c_void_p, c_int, c_int64, c_int64)  # address, element type, leading dimension, batch stride
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cublasCreate_v2": (POINTER(c_void_p),),
    "cublasDestroy_v2": (c_void_p,),
    "cublasSetStream_v2": (c_void_p, c_void_p),
    "cublasSetWorkspace_v2": (c_void_p, c_void_p, c_size_t),
    "cublasGemmStridedBatchedEx_64": (
        *(c_void_p, c_int, c_int, c_int64, c_int64, c_int64),  # handle, two transpositions, m, n, k
        *(POINTER(c_float), *_MATRIX, *_MATRIX, POINTER(c_float), *_MATRIX),  # alpha, A, B, beta, C
        *(c_int64, c_int, c_int),  # batch, compute type, algorithm
    ),
}


@cache
def load_cublas() -> ctypes.CDLL | None:
    """None if there is no cuBLAS 12 or later. Its functions raise when they fail."""
    try:
        library = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
        library.cublasGetStatusName.restype = c_char_p
        functions = [getattr(library, name) for name in _SIGNATURES]
    except (RuntimeError, OSError, AttributeError):
        return None

    def check(status: Any, function: Any, _: object) -> Any:
        if status:
            raise DeviceError(
                f"{function.__name__} failed with {library.cublasGetStatusName(status).decode()}"
            )

    for function in functions:
        function.argtypes = _SIGNATURES[function.__name__]
        function.errcheck = check
    return library


class Blas:
    """A handle for one stream. The context must be current."""

    def __init__(self, context: CudaContext, stream: Any) -> None:
        library = load_cublas()
        if library is None:
            raise DeviceError(
                f"This model was compiled for cuBLAS, which is missing: {pip_install('stolon[cuda]')}"
            )
        self._gemm = library.cublasGemmStridedBatchedEx_64
        self._stream = stream
        self._handle = c_void_p()
        workspace = call(cu.cuMemAlloc, WORKSPACE_BYTES)  # or cuBLAS would allocate as it goes
        try:
            library.cublasCreate_v2(byref(self._handle))
        except DeviceError:
            call(cu.cuMemFree, workspace)
            raise
        context.release_with(self, partial(_destroy, library, self._handle, workspace))
        library.cublasSetStream_v2(self._handle, int(stream))  # first, because it resets the workspace
        library.cublasSetWorkspace_v2(self._handle, int(workspace), WORKSPACE_BYTES)

    def multiply(self, p: BlasMatmul) -> None:
        count = p.batch * p.rows * p.columns
        if not count:
            return
        if not p.depth:
            call(cu.cuMemsetD8Async, p.c, 0, count * ctypes.sizeof(c_float), self._stream)
            return
        a_pitch = _pitch(p.a_pitch, *((p.depth, p.rows) if p.a_transposed else (p.rows, p.depth)))
        b_pitch = _pitch(p.b_pitch, *((p.columns, p.depth) if p.b_transposed else (p.depth, p.columns)))
        # cuBLAS reads columns, so it sees each matrix transposed, and is asked for c' = b' a'.
        self._gemm(
            *(self._handle, bool(p.b_transposed), bool(p.a_transposed), p.columns, p.rows, p.depth),
            c_float(1),
            *(p.b, CUDA_R_32F, b_pitch, p.b_batch_stride),
            *(p.a, CUDA_R_32F, a_pitch, p.a_batch_stride),
            c_float(0),
            *(p.c, CUDA_R_32F, p.columns, p.rows * p.columns),
            p.batch,
            COMPUTE_TYPES[PRECISIONS[p.precision]],
            CUBLAS_GEMM_DEFAULT,
        )


def _pitch(pitch: int, height: int, width: int) -> int:
    if height == 1:  # the pitch of a single row means nothing, but cuBLAS checks it
        return width
    if pitch < width:
        raise DeviceError(f"cuBLAS cannot read rows of {width} elements that are {pitch} apart")
    return pitch


def _destroy(library: ctypes.CDLL, handle: c_void_p, workspace: Any) -> None:
    library.cublasDestroy_v2(handle)  # waits for the matmuls that use the workspace
    call(cu.cuMemFree, workspace)

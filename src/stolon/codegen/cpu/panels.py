"""The right side of a product, cut into panels of columns: [batch][panel][depth][width]."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from stolon.backends.cpu.target import Target
from stolon.codegen.cpu.tile import lanes_for, widest
from stolon.codegen.lazy import Lazy
from stolon.codegen.terms import Buffer
from stolon.core.dims import Dim, ceil_div, product
from stolon.core.dtypes import F16, F32, U32, Array, DType

BF16: DType = np.dtype(ml_dtypes.bfloat16)
SMALLEST_NARROWED = 1 << 14  # fewer weights stay in the cache whatever their type


@dataclass(frozen=True)
class Panels:
    matrix: Lazy  # [*batch, depth, columns]
    vectors: int
    packed: Buffer | None  # made when compiling, if the matrix is constant; otherwise the kernel packs
    warm: bool = False  # read at every turn of a loop, and so already in a cache

    @staticmethod
    def of_constant(matrix: Lazy, vectors: int, stored: DType, target: Target) -> "Panels":
        width = vectors * lanes_for(matrix.dtype, target)
        count = product(matrix.shape[:-1]) * ceil_div(matrix.shape[-1], width) * width
        return Panels(matrix, vectors, Buffer(stored, count, lambda: _pack(matrix.array(), width, stored)))


def cut_into_panels(matrix: Lazy, target: Target) -> Panels:
    vectors = panel_vectors(matrix.shape[-1], matrix.dtype, target)
    if not matrix.is_constant:
        return Panels(matrix, vectors, None)
    return Panels.of_constant(matrix, vectors, _narrowest_exact(matrix.array(), target), target)


def panel_vectors(columns: Dim, dtype: DType, target: Target) -> int:
    """The width that wastes least: padding costs its share, and narrow tiles load more for each product."""
    if not isinstance(columns, int):
        return widest(target)
    needed = -(-columns // lanes_for(dtype, target))
    best = min(range(widest(target), 0, -1), key=lambda vectors: -(-needed // vectors) * (vectors + 0.4))
    # With few rows, panels are all that threads have to share, and an odd number leaves one waiting.
    return 3 if best == 4 and needed % 24 == 12 else best


def _pack(weights: Array, width: int, stored: DType) -> Array:
    *batch, depth, columns = weights.shape
    packed = np.zeros((*batch, -(-columns // width), depth, width), stored)
    for panel, start in enumerate(range(0, columns, width)):
        part = weights[..., start : start + width]
        packed[..., panel, :, : part.shape[-1]] = part
    if stored == F32:
        _lift_subnormals(packed)
    return packed


def _lift_subnormals(weights: Array) -> None:
    """Weight decay leaves dead channels subnormal, and x86 multiplies those a hundred times slower.

    Beside weights of ordinary size they become the smallest normal number. That moves a product by
    less than 2**-126 of its other factor and, unlike zero, keeps an infinity infinite.
    """
    magnitudes = weights.view(U32) & 0x7FFFFFFF
    subnormal = magnitudes - np.uint32(1) < 0x7FFFFF
    if subnormal.any() and np.abs(weights).max() > 2.0**-30:
        weights[subnormal] = np.copysign(np.float32(2.0**-126), weights[subnormal])


def _narrowest_exact(weights: Array, target: Target) -> DType:
    """Many float32 files hold weights trained in 16 bits: the same results from half the traffic."""
    if weights.dtype != F32 or weights.size < SMALLEST_NARROWED:
        return weights.dtype
    bits = np.bitwise_or.reduce(weights.view(U32), axis=None)
    if not bits & 0xFFFF:
        return BF16
    if not bits & 0x1FFF and (target.has("f16c") or not target.is_x86):
        with np.errstate(over="ignore"):
            if np.array_equal(weights.astype(F16), weights):
                return F16
    return F32

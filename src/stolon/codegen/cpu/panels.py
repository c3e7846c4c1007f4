"""The right side of a product, cut into panels of columns: [batch][panel][depth][width]."""

import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from stolon.backends.cpu.target import Target
from stolon.codegen.cpu.tile import widest
from stolon.codegen.lazy import Lazy
from stolon.codegen.terms import Buffer
from stolon.core.dims import Dim
from stolon.core.dtypes import F16, F32, U32, Array, DType

BF16: DType = np.dtype(ml_dtypes.bfloat16)
SMALLEST_NARROWED = 1 << 14  # fewer weights stay in the cache whatever their type


@dataclass(frozen=True)
class Panels:
    matrix: Lazy  # [*batch, depth, columns]
    vectors: int
    packed: Buffer | None  # made when compiling, if the matrix is constant; otherwise the kernel packs


def cut_into_panels(matrix: Lazy, target: Target) -> Panels:
    lanes = target.vector_bytes // max(matrix.dtype.itemsize, 4)
    vectors = _vectors(matrix.shape[-1], lanes, widest(target))
    if not matrix.is_constant:
        return Panels(matrix, vectors, None)
    weights = matrix.array()
    width, stored = vectors * lanes, _narrowest_exact(weights, target)
    count = math.prod(weights.shape[:-1]) * -(-weights.shape[-1] // width) * width
    return Panels(matrix, vectors, Buffer(stored, count, lambda: _pack(matrix.array(), width, stored)))


def _vectors(columns: Dim, lanes: int, most: int) -> int:
    """The width that wastes least: padding costs its share, and narrow tiles load more for each product."""
    if not isinstance(columns, int):
        return most
    needed = -(-columns // lanes)
    return min(range(most, 0, -1), key=lambda vectors: -(-needed // vectors) * (vectors + 0.4))


def _pack(weights: Array, width: int, stored: DType) -> Array:
    *batch, depth, columns = weights.shape
    packed = np.zeros((*batch, -(-columns // width), depth, width), stored)
    for panel, start in enumerate(range(0, columns, width)):
        part = weights[..., start : start + width]
        packed[..., panel, :, : part.shape[-1]] = part
    return packed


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

"""Finds the fewest bits in which float32 weights are exact."""

import ml_dtypes
import numpy as np

from stolon.core.dtypes import F16, F32, U32, Array, DType
from stolon.storage.pieces import every_piece

BF16: DType = np.dtype(ml_dtypes.bfloat16)
SMALLEST_NARROWED = 1 << 14  # fewer weights stay in the cache whatever their type


def narrowest_exact(weights: Array, reads_float16: bool = True) -> DType:
    """Many float32 files hold weights trained in 16 bits: the same results from half the traffic."""
    if weights.dtype != F32 or weights.size < SMALLEST_NARROWED:
        return weights.dtype
    if every_piece(weights, lambda piece: not _bits_in_use(piece) & 0xFFFF):
        return BF16
    return F16 if reads_float16 and every_piece(weights, _is_half) else F32


def _bits_in_use(weights: Array) -> int:
    return int(np.bitwise_or.reduce(weights.view(U32), axis=None))


def _is_half(weights: Array) -> bool:
    with np.errstate(over="ignore"):
        return not _bits_in_use(weights) & 0x1FFF and np.array_equal(weights.astype(F16), weights)

"""A product's constant matrix, as every back end keeps it: in panels of columns, in the fewest exact bits."""

from collections.abc import Callable, Iterator

import ml_dtypes
import numpy as np

from stolon.codegen.terms import Buffer
from stolon.core.dtypes import F16, F32, U32, Array, DType
from stolon.core.pieces import derive, every_piece, pieces
from stolon.core.scratch import Box

BF16: DType = np.dtype(ml_dtypes.bfloat16)
SMALLEST_NARROWED = 1 << 14  # fewer weights stay in the cache whatever their type
SMALLEST_DIVIDED = 2 << 20  # bytes of weights that a memory limit may take a few panels at a time


def pack(weights: Array, width: int, stored: DType, adjust: Callable[[Array], None] | None = None) -> Array:
    """As [*batch][panel][depth][width], filled up with zeros. `adjust` may change each packed piece."""
    *batch, depth, columns = weights.shape

    def parts() -> Iterator[tuple[Box, Array]]:
        for (*outer, rows, span), piece in pieces(weights, width):
            packed = _as_panels(piece, width, stored)
            if adjust:
                adjust(packed)
            yield (*outer, slice(span.start // width, -(-span.stop // width)), rows, slice(0, width)), packed

    return derive([weights], (*batch, -(-columns // width), depth, width), stored, parts())


def narrowest_exact(weights: Array, reads_float16: bool = True) -> DType:
    """Many float32 files hold weights trained in 16 bits: the same results from half the traffic."""
    if weights.dtype != F32 or weights.size < SMALLEST_NARROWED:
        return weights.dtype
    if every_piece(weights, lambda piece: not _bits_in_use(piece) & 0xFFFF):
        return BF16
    return F16 if reads_float16 and every_piece(weights, _is_half) else F32


def is_worth_dividing(packed: Buffer) -> bool:
    return isinstance(packed.count, int) and packed.count * packed.dtype.itemsize >= SMALLEST_DIVIDED


def _as_panels(weights: Array, width: int, stored: DType) -> Array:
    *batch, depth, columns = weights.shape
    whole, rest = divmod(columns, width)
    packed = np.empty((*batch, whole + bool(rest), depth, width), stored)
    cut = weights[..., : whole * width].reshape(*batch, depth, whole, width)
    packed[..., :whole, :, :] = cut.swapaxes(-2, -3)
    if rest:
        packed[..., whole, :, :rest], packed[..., whole, :, rest:] = weights[..., -rest:], 0
    return packed


def _bits_in_use(weights: Array) -> int:
    return int(np.bitwise_or.reduce(weights.view(U32), axis=None))


def _is_half(weights: Array) -> bool:
    with np.errstate(over="ignore"):
        return not _bits_in_use(weights) & 0x1FFF and np.array_equal(weights.astype(F16), weights)

"""The right side of a product, cut into panels of columns: [batch][panel][depth][width]."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache

import ml_dtypes
import numpy as np

from stolon.backends.cpu.target import Target
from stolon.codegen.cpu.tile import lanes_for, widest
from stolon.codegen.lazy import Lazy
from stolon.codegen.terms import Buffer
from stolon.core.dims import Dim, ceil_div, product
from stolon.core.dtypes import F16, F32, U32, Array, DType
from stolon.core.pieces import derive, every_piece, pieces
from stolon.core.scratch import Box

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

    @cache
    def has_ordinary_weights() -> bool:
        return bool(np.max([np.abs(piece).max() for _, piece in pieces(weights)]) > 2.0**-30)

    def parts() -> Iterator[tuple[Box, Array]]:
        for (*outer, rows, span), piece in pieces(weights, width):
            packed = _as_panels(piece, width, stored)
            if stored == F32:
                _lift_subnormals(packed, has_ordinary_weights)
            yield (*outer, slice(span.start // width, -(-span.stop // width)), rows, slice(0, width)), packed

    return derive([weights], (*batch, -(-columns // width), depth, width), stored, parts())


def _as_panels(weights: Array, width: int, stored: DType) -> Array:
    *batch, depth, columns = weights.shape
    whole, rest = divmod(columns, width)
    packed = np.empty((*batch, whole + bool(rest), depth, width), stored)
    cut = weights[..., : whole * width].reshape(*batch, depth, whole, width)
    packed[..., :whole, :, :] = cut.swapaxes(-2, -3)
    if rest:
        packed[..., whole, :, :rest], packed[..., whole, :, rest:] = weights[..., -rest:], 0
    return packed


def _lift_subnormals(weights: Array, has_ordinary_weights: Callable[[], bool]) -> None:
    """Weight decay leaves dead channels subnormal, and x86 multiplies those a hundred times slower.

    Beside weights of ordinary size they become the smallest normal number. That moves a product by
    less than 2**-126 of its other factor and, unlike zero, keeps an infinity infinite.
    """
    magnitudes = weights.view(U32) & 0x7FFFFFFF
    subnormal = magnitudes - np.uint32(1) < 0x7FFFFF
    if subnormal.any() and has_ordinary_weights():
        weights[subnormal] = np.copysign(np.float32(2.0**-126), weights[subnormal])


def _narrowest_exact(weights: Array, target: Target) -> DType:
    """Many float32 files hold weights trained in 16 bits: the same results from half the traffic."""
    if weights.dtype != F32 or weights.size < SMALLEST_NARROWED:
        return weights.dtype
    if every_piece(weights, lambda piece: not _bits_in_use(piece) & 0xFFFF):
        return BF16
    return F16 if (target.has("f16c") or not target.is_x86) and every_piece(weights, _is_half) else F32


def _bits_in_use(weights: Array) -> int:
    return int(np.bitwise_or.reduce(weights.view(U32), axis=None))


def _is_half(weights: Array) -> bool:
    with np.errstate(over="ignore"):
        return not _bits_in_use(weights) & 0x1FFF and np.array_equal(weights.astype(F16), weights)

"""The right side of a product, cut into panels of columns: [batch][panel][depth][width]."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from stolon.backends.cpu.target import Target
from stolon.codegen.cpu.tile import lanes_for, widest
from stolon.codegen.lazy import Lazy
from stolon.codegen.terms import Buffer
from stolon.codegen.weights import narrowest_exact, pack
from stolon.core.dims import Dim, ceil_div, product
from stolon.core.dtypes import F32, U32, Array, DType
from stolon.core.pieces import pieces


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
    stored = narrowest_exact(matrix.array(), reads_float16=target.converts_float16)
    return Panels.of_constant(matrix, vectors, stored, target)


def panel_vectors(columns: Dim, dtype: DType, target: Target) -> int:
    """The width that wastes least: padding costs its share, and narrow tiles load more for each product."""
    if not isinstance(columns, int):
        return widest(target)
    needed = -(-columns // lanes_for(dtype, target))
    best = min(range(widest(target), 0, -1), key=lambda vectors: -(-needed // vectors) * (vectors + 0.4))
    # With few rows, panels are all that threads have to share, and an odd number leaves one waiting.
    return 3 if best == 4 and needed % 24 == 12 else best


def _pack(weights: Array, width: int, stored: DType) -> Array:
    @cache
    def has_ordinary_weights() -> bool:
        return bool(np.max([np.abs(piece).max() for _, piece in pieces(weights)]) > 2.0**-30)

    lift = partial(_lift_subnormals, has_ordinary_weights=has_ordinary_weights)
    return pack(weights, width, stored, lift if stored == F32 else None)


def _lift_subnormals(weights: Array, has_ordinary_weights: Callable[[], bool]) -> None:
    """Weight decay leaves dead channels subnormal, and x86 multiplies those a hundred times slower.

    Beside weights of ordinary size they become the smallest normal number. That moves a product by
    less than 2**-126 of its other factor and, unlike zero, keeps an infinity infinite.
    """
    magnitudes = weights.view(U32) & 0x7FFFFFFF
    subnormal = magnitudes - np.uint32(1) < 0x7FFFFF
    if subnormal.any() and has_ordinary_weights():
        weights[subnormal] = np.copysign(np.float32(2.0**-126), weights[subnormal])

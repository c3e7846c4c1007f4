"""The right side of a matmul, cut into panels of columns: [batch][panel][depth][width]."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from stolon.backends.cpu.target import Target
from stolon.codegen.expressions.lazy import Lazy
from stolon.codegen.expressions.terms import Buffer
from stolon.codegen.formats.format import TileShape, WeightFormat
from stolon.core.dtypes import F32, U32, Array
from stolon.storage.pieces import pieces


@dataclass(frozen=True)
class Panels:
    matrix: Lazy  # [*batch, depth, columns]
    format: WeightFormat
    tile: TileShape
    packed: Buffer | None  # made when compiling, if the matrix is constant; otherwise the kernel packs
    warm: bool = False  # read at every turn of a loop, and so already in a cache


def cut_into_panels(matrix: Lazy, format: WeightFormat, target: Target) -> Panels:
    tile = format.largest_tile(target)
    if isinstance(columns := matrix.shape[-1], int):
        tile = tile._replace(vectors=_least_wasteful(-(-columns // tile.lanes), tile.vectors))
    if not matrix.is_constant:
        return Panels(matrix, format, tile, None)

    @cache
    def has_ordinary_weights() -> bool:
        return bool(np.max([np.abs(piece).max() for _, piece in pieces(matrix.array())]) > 2.0**-30)

    lift = partial(_lift_subnormals, has_ordinary_weights=has_ordinary_weights)
    return Panels(
        matrix, format, tile, format.packed(matrix, tile.width, lift if format.stored == F32 else None)
    )


def _least_wasteful(needed: int, most: int) -> int:
    """The vectors across a tile. Padding costs its share, and narrow tiles load more for each product."""
    best = min(range(most, 0, -1), key=lambda vectors: -(-needed // vectors) * (vectors + 0.4))
    # With few rows, panels are all that threads have to share, and an odd number leaves one waiting.
    return 3 if best == 4 and needed % 24 == 12 else best


def _lift_subnormals(weights: Array, has_ordinary_weights: Callable[[], bool]) -> None:
    """Weight decay leaves dead channels subnormal, and x86 multiplies those a hundred times slower.

    Beside weights of ordinary size they become the smallest normal number. That moves a product by
    less than 2**-126 of its other factor and, unlike zero, keeps an infinity infinite.
    """
    magnitudes = weights.view(U32) & 0x7FFFFFFF
    subnormal = magnitudes - np.uint32(1) < 0x7FFFFF
    if subnormal.any() and has_ordinary_weights():
        weights[subnormal] = np.copysign(np.float32(2.0**-126), weights[subnormal])

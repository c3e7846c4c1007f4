"""When a convolution is worth computing in Winograd's way, and the transforms for it.

Along one axis, m outputs of an r-tap filter take m + r - 1 products instead of m * r: filter and
input are evaluated as polynomials at a few points, multiplied there, and interpolated (Toom-Cook).
"""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from typing import NamedTuple, TypeAlias

import numpy as np

from stolon.backends.cpu.target import Target
from stolon.codegen.cpu.matmul.panels import Panels, cut_into_panels
from stolon.codegen.cpu.matmul.rows import products_done
from stolon.codegen.cpu.matmul.tile import FLOATS
from stolon.codegen.expressions.lazy import Lazy, likely, typical
from stolon.codegen.expressions.terms import Buffer
from stolon.core.dims import Dim, Shape, ceil_div, product
from stolon.core.dtypes import F32, Array
from stolon.ir.window import Window
from stolon.storage.pieces import is_finite

Matrix: TypeAlias = list[list[float]]

# The finite points for each number of products. These keep rounding small, and pair up as x and -x.
_POINTS = {1: "", 4: "0 1 -1", 6: "0 3/4 -3/4 3/2 -3/2", 8: "0 1 -1 2 -2 1/2 -1/2"}
FEWEST_CHANNELS = 16
CACHED_BYTES = 600 << 10  # weights up to this size stay in the L2 cache
FROM_CACHE, FROM_MEMORY = 8, 32  # multiply-adds in the time that a vector of weights takes to arrive
BLOCK_BYTES = 1250 << 10  # of transformed patches and their sums
FEW_PATCHES, MANY_PATCHES = 24, 66  # that repay reading the weights from the cache, and from memory
SMALLEST_CHUNK = 64
SHARING_FILTERS = 64  # that one transform of a chunk serves
FREE_EXTENT = 96
WORTHWHILE = 0.8
FILTERS_AT_ONCE = 2048  # of one channel each; their transforms stay in the cache


class Transform(NamedTuple):
    """Along one axis: outputs = after @ ((weights @ filter) * (before @ inputs))."""

    before: Matrix
    weights: Matrix
    after: Matrix


@dataclass(frozen=True)
class WinogradPlan:
    window: Window
    transforms: tuple[Transform, ...]
    panels: Panels  # of [chunks * points * channels of a chunk, filters]
    direct: Lazy  # the weights as they were, [taps, channels, filters]
    chunk: int  # the channels that are transformed at once
    span: int  # the panels that are summed together
    most_patches: int  # of a block

    @property
    def lines(self) -> int:
        """Of the result, that one row of patches at each phase of the dilation makes."""
        return len(self.transforms[0].after) * self.window.dilations[0]


def plan_winograd(
    shape: Shape, weights: Lazy, window: Window, target: Target, factors: int
) -> WinogradPlan | None:
    """It must beat direct products, `factors` at a time. It magnifies errors, so it stays in float32."""
    filters, channels = typical(weights.shape[0]), typical(weights.shape[1])
    fits = weights.is_constant and weights.dtype == F32 and set(window.strides) == {1} and len(shape) <= 4
    if not fits or min(filters, channels) < FEWEST_CHANNELS:
        return None
    # A free batch is often 1, where the weights' traffic matters most.
    extents = [_likely(size) for size in window.positions(shape[2:])]
    batch, lanes = shape[0] if isinstance(shape[0], int) else 1, target.lanes

    def cost(points: tuple[int, ...]) -> float:
        """In multiply-adds of one vector. Streaming weights overlaps with computing, but not wholly."""
        is_direct = points == window.sizes
        outputs = [n - size + 1 for n, size in zip(points, window.sizes, strict=True)]
        along = extents if is_direct else map(patches_along, extents, outputs, window.dilations)
        tiles: float = batch * typical(product(along))
        tiles *= products_done(window, shape[2:]) if is_direct else 1
        stored = math.prod(points) * channels * -(-filters // lanes)
        streaming = stored * (FROM_MEMORY if stored * target.vector_bytes > CACHED_BYTES else FROM_CACHE)
        transforming = 7 * math.prod(points) * (channels * -(-filters // SHARING_FILTERS) + filters) / lanes
        return math.hypot(tiles * stored, streaming) + tiles * transforming * (not is_direct)

    long_axes = sum(size > 1 for size in window.sizes)
    counts = (4, 6, 8) if long_axes == 1 else (4, 6)  # the errors of two axes multiply
    choices = [tuple(n if size > 1 else 1 for size in window.sizes) for n in counts if n > max(window.sizes)]
    best = min(choices, key=cost, default=None)
    if not long_axes or best is None or cost(best) >= WORTHWHILE * cost(window.sizes) / factors:
        return None
    array = weights.array()
    if not is_finite(array):
        return None
    transforms = tuple(_toom_cook(n, size) for n, size in zip(best, window.sizes, strict=True))
    points = math.prod(best)
    depth = points * channels
    wanted = FEW_PATCHES if 4 * depth * filters <= CACHED_BYTES else MANY_PATCHES
    room = BLOCK_BYTES // (4 * points)  # for each patch's channels and some of its sums
    chunks = [n for n in range(channels, SMALLEST_CHUNK - 1, -1) if channels % n == 0 and n % lanes == 0]
    roomy = (n for n in (channels, *chunks) if room // (n + SHARING_FILTERS) >= wanted * 3 // 4)
    chunk = next(roomy, min(chunks, default=channels))

    def by_chunk() -> Array:
        by_point = _transformed(array, transforms).reshape(points, -1, chunk, filters)
        return by_point.swapaxes(0, 1).reshape(depth, filters)

    matrix = Buffer(F32, depth * filters, by_chunk)
    untransformed = Buffer(F32, array.size, lambda: array.reshape(filters, channels, -1).T, rarely_read=True)
    direct = Lazy.dense(untransformed, (math.prod(window.sizes), channels, filters))
    panels = cut_into_panels(Lazy.dense(matrix, (depth, filters)), FLOATS, target)
    height, width = panels.tile.rows, panels.tile.width
    span = 1 if chunk == channels else max(SHARING_FILTERS // width, 1)
    patches = max(min(room // (chunk + span * width), wanted) // height, 1) * height
    return WinogradPlan(window, transforms, panels, direct, chunk, span, patches)


def patches_along(extent: Dim, outputs: int, gap: int) -> Dim:
    """A dilated axis is several interleaved plain ones: for each run, a patch at each phase."""
    return ceil_div(extent, outputs * gap) * gap


def _likely(extent: Dim) -> int:
    """Free lengths and sides are often long, but less so once strides have divided them many times."""
    return extent if isinstance(extent, int) else max(1, min(FREE_EXTENT, likely(extent)))


def _transformed(weights: Array, transforms: tuple[Transform, ...]) -> Array:
    """[filters, channels, *taps] as [*points, channels, filters].

    Not through BLAS, whose threads would then spin on the cores that compile kernels.
    """
    filters, channels = weights.shape[:2]
    result = np.empty((*(len(x.weights) for x in transforms), channels, filters), F32)
    step = max(FILTERS_AT_ONCE // filters, 1)
    for first in range(0, channels, step):
        part = np.moveaxis(weights[:, first : first + step], (0, 1), (-1, -2)).astype(np.float64, order="C")
        for transform in transforms:
            part = np.moveaxis(np.einsum("pt,t...->p...", transform.weights, part), 0, -3)
        result[..., first : first + step, :] = part
    return result


@cache
def _toom_cook(count: int, taps: int) -> Transform:
    """The last of the `count` points is infinity, where a polynomial's value is its leading coefficient."""
    points = [Fraction(text) for text in _POINTS[count].split()]

    def with_roots(roots: list[Fraction]) -> list[float]:
        coefficients = np.polynomial.polynomial.polyfromroots([float(root) for root in roots]).tolist()
        return [*coefficients, *[0.0] * (count - len(coefficients))]

    def values(length: int, scales: list[Fraction]) -> Matrix:
        finite = [
            [float(x**i / scale) for i in range(length)] for x, scale in zip(points, scales, strict=True)
        ]
        return [*finite, [float(i == length - 1) for i in range(length)]]

    others = [[y for y in points if y != x] for x in points]
    scales = [
        math.prod((x - y for y in rest), start=Fraction(1)) for x, rest in zip(points, others, strict=True)
    ]
    after = np.transpose(values(count - taps + 1, [Fraction(1)] * len(points))).tolist()
    return Transform([*map(with_roots, others), with_roots(points)], values(taps, scales), after)

"""Work on large constants a piece at a time, so that neither they nor the results are ever resident whole."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain

import numpy as np
from numpy.lib.array_utils import byte_bounds

from stolon.core.dtypes import Array, DType
from stolon.storage.scratch import Box, MappedFile, Scratch, filled, owner_of

PIECE_ELEMENTS = 1 << 18  # not bytes, since work on narrow types often widens them
SMALL_BYTES = 64 << 10  # below this, an array is not worth the bookkeeping


def release(array: Array) -> None:
    """If an array lies in a mapped file, take its pages out of this process. It stays valid."""
    if array.size and isinstance(mapping := owner_of(array), MappedFile):
        mapping.page_out(*byte_bounds(array))


def pieces(array: Array, columns: int = 1) -> Iterator[tuple[Box, Array]]:
    """Views that cover an array, in the order of its memory. Each is released when the next is taken.

    The last axis is cut only at multiples of `columns`.
    """
    units = (*(1,) * (array.ndim - 1), columns)
    pending = [tuple(slice(0, size) for size in array.shape)]
    while pending:
        box = pending.pop()
        piece = array[box] if box else array
        long_axes = [axis for axis, size in enumerate(piece.shape) if size > units[axis]]
        if piece.size <= PIECE_ELEMENTS or not long_axes:
            yield box, piece
            release(piece)
            continue
        axis = max(long_axes, key=lambda axis: abs(array.strides[axis]))
        side, unit = box[axis], units[axis]
        middle = side.start + -(-piece.shape[axis] // unit) // 2 * unit
        for half in (slice(middle, side.stop), slice(side.start, middle)):
            pending.append((*box[:axis], half, *box[axis + 1 :]))


def every_piece(array: Array, holds: Callable[[Array], object]) -> bool:
    verdict = all(holds(piece) for _, piece in pieces(array))
    release(array)
    return verdict


def is_finite(array: Array) -> bool:
    return every_piece(array, lambda piece: np.isfinite(piece).all())


def derive(
    sources: Sequence[Array], shape: tuple[int, ...], dtype: DType, parts: Iterable[tuple[Box, Array]]
) -> Array:
    """An array in C order that is computed from `sources`, and given as parts that cover it."""
    scratch = _scratch_of(sources)
    return scratch.assemble(shape, dtype, parts) if scratch else filled(np.empty(shape, dtype), parts)


def contiguous(array: Array) -> Array:
    return array if array.flags.c_contiguous else derive([array], array.shape, array.dtype, pieces(array))


def elementwise(function: Callable[..., Array], *operands: Array) -> Array:
    """`function(*operands)`. They have one rank, and the result has the layout of the largest."""
    largest = max(operands, key=np.size)
    if largest.size <= PIECE_ELEMENTS or largest.shape != np.broadcast_shapes(*(x.shape for x in operands)):
        return set_aside(function(*operands), operands)
    order = _memory_order(largest)
    turned, guide = [x.transpose(order) for x in operands], largest.transpose(order)

    def part(box: Box) -> tuple[Box, Array]:
        cuts = [np.broadcast_to(x, guide.shape)[box] if x.size > 1 else x for x in turned]
        result = function(*cuts)
        for cut in cuts:
            release(cut)
        return box, result

    parts = (part(box) for box, _ in pieces(guide))
    first = next(parts)
    return derive(operands, guide.shape, first[1].dtype, chain([first], parts)).transpose(np.argsort(order))


def set_aside(result: Array, operands: Sequence[Array]) -> Array:
    """A result that was computed whole, moved to its operands' scratch. A view of one stays as it is."""
    if owner_of(result) is not None:
        return result
    for operand in operands:
        release(operand)
    if result.nbytes < SMALL_BYTES or result.dtype.hasobject or not _scratch_of(operands):
        return result
    order = _memory_order(result)
    turned = result.transpose(order)
    return derive(operands, turned.shape, turned.dtype, pieces(turned)).transpose(np.argsort(order))


def _memory_order(array: Array) -> list[int]:
    return sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))


def _scratch_of(arrays: Sequence[Array]) -> Scratch | None:
    return next((owner.scratch for owner in map(owner_of, arrays) if owner is not None), None)

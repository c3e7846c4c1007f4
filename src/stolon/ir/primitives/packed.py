"""A matmul whose weights are quantised in blocks along the depth, and packed several to a byte."""

from typing import Any

import numpy as np

from stolon.core.dtypes import F32, F64, I16, U8, Array
from stolon.ir.primitive import Kind, Primitive, Type, Typed, expect
from stolon.storage.pieces import derive, pieces

BITS = (2, 4, 8)
BLOCKS = range(16, 1025, 16)  # each is whole vectors of activations, and whole words of weights


def fewest_bits(values: Array) -> tuple[int, int]:
    """The lowest of some bytes, and the bits that hold each less that."""
    low = min(int(piece.min()) for _, piece in pieces(values))
    span = max(int(piece.max()) for _, piece in pieces(values)) - low
    return low, next(bits for bits in BITS if span < 1 << bits)


def packed_levels(values: Array, low: int, bits: int) -> Array:
    """`values - low`, from [columns, blocks, block] to [columns, blocks, bytes]."""
    shifts, (columns, blocks, block) = np.arange(0, 8, bits, dtype=U8), values.shape
    size = block // len(shifts)

    def narrow(piece: Array) -> Array:
        fields = (piece.astype(I16) - low).astype(U8).reshape(*piece.shape[:2], size, -1)
        return np.asarray(np.bitwise_or.reduce(fields << shifts, axis=-1))

    parts = (((*box[:2], slice(0, size)), narrow(piece)) for box, piece in pieces(values, block))
    return derive([values], (columns, blocks, size), U8, parts)


def expanded(levels: Array, scales: Array, zeros: Array, bits: int) -> Array:
    """The weights as float32 [columns, depth], with any padding of the last block."""
    shifts, (columns, blocks, size) = np.arange(0, 8, bits, dtype=U8), levels.shape
    zeros = np.broadcast_to(zeros, scales.shape)

    def widen(piece: Array, where: tuple[slice, ...]) -> Array:
        fields = (piece[..., None] >> shifts & (1 << bits) - 1).reshape(*piece.shape[:2], -1)
        return np.asarray((fields - zeros[where][..., None]) * scales[where][..., None])

    shape = columns, blocks, size * len(shifts)
    parts = (((*box[:2], slice(0, shape[2])), widen(piece, box[:2])) for box, piece in pieces(levels, size))
    return derive([levels], shape, F32, parts).reshape(columns, -1)


def _infer(x: Typed, levels: Typed, scales: Typed, zeros: Typed, *, transposed_to: int = 0, **_: Any) -> Type:
    expect((x.dtype, levels.dtype, scales.dtype, zeros.dtype) == (F32, U8, F32, F32), "the types do not fit")
    return Type(F32, (*x.shape[:-1], transposed_to or levels.shape[0]))


def _multiply(
    x: Array, levels: Array, scales: Array, zeros: Array, *, bits: int, transposed_to: int = 0, **_: Any
) -> Array:
    weights = expanded(levels, scales, zeros, bits)[:, : transposed_to or x.shape[-1]].astype(F64)
    return np.asarray(x.astype(F64) @ (weights if transposed_to else weights.T)).astype(F32)


PRIMITIVES = (
    # [..., depth] by constant levels [columns, blocks, bytes], low bits first. A weight is
    # (level - zero) * scale, with scales [columns, blocks] and zeros of that shape or [1, 1].
    # With `may_round`, a kernel may first round each block of a row to 8 bits.
    # With `transposed_to`, as in a backward pass, it takes [..., columns] and gives that many of the depth.
    Primitive("packed_dot", Kind.KERNEL, _infer, _multiply),
)

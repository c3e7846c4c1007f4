"""The com.microsoft operators whose weights are quantised in blocks, and packed several to a byte."""

from collections.abc import Callable

from stolon.core.dims import Dim, product
from stolon.core.dtypes import F32, I64, U8, is_float
from stolon.frontend.operators.quantization import as_bytes, dequantize, dequantize_blocks
from stolon.frontend.registry import operator
from stolon.ir import ops, quantized
from stolon.ir.graph import Builder, Value
from stolon.ir.primitive import expect
from stolon.ir.primitives.packed import BITS, BLOCKS
from stolon.ir.quantized import unpack

_INTEGER_ACCURACY = 4  # the level that allows activations of 8 bits

# What the 16 codes of bitsandbytes stand for: a tiny float with its sign first, and a normal's quantiles.
_FP4 = [sign * level for sign in (1, -1) for level in (0.0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)]
_NF4 = [
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
]


@operator("MatMulNBits", domain="com.microsoft")
def matmul_n_bits(
    a: Value,
    packed: Value,
    scales: Value,
    zeros: Value | None = None,
    block_of_row: Value | None = None,
    bias: Value | None = None,
    *,
    k: int,
    n: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,  # the least precision that is allowed
    weight_prepacked: int = 0,
) -> Value:
    expect(not weight_prepacked, "weights that were prepacked for CUDA are not supported")
    expect(block_size > 0, f"block_size cannot be {block_size}")
    blocks, y = -(-k // block_size), None
    if any(a.builder.assume.equal(size, 0) for size in packed.shape):  # stands for a projection left out
        y = ops.full(a.builder, (*a.shape[:-1], n), 0, F32)
    else:
        x = ops.widen(ops.with_shape(a, (*a.shape[:-1], k), "the inner sizes of a matmul differ"))
        scales, zeros = ops.reshape(scales, (n, blocks)), zero_points(a.builder, zeros, (n, blocks), bits)
        if block_of_row is None and bits in BITS and block_size in BLOCKS:
            levels = ops.reshape(packed, (n, blocks, block_size * bits // 8))
            y = quantized.packed_matmul(x, levels, scales, zeros, bits, accuracy_level == _INTEGER_ACCURACY)
        if y is None:
            levels = ops.reshape(unpack(packed, bits), (n, blocks, block_size))
            y = ops.matmul(x, _expanded(levels, scales, zeros, block_of_row, k))
    if bias is not None:
        y = y + ops.widen(ops.with_shape(bias, (n,), "the bias needs one element for each column"))
    return ops.cast(y, a.dtype)


def _expanded(levels: Value, scales: Value, zeros: Value, block_of_row: Value | None, depth: int) -> Value:
    """Float32 weights, as [depth, columns]."""
    columns, scales, zeros = levels.shape[0], ops.unsqueeze(scales, -1), ops.unsqueeze(zeros, -1)
    if block_of_row is not None:
        levels = ops.narrow(ops.reshape(levels, (columns, product(levels.shape[1:]), 1)), 1, 0, depth)
        block_of_row = ops.narrow(block_of_row, 0, 0, depth)
        scales, zeros = (
            x if x.shape[1] == 1 else ops.gather(x, block_of_row, axis=1) for x in (scales, zeros)
        )
    weights = dequantize(ops.cast(levels, zeros.dtype), scales, zeros)
    weights = ops.narrow(ops.reshape(weights, (columns, product(levels.shape[1:]))), 1, 0, depth)
    return ops.move_axis(weights, 0, 1)


@operator("MatMulBnb4", domain="com.microsoft")
def matmul_bnb4(
    a: Value,
    packed: Value,
    scales: Value,
    *,
    k: int,
    n: int,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,
    trans_b: int = 1,
) -> Value:
    """The blocks run on from one row of the weights into the next, and a byte has its high bits first."""
    expect(block_size > 0, f"block_size cannot be {block_size}")
    expect(quant_type in (0, 1), f"quant_type is 0 for FP4 or 1 for NF4, not {quant_type}")
    expect(packed.dtype == U8 and a.rank > 0, f"cannot multiply {a} by {packed}")
    blocks, flat = -(-n * k // block_size), ops.reshape(packed, (product(packed.shape), 1))
    # Each step on the weights is folded and counts towards the limit on that, so there are few.
    codes = ops.concat([flat / 16, flat & 15], 1)
    scales = ops.narrow(ops.reshape(ops.widen(scales), (product(scales.shape), 1)), 0, 0, blocks)
    table = a.builder.constant(_NF4 if quant_type else _FP4, F32)
    a.builder.assume.require_at_most(n * k, product(codes.shape), "there are too few weights")
    weights = _refitted(ops.gather(table, _refitted(codes, blocks, block_size)) * scales, n, k)
    rows = ops.reshape(ops.widen(a), (product(a.shape[:-1]), a.shape[-1]))
    y = ops.matmul(rows, ops.move_axis(weights, 0, 1) if trans_b else weights)
    return ops.cast(ops.reshape(y, (*a.shape[:-1], y.shape[1])), a.dtype)


def _refitted(x: Value, rows: int, columns: int) -> Value:
    """The elements of `x` in order, cut short or followed by zeros."""
    count = x.builder.assume.concrete(product(x.shape))
    if count != rows * columns:
        kept = ops.narrow(ops.reshape(x, (count,)), 0, 0, min(count, rows * columns))
        x = ops.concat([kept, ops.full(x.builder, (max(rows * columns - count, 0),), 0, x.dtype)], 0)
    return ops.reshape(x, (rows, columns))


@operator("GatherBlockQuantized", domain="com.microsoft")
def gather_block_quantized(
    table: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    axis, blocked = ops.axis_of(gather_axis, table.rank), ops.axis_of(quantize_axis, table.rank)
    expect(axis < blocked, "gathering along or after the quantised axis is not supported")
    expect(scales.rank == table.rank, f"the scales {scales} do not fit {table}")
    count, indices = table.shape[axis], ops.cast(indices, I64)
    inside = (indices >= -count) & (indices < count)

    def picked(x: Value, gather: Callable[..., Value] = ops.gather) -> Value:
        x = ops.broadcast_to(x, (*table.shape[: axis + 1], *x.shape[axis + 1 :]))
        return gather(x, ops.where(inside, indices, 0), axis=axis)

    if table.dtype == U8:
        levels = unpack(picked(table), bits)
        # A byte for each, so that a matmul which shares the table also has its zero points.
        given, zeros = zeros, zero_points(table.builder, zeros, scales.shape, bits)
        zeros = ops.reshape(zeros, ()) if given is None else picked(zeros)
    else:
        levels = picked(as_bytes(table), quantized.gather_levels)
        zeros = table.builder.constant(0, levels.dtype) if zeros is None else picked(as_bytes(zeros))
    scales = picked(scales)
    block = block_size or table.builder.assume.concrete(table.shape[blocked])
    y = dequantize_blocks(levels, scales, zeros, blocked + indices.rank - 1, block)
    inside = ops.reshape(inside, (*indices.shape, *(1,) * (table.rank - axis - 1)))
    return ops.cast(ops.where(inside, y, 0), scales.dtype)


def zero_points(builder: Builder, given: Value | None, shape: tuple[Dim, ...], bits: int) -> Value:
    """One for each block, or the middle of the range for all. Each row of packed ones starts a new byte."""
    expect(bits in BITS, f"values of {bits} bits are not supported, only of 2, 4 or 8")
    if given is None:
        return ops.reshape(builder.constant(2 ** (bits - 1), U8), (1,) * len(shape))
    if is_float(given.dtype):
        return ops.reshape(given, shape)
    rows = ops.reshape(given, (*shape[:-1], (shape[-1] * bits + 7) // 8))
    return ops.narrow(unpack(rows, bits), -1, 0, shape[-1])

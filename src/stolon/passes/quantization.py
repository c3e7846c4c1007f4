"""The QDQ form. Dequantisation moves past views and gathers, and into the scale of an integer matmul."""

import math

import numpy as np

from stolon.core.dims import Shape, product
from stolon.core.dtypes import F32
from stolon.ir import ops, quantized
from stolon.ir.graph import Node, Value
from stolon.ir.primitives.packed import BLOCKS, fewest_bits, packed_levels
from stolon.passes.rewrite import Rewriter
from stolon.storage.pieces import elementwise

DEEPEST = (2**31 - 1) // 255**2  # a longer sum could overflow int32, where the model's floats would not
LONGEST_BLOCK = 128


def dequantize_after_views(new: Rewriter, node: Node, source: Value) -> Value | None:
    if source.op != "dequantize":
        return None
    if node.op == "transpose":
        return quantized.dequantize(*(ops.transpose(x, node.attrs["order"]) for x in source.node.inputs))
    x, *parameters = source.node.inputs
    scale, zero = (_reshaped(parameter, x.shape, node.output.shape) for parameter in parameters)
    if scale is None or zero is None:
        return None
    return quantized.dequantize(new.builder.emit("reshape", x, **node.attrs), scale, zero)


def _reshaped(parameter: Value, old: Shape, shape: Shape) -> Value | None:
    """A parameter of a tensor that is reshaped, if it varies along at most one axis, and that survives."""
    varying = [axis for axis, size in enumerate(parameter.shape) if size != 1]
    if not varying:
        return ops.reshape(parameter, ())
    if len(varying) == 1 and 0 not in old:
        (source,) = varying
        for axis, size in enumerate(shape):
            if size == old[source] and product(shape[:axis]) == product(old[:source]):
                return ops.reshape(parameter, (size, *(1,) * (len(shape) - axis - 1)))
    return None


def dequantize_after_gather(new: Rewriter, node: Node, table: Value, *indices: Value) -> Value | None:
    """An embedding table stays quantised."""
    if len(indices) != 1:
        return None
    (index,), axis = indices, node.attrs["axis"]
    source = table.node.inputs[0] if table.op == "reshape" else table  # rows may be split into blocks
    if source.op != "dequantize" or source.shape[: axis + 1] != table.shape[: axis + 1]:
        return None

    def picked(parameter: Value) -> Value:
        if parameter.shape[axis] != 1:
            return ops.gather(parameter, index, axis=axis)
        before, after = parameter.shape[:axis], parameter.shape[axis + 1 :]
        return ops.reshape(parameter, (*before, *(1,) * index.rank, *after))

    x, scale, zero = source.node.inputs
    rows = quantized.dequantize(quantized.gather_levels(x, index, axis=axis), picked(scale), picked(zero))
    return ops.reshape(rows, node.output.shape)


def multiply_bytes(new: Rewriter, node: Node, left: Value, right: Value) -> Value | None:
    """A contraction with quantised weights. One of two activations stays in floats, and may be attention."""
    if left.op != "dequantize" or right.op != "dequantize":
        return None
    (a, a_scale, a_zero), (b, b_scale, b_zero) = left.node.inputs, right.node.inputs
    depth = a.shape[-1] if node.op == "dot" else product(b.shape[1:])
    if (a.array is None and b.array is None) or not isinstance(depth, int) or depth > DEEPEST:
        return None
    if node.op == "dot":
        if {a_scale.shape[-1], a_zero.shape[-1], b_scale.shape[-2], b_zero.shape[-2]} != {1}:
            return None
        return quantized.scaled(quantized.matmul(a, a_zero, b, b_zero), a_scale, b_scale)
    if {*a_scale.shape, *a_zero.shape, *b_scale.shape[1:], *b_zero.shape[1:]} != {1}:
        return None
    total = quantized.conv(a, ops.reshape(a_zero, ()), b, b_zero, **node.attrs)
    return quantized.scaled(total, a_scale, quantized.by_filter(b_scale, b))


def keep_blocks_packed(new: Rewriter, node: Node, left: Value, right: Value) -> Value | None:
    """Weights that are dequantised in blocks along the depth go into the fewest bits that hold them."""
    source = right
    while source.op == "reshape":
        (source,) = source.node.inputs
    if source.op != "dequantize" or source.rank != 3 or product(right.shape[:-2]) != 1:
        return None
    return _packed_matmul(left, *source.node.inputs) if source.shape[-1] == right.shape[-1] else None


def keep_columns_packed(new: Rewriter, node: Node, left: Value, right: Value) -> Value | None:
    """So do those with one scale for each column, if the rows are floats. The scale is repeated in blocks."""
    if right.op != "dequantize" or left.op == "dequantize" or product(right.shape[:-2]) != 1:
        return None
    x, scale, zero = (operand.array for operand in right.node.inputs)
    if x is None or scale is None or zero is None or {scale.shape[-2], zero.shape[-2]} != {1}:
        return None
    depth, columns = x.shape[-2:]
    if (block := math.gcd(depth, LONGEST_BLOCK)) not in BLOCKS:
        return None
    parameters = (np.broadcast_to(p.ravel(), (depth // block, 1, columns)) for p in (scale, zero))
    return _packed_matmul(
        left, *map(new.builder.constant, (x.reshape(depth // block, block, columns), *parameters))
    )


def _packed_matmul(left: Value, x: Value, scale: Value, zero: Value) -> Value | None:
    blocks, block, columns = x.shape
    is_blocked = scale.shape == (blocks, 1, columns) and zero.shape in (scale.shape, (1, 1, 1))
    if x.array is None or not is_blocked or block not in BLOCKS or not x.array.size:
        return None
    low, bits = fewest_bits(x.array)
    levels = left.builder.constant(packed_levels(x.array.transpose(2, 0, 1), low, bits))
    scales, zeros = (ops.transpose(ops.squeeze(ops.cast(p, F32), 1), (1, 0)) for p in (scale, zero))
    return quantized.packed_matmul(left, levels, scales, zeros - low, bits, may_round=False)


def decompose_dequantize(new: Rewriter, node: Node, x: Value, scale: Value, zero: Value) -> Value | None:
    arrays = [operand.array for operand in (x, scale, zero) if operand.array is not None]
    if len(arrays) == len(node.inputs):  # in one step, since the builder keeps every constant on the way
        return new.builder.constant(elementwise(lambda *parts: node.primitive.run(parts, {})[0], *arrays))
    return ops.cast(quantized.centred(x, zero), F32) * scale

"""Matmuls and convolutions of quantised operands."""

from typing import Any

from stolon.core.dtypes import F32, is_float
from stolon.frontend.operators.convolution import biased, conv_window
from stolon.frontend.operators.quantization import (
    along_axis,
    dequantize,
    is_single,
    quantize,
    quantize_dynamically,
    zero_point,
)
from stolon.frontend.registry import operator
from stolon.ir import ops, quantized
from stolon.ir.graph import Value
from stolon.ir.primitive import expect


@operator("MatMulInteger", since=10)
def matmul_integer(a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    expect(a.rank > 0 and b.rank > 0, "a matrix product cannot take a scalar")
    if b.rank == 1:
        return ops.squeeze(matmul_integer(a, ops.unsqueeze(b, -1), a_zero, b_zero), -1)
    if a.rank == 1:
        return ops.squeeze(matmul_integer(ops.unsqueeze(a, 0), b, a_zero, b_zero), -2)
    a_zero, b_zero = zero_point(a_zero, a), zero_point(b_zero, b)
    return quantized.matmul(a, _by_row(a_zero, a), b, _by_column(b_zero, b))


@operator("MatMulIntegerToFloat", domain="com.microsoft")
def matmul_integer_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    y = quantized.scaled(matmul_integer(a, b, a_zero, b_zero), *_scales(a, a_scale, b, b_scale))
    return ops.cast(y if bias is None else y + ops.widen(bias), a_scale.dtype)


@operator("DynamicQuantizeMatMul", domain="com.microsoft")
def dynamic_quantize_matmul(
    a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    a, a_scale, a_zero = quantize_dynamically(a)
    return matmul_integer_to_float(a, b, a_scale, b_scale, a_zero, b_zero, bias)


@operator("QLinearMatMul", since=10)
def qlinear_matmul(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    if is_float(a.dtype) or is_float(b.dtype):
        rows = dequantize(a, _by_row(a_scale, a), _by_row(a_zero, a))
        y = ops.matmul(rows, dequantize(b, _by_column(b_scale, b), _by_column(b_zero, b)))
        return quantize(y, ops.widen(_by_row(y_scale, y)), _by_row(y_zero, y))
    y = matmul_integer(a, b, a_zero, b_zero)
    factor = quantized.rescaling(*_scales(a, a_scale, b, b_scale), ops.widen(_by_row(y_scale, y)))
    return _requantize(y, factor, _by_row(y_zero, y))


@operator("QGemm", domain="com.microsoft")
def qgemm(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    c: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    alpha: float = 1.0,
    trans_a: int = 0,
    trans_b: int = 0,
) -> Value:
    expect(a.rank == b.rank == 2, f"needs two matrices, got {a} and {b}")
    expect((y_scale is None) == (y_zero is None), "y_scale and y_zero_point come together")
    a, b = (ops.move_axis(x, 0, 1) if flipped else x for x, flipped in ((a, trans_a), (b, trans_b)))
    y = matmul_integer(a, b, a_zero, b_zero)
    y = y if c is None else y + ops.broadcast_to(c, y.shape)
    scales = _scales(a, a_scale * alpha, b, b_scale)
    if y_scale is None or y_zero is None:
        return quantized.scaled(y, *scales)
    return _requantize(y, quantized.rescaling(*scales, ops.reshape(y_scale, ())), ops.reshape(y_zero, ()))


@operator("ConvInteger", since=10)
def conv_integer(
    x: Value,
    weights: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    *,
    group: int = 1,
    **geometry: Any,
) -> Value:
    window = conv_window(x, weights, **geometry)
    x_zero = ops.reshape(zero_point(x_zero, x), ())
    w_zero = along_axis(zero_point(w_zero, weights), weights, 0)
    return quantized.conv(x, x_zero, weights, w_zero, window, group)


@operator("QLinearConv", since=10)
def qlinear_conv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    weights: Value,
    w_scale: Value,
    w_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
    **attributes: Any,
) -> Value:
    y = biased(conv_integer(x, weights, x_zero, w_zero, **attributes), bias)
    w_scale = quantized.by_filter(along_axis(w_scale, weights, 0), weights)
    factor = quantized.rescaling(ops.reshape(x_scale, ()), w_scale, ops.reshape(y_scale, ()))
    return _requantize(y, factor, ops.reshape(y_zero, ()))


def _requantize(total: Value, factor: Value, zero: Value) -> Value:
    return quantize(ops.cast(total, F32) * factor, total.builder.constant(1, F32), zero)


def _scales(a: Value, a_scale: Value, b: Value, b_scale: Value) -> tuple[Value, Value]:
    """The two scales, shaped to broadcast against `a @ b`."""
    rows, columns = ops.widen(_by_row(a_scale, a)), ops.widen(_by_column(b_scale, b))
    if b.rank == 1 and rows.rank:
        rows = ops.squeeze(rows, -1)
    if a.rank == 1 and columns.rank:
        columns = ops.squeeze(columns, -2)
    return rows, columns


def _by_row(parameter: Value, matrix: Value) -> Value:
    return _constant_along(ops.unsqueeze(parameter, 1) if parameter.rank == 1 else parameter, matrix, -1)


def _by_column(parameter: Value, matrix: Value) -> Value:
    return _constant_along(parameter, matrix, -2)


def _constant_along(parameter: Value, matrix: Value, axis: int) -> Value:
    if is_single(parameter):
        return ops.reshape(parameter, ())
    expect(max(parameter.rank, 2) <= matrix.rank, f"the parameter {parameter} does not fit {matrix}")
    shape = list(matrix.shape)
    shape[axis] = 1
    return matrix.builder.conform(parameter, tuple(shape))

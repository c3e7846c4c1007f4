"""The com.microsoft operators on quantised tensors: in floats between a dequantisation and its inverse."""

from typing import Any

from stolon.frontend.operators.quantization import dequantize, quantize, zero_point
from stolon.frontend.registry import Context, operator
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.ir.primitive import expect

_OPSET = 19  # of the standard operators that these stand for


def _standard(context: Context, *inputs: Value, opset: int = _OPSET, **attributes: Any) -> Value:
    """The standard operator that is named as this one is, without the prefix."""
    return context.lower_standard(context.op_type.removeprefix("QLinear"), opset, *inputs, **attributes)


def _real(x: Value, scale: Value, zero: Value | None) -> Value:
    return dequantize(x, ops.reshape(scale, ()), ops.reshape(zero_point(zero, x), ()))


def _like(model: Value, y: Value, scale: Value, zero: Value | None) -> Value:
    return quantize(y, ops.reshape(scale, ()), ops.reshape(zero_point(zero, model), ()))


@operator("QLinearAdd", "QLinearMul", domain="com.microsoft")
def binary(
    context: Context,
    a: Value,
    a_scale: Value,
    a_zero: Value | None,
    b: Value,
    b_scale: Value,
    b_zero: Value | None,
    y_scale: Value,
    y_zero: Value | None = None,
) -> Value:
    y = _standard(context, _real(a, a_scale, a_zero), _real(b, b_scale, b_zero))
    return _like(a, y, y_scale, y_zero)


@operator("QLinearSigmoid", "QLinearLeakyRelu", domain="com.microsoft")
@operator("QLinearAveragePool", "QLinearGlobalAveragePool", domain="com.microsoft")
def unary(
    context: Context,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    y_scale: Value,
    y_zero: Value | None = None,
    *,
    channels_last: int = 0,
    **attributes: Any,
) -> Value:
    real = _real(x, x_scale, x_zero)
    y = _standard(context, ops.move_axis(real, -1, 1) if channels_last else real, **attributes)
    return _like(x, ops.move_axis(y, 1, -1) if channels_last else y, y_scale, y_zero)


@operator("QLinearSoftmax", domain="com.microsoft")
def softmax(context: Context, *inputs: Any, opset: int, axis: int = -1) -> Value:
    """The last axis is the default even where that of `opset` is another."""
    return unary(context, *inputs, opset=opset, axis=axis)


@operator("QLinearConcat", domain="com.microsoft")
def concat(y_scale: Value, y_zero: Value, *inputs: Value, axis: int) -> Value:
    expect(len(inputs) > 0 and len(inputs) % 3 == 0, "each part needs a scale and a zero point")
    reals = (_real(*inputs[start : start + 3]) for start in range(0, len(inputs), 3))
    return ops.concat([_like(y_zero, real, y_scale, y_zero) for real in reals], axis)


@operator("QLinearWhere", domain="com.microsoft")
def where(
    condition: Value,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    y = ops.where(condition, _real(a, a_scale, a_zero), _real(b, b_scale, b_zero))
    return _like(a, y, y_scale, y_zero)

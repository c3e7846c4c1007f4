"""The com.microsoft operators on quantised tensors: in floats between a dequantisation and its inverse."""

import dataclasses
from collections.abc import Callable
from typing import Any

from stolon.frontend import registry
from stolon.frontend.operators.quantization import dequantize, quantize, zero_point
from stolon.frontend.registry import Context, operator
from stolon.frontend.signatures import checked
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.ir.primitive import Mismatch, expect

_OPSET = 19  # of the standard operators that these stand for


def _standard(context: Context, *inputs: Value, opset: int = _OPSET, **attributes: Any) -> Value:
    """The standard operator that is named as this one is, without the prefix."""
    name = context.op_type.removeprefix("QLinear")
    lowering: Callable[..., Value] | None = registry.find("", name, opset)
    if lowering is None:
        raise Mismatch(f"opset {opset} has no {name}")
    return lowering(dataclasses.replace(context, op_type=name, opset=opset), *inputs, **attributes)


def _real(context: Context, x: Value, scale: Value, zero: Value | None) -> Value:
    return dequantize(x, ops.reshape(scale, ()), ops.reshape(zero_point(zero, context, x.dtype), ()))


def _like(context: Context, model: Value, y: Value, scale: Value, zero: Value | None) -> Value:
    return quantize(y, ops.reshape(scale, ()), ops.reshape(zero_point(zero, context, model.dtype), ()))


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
    y = _standard(context, _real(context, a, a_scale, a_zero), _real(context, b, b_scale, b_zero))
    return _like(context, a, y, y_scale, y_zero)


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
    real = _real(context, x, x_scale, x_zero)
    y = _standard(context, ops.move_axis(real, -1, 1) if channels_last else real, **attributes)
    return _like(context, x, ops.move_axis(y, 1, -1) if channels_last else y, y_scale, y_zero)


@operator("QLinearSoftmax", domain="com.microsoft")
def softmax(context: Context, *inputs: Any, opset: int, axis: int = -1) -> Value:
    """The last axis is the default even where that of `opset` is another."""
    return checked(unary)(context, *inputs, opset=opset, axis=axis)


@operator("QLinearConcat", domain="com.microsoft")
def concat(context: Context, y_scale: Value, y_zero: Value, *inputs: Value, axis: int) -> Value:
    expect(len(inputs) > 0 and len(inputs) % 3 == 0, "each part needs a scale and a zero point")
    reals = (_real(context, *inputs[start : start + 3]) for start in range(0, len(inputs), 3))
    return ops.concat([_like(context, y_zero, real, y_scale, y_zero) for real in reals], axis)


@operator("QLinearWhere", domain="com.microsoft")
def where(
    context: Context,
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
    y = ops.where(condition, _real(context, a, a_scale, a_zero), _real(context, b, b_scale, b_zero))
    return _like(context, a, y, y_scale, y_zero)

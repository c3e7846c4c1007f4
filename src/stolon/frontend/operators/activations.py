"""Activation functions."""

import math

from stolon.core.dtypes import F64, is_integer
from stolon.frontend.registry import operator
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.ir.primitive import expect


@operator("Relu")
def relu(x: Value) -> Value:
    return ops.maximum(x, 0)


@operator("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float | Value = 0.01) -> Value:
    return ops.where(x <= 0, x * alpha, x)


@operator("PRelu")
def parametric_relu(x: Value, slope: Value) -> Value:
    return leaky_relu(x, alpha=slope)


@operator("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.where(x > alpha, x, 0)


@operator("Elu")
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.where(x <= 0, _scaled(ops.apply("expm1", x), alpha), x)


@operator("Selu")
def selu(x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Value:
    return elu(x, alpha=alpha) * gamma


@operator("Celu")
def celu(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.where(x < 0, ops.apply("expm1", x / alpha) * alpha, x)


@operator("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return ops.clip(x * alpha + beta, 0, 1)


@operator("HardSwish")
def hard_swish(x: Value) -> Value:
    return x * hard_sigmoid(x, alpha=1 / 6)


@operator("Softsign")
def softsign(x: Value) -> Value:
    return x / (abs(x) + 1)


@operator("Softplus")
def softplus(x: Value) -> Value:
    """log(1 + exp(x)), arranged so that the exponential cannot overflow. `abs` would have no slope at 0."""
    return ops.maximum(x, 0) + ops.apply("log1p", ops.exp(ops.where(x > 0, -x, x)))


@operator("Mish")
def mish(x: Value) -> Value:
    return x * ops.apply("tanh", softplus(x))


@operator("Shrink")
def shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    y = ops.cast(x, F64) if is_integer(x.dtype) else x  # the attributes may be fractions
    return ops.cast(ops.where(y < -lambd, y + bias, ops.where(y > lambd, y - bias, 0)), x.dtype)


@operator("Swish")
def swish(x: Value, *, alpha: float = 1.0) -> Value:
    return x * ops.apply("sigmoid", _scaled(x, alpha))


@operator("Gelu")
def gelu(x: Value, *, approximate: str = "none") -> Value:
    expect(approximate in ("none", "tanh"), f"the approximation is none or tanh, not {approximate!r}")
    if approximate == "none":
        return x * (ops.apply("erf", x * math.sqrt(0.5)) * 0.5 + 0.5)
    # (1 + tanh(u)) / 2 is sigmoid(2u), which is shorter and keeps its precision far below zero.
    slope = 2 * math.sqrt(2 / math.pi)
    return x * ops.apply("sigmoid", x * (x * x * (0.044715 * slope) + slope))


@operator("SwiGLU")
def swiglu(gate: Value, x: Value, *, alpha: float = 1.0) -> Value:
    return swish(gate, alpha=alpha) * ops.with_shape(x, gate.shape, "the gate and the value must match")


@operator("GeGLU")
def geglu(gate: Value, x: Value, *, approximate: str = "none") -> Value:
    x = ops.with_shape(x, gate.shape, "the gate and the value must match")
    return gelu(gate, approximate=approximate) * x


def _scaled(x: Value, factor: float) -> Value:
    return x if factor == 1 else x * factor

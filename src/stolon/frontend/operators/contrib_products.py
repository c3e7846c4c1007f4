"""The com.microsoft products that end in an activation, which ONNX Runtime's optimiser saves."""

from collections.abc import Sequence
from typing import Any

from stolon.frontend.operators.convolution import conv
from stolon.frontend.operators.linear import gemm
from stolon.frontend.registry import Context, operator
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.ir.primitive import expect

_OPSET = 17  # whose meanings the activations have
_PARAMETERS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


@operator("FusedConv", domain="com.microsoft")
def fused_conv(
    context: Context,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **geometry: Any,
) -> Value:
    y = conv(x, weights, bias, **geometry)
    if residual is not None:
        y = y + ops.with_shape(residual, y.shape, "the residual does not match the result")
    if activation == "Clip":
        expect(len(activation_params) == 2, "Clip needs two activation_params")
        return ops.clip(y, *activation_params)
    named = zip(_PARAMETERS.get(activation, ()), activation_params, strict=False)
    return _activated(context, y, activation, dict(named))


@operator("FusedGemm", domain="com.microsoft")
def fused_gemm(
    context: Context,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **options: Any,
) -> Value:
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    named = {name: number for name in _PARAMETERS.get(activation, ()) if (number := given[name]) is not None}
    return _activated(context, gemm(context, a, b, c, **options), activation, named)


def _activated(context: Context, x: Value, name: str, parameters: dict[str, float]) -> Value:
    expect(name in ("", *_PARAMETERS), f"the activation cannot be {name!r}")
    return context.lower_standard(name, _OPSET, x, **parameters) if name else x

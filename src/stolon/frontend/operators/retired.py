"""Operators that left the standard at opset 10, and live on in model zoos."""

from collections.abc import Sequence

from stolon.frontend.operators.activations import softplus
from stolon.frontend.registry import operator
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.ir.primitive import expect


@operator("Affine")
def affine(x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return x * alpha + beta


@operator("Scale")
def scaled(x: Value, *, scale: float = 1.0) -> Value:
    return x * scale


@operator("ScaledTanh")
def scaled_tanh(x: Value, *, alpha: float, beta: float) -> Value:
    return ops.apply("tanh", x * beta) * alpha


@operator("ParametricSoftplus")
def parametric_softplus(x: Value, *, alpha: float, beta: float) -> Value:
    return softplus(x * beta) * alpha


@operator("ImageScaler")
def image_scaler(x: Value, *, scale: float = 1.0, bias: Sequence[float] = ()) -> Value:
    expect(x.rank >= 4, f"needs images, got {x}")
    if not bias:
        return x * scale
    x.builder.assume.require_equal(len(bias), x.shape[1], "each channel needs a bias")
    biases = x.builder.constant(bias, ops.widen(x).dtype)
    return ops.cast(ops.widen(x) * scale + ops.unsqueeze(biases, *range(1, x.rank - 1)), x.dtype)


@operator("Crop")
def crop(x: Value, *, border: Sequence[int], scale: Sequence[int] = ()) -> Value:
    """`scale` is the height and the width to keep, in place of the right and bottom borders."""
    expect(x.rank == 4, f"needs images, got {x}")
    expect(len(border) == 4 and min(border) >= 0, f"the border cannot be {list(border)}")
    expect(len(scale) in (0, 2), f"the scale must be a height and a width, got {list(scale)}")
    left, top, right, bottom = border
    height, width = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    return ops.narrow(ops.narrow(x, 2, top, height), 3, left, width)

"""Operators that left the standard at opset 10, and live on in model zoos."""

from collections.abc import Sequence

from stolon.frontend.operators.activations import activation, softplus
from stolon.frontend.operators.slicing import slice_
from stolon.frontend.registry import Context, operator
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.ir.primitive import expect


@activation("Affine")
def affine(x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return x * alpha + beta


@activation("Scale")
def scaled(x: Value, *, scale: float = 1.0) -> Value:
    return x * scale


@activation("ScaledTanh")
def scaled_tanh(x: Value, *, alpha: float, beta: float) -> Value:
    return ops.apply("tanh", x * beta) * alpha


@activation("ParametricSoftplus")
def parametric_softplus(x: Value, *, alpha: float, beta: float) -> Value:
    return softplus(x * beta) * alpha


@activation("ImageScaler")
def image_scaler(x: Value, *, scale: float = 1.0, bias: Sequence[float] = ()) -> Value:
    expect(x.rank >= 4, f"needs images, got {x}")
    if not bias:
        return x * scale
    x.builder.assume.require_equal(len(bias), x.shape[1], "each channel needs a bias")
    return x * scale + ops.unsqueeze(x.builder.constant(bias, x.dtype), *range(1, x.rank - 1))


@operator("Crop")
def crop(_: Context, x: Value, *, border: Sequence[int], scale: Sequence[int] = ()) -> Value:
    """`scale` is the height and the width to keep, in place of the right and bottom borders."""
    expect(x.rank == 4, f"needs images, got {x}")
    expect(len(border) == 4 and min(border) >= 0, f"the border cannot be {list(border)}")
    expect(len(scale) in (0, 2), f"the scale must be a height and a width, got {list(scale)}")
    left, top, right, bottom = border
    height, width = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    return ops.narrow(ops.narrow(x, 2, top, height), 3, left, width)


@operator("DynamicSlice")
def dynamic_slice(context: Context, x: Value, starts: Value, ends: Value, axes: Value | None = None) -> Value:
    return slice_(context, x, starts, ends, axes)

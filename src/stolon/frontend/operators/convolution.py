"""Convolutions."""

from collections.abc import Sequence

from stolon.frontend.operators.sliding import per_channel, read_window
from stolon.frontend.registry import Context, operator
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.ir.primitive import expect


@operator("Conv")
def conv(
    _: Context,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Value:
    window = read_window(x.shape[2:], kernel_of(weights, kernel_shape), strides, dilations, pads, auto_pad)
    return ops.cast(biased(ops.conv(ops.widen(x), ops.widen(weights), window, group), bias), x.dtype)


def kernel_of(weights: Value, declared: Sequence[int] = ()) -> tuple[int, ...]:
    sizes = tuple(weights.builder.assume.concrete(size) for size in weights.shape[2:])
    expect(tuple(declared) in ((), sizes), f"kernel_shape is {list(declared)}, but the weights are {weights}")
    return sizes


def biased(y: Value, bias: Value | None) -> Value:
    return y if bias is None else y + per_channel(ops.widen(bias), y, "the bias")

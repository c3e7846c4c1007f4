"""The com.microsoft fusions of norms, activations, matmuls and convolutions, taken apart again."""

from collections.abc import Callable, Sequence
from typing import Any

from stolon.core.dtypes import F32, I32
from stolon.frontend.operators.activations import gelu, swish
from stolon.frontend.operators.convolution import conv
from stolon.frontend.operators.linear import gemm
from stolon.frontend.operators.normalization import layer_normalization, simplified_layer_normalization
from stolon.frontend.operators.quantization import dequantize
from stolon.frontend.registry import Context, operator
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.ir.primitive import Mismatch, expect

_OPSET = 17  # whose meanings the activations have
_PARAMETERS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


@operator("Gelu", "BiasGelu", "FastGelu", domain="com.microsoft")
def biased_gelu(context: Context, x: Value, bias: Value | None = None) -> Value:
    approximate = "tanh" if context.op_type == "FastGelu" else "none"
    return ops.cast(gelu(_sum(x, bias), approximate=approximate), x.dtype)


@operator("GemmFastGelu", domain="com.microsoft")
def gemm_fast_gelu(x: Value, weights: Value, bias: Value | None = None) -> Value:
    y = _sum(ops.matmul(ops.widen(x), ops.widen(weights)), bias)
    return ops.cast(gelu(y, approximate="tanh"), x.dtype)


@operator("QuickGelu", domain="com.microsoft")
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return swish(x, alpha=alpha)


@operator("FusedMatMul", "TransposeMatMul", domain="com.microsoft")
def fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    trans_a: int = 0,
    trans_b: int = 0,
    trans_batch_a: int = 0,
    trans_batch_b: int = 0,
) -> Value:
    def arranged(x: Value, batch_first: int, transposed: int) -> Value:
        x = ops.move_axis(x, 0, -2) if batch_first else x
        return ops.widen(ops.move_axis(x, -1, -2) if transposed and x.rank > 1 else x)

    y = ops.matmul(arranged(a, trans_batch_a, trans_a), arranged(b, trans_batch_b, trans_b))
    return ops.cast(y * alpha, a.dtype)


@operator("SkipLayerNormalization", domain="com.microsoft")
def skip_layer_normalization(
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> Sequence[Value]:
    total = _sum(x, bias, skip)
    y, mean, inverse = layer_normalization(total, scale, shift, epsilon=epsilon)
    return ops.cast(y, x.dtype), mean, inverse, ops.cast(total, x.dtype)


@operator("SkipSimplifiedLayerNormalization", domain="com.microsoft")
def skip_simplified_layer_normalization(
    x: Value, skip: Value, scale: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> Sequence[Value]:
    total = _sum(x, bias, skip)
    y, inverse = simplified_layer_normalization(total, scale, epsilon=epsilon)
    mean = ops.full(x.builder, inverse.shape, 0, F32)  # none is subtracted
    return ops.cast(y, x.dtype), mean, inverse, ops.cast(total, x.dtype)


@operator("EmbedLayerNormalization", domain="com.microsoft")
def embed_layer_normalization(
    words: Value,
    segments: Value | None,
    word_table: Value,
    position_table: Value,
    segment_table: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None = None,
    positions: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> Sequence[Value]:
    expect(words.rank == 2, f"input_ids must be [batch, sequence], got {words}")
    expect((segments is None) == (segment_table is None), "segment_ids and segment_embedding come together")
    word = ops.gather(word_table, words)
    if positions is None:
        position = ops.narrow(position_table, 0, 0, words.shape[1])
    else:
        position = ops.gather(position_table, positions)
    total = _sum(word, position, segments and segment_table and ops.gather(segment_table, segments))
    if mask is None:
        lengths = ops.full(words.builder, words.shape[:1], 0, I32)
    else:
        lengths = ops.reduce(ops.cast(ops.equal(mask, 1), I32), "add", [1], keepdims=False)
    y = layer_normalization(total, scale, shift, epsilon=epsilon)[0]
    return ops.cast(y, word_table.dtype), lengths, ops.cast(total, word_table.dtype)


@operator("QEmbedLayerNormalization", domain="com.microsoft")
def quantized_embed_layer_normalization(
    words: Value, segments: Value | None, *inputs: Value | None, epsilon: float = 1e-12
) -> Sequence[Value]:
    """`inputs` are three tables, the norm's two vectors, the mask, five scales and five zero points."""
    expect(len(inputs) == 16, f"needs 18 inputs, got {len(inputs) + 2}")

    def real(x: Value | None, scale: Value | None, zero: Value | None) -> Value | None:
        if x is None:
            return None
        if scale is None or zero is None:
            raise Mismatch(f"{x} needs a scale and a zero point")
        return dequantize(x, ops.reshape(scale, ()), ops.reshape(zero, ()))

    embed: Callable[..., Sequence[Value]] = embed_layer_normalization
    reals = map(real, inputs[:5], inputs[6:11], inputs[11:])
    return embed(words, segments, *reals, inputs[5], epsilon=epsilon)[:2]


def _sum(x: Value, *addends: Value | None) -> Value:
    """In full precision. Each addend must broadcast to `x`."""
    return sum((x.builder.conform(ops.widen(y), x.shape) for y in filter(None, addends)), ops.widen(x))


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

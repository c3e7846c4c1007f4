"""The com.microsoft mixtures of experts. Each token goes through the k experts with its best scores."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from stolon.core.dims import Dim, product
from stolon.core.dtypes import I64
from stolon.frontend.operators.activations import gelu, relu, swish
from stolon.frontend.operators.contrib.packed import zero_points
from stolon.frontend.operators.quantization import dequantize_blocks
from stolon.frontend.registry import checked, operator
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.ir.primitive import expect
from stolon.ir.quantized import unpack

_ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "identity": lambda x: x,
    "relu": relu,
    "gelu": partial(gelu, approximate="tanh"),
    "silu": swish,
}


class _Projection(NamedTuple):
    """One layer of every expert."""

    weights: Value  # [experts, outputs, inputs]
    bias: Value | None

    def by_all(self, x: Value) -> Value:
        """Every token through every expert, as `[experts, tokens, outputs]`."""
        y = ops.matmul(x, ops.move_axis(self.weights, 1, 2))
        return y if self.bias is None else y + ops.unsqueeze(self.bias, 1)

    def by_chosen(self, x: Value, chosen: Value) -> Value:
        """Each token through its own, as `[tokens, k, outputs]`. The gather fuses, and copies no weights."""
        y = ops.reduce(ops.gather(self.weights, chosen) * ops.unsqueeze(x, 2), "add", [3], keepdims=False)
        return y if self.bias is None else y + ops.gather(self.bias, chosen)


@operator("MoE", domain="com.microsoft")
def moe(
    x: Value,
    logits: Value,
    up: Value,
    up_bias: Value | None,
    down: Value,
    down_bias: Value | None = None,
    *third: Value | None,
    k: int = 1,
    normalize_routing_weights: int = 0,
    **options: Any,
) -> Value:
    expect(not any(third), "fc3 is not supported")
    chosen = _best(logits, k)
    shares = _picked(ops.softmax(ops.widen(logits), 1), chosen)
    shares = _normalised(shares) if normalize_routing_weights else shares
    up, down = (ops.widen(weights) for weights in (up, down))
    return _mixture(x, chosen, shares, logits.shape[1], up, up_bias, down, down_bias, **options)


@operator("QMoE", domain="com.microsoft")
def quantized_moe(
    x: Value,
    logits: Value,
    up: Value,
    up_scales: Value,
    up_bias: Value | None,
    down: Value,
    down_scales: Value,
    down_bias: Value | None = None,
    third: Value | None = None,
    third_scales: Value | None = None,
    third_bias: Value | None = None,
    up_zeros: Value | None = None,
    down_zeros: Value | None = None,
    third_zeros: Value | None = None,
    given_shares: Value | None = None,
    *float_scales: Value | None,
    accuracy_level: int = 0,  # the least precision that is allowed, and float32 is the most
    block_size: int = 0,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    k: int = 1,
    normalize_routing_weights: int = 0,
    quant_type: str = "int",
    weights_prepacked: int = -1,
    **options: Any,
) -> Value:
    expect(not any((third, third_scales, third_bias, third_zeros)), "fc3 is not supported")
    expect(quant_type == "int" and not any(float_scales), "only integer weights are supported")
    expect(weights_prepacked != 1, "prepacked weights are not supported")
    chosen = _best(logits, k)
    if given_shares is None:  # ONNX Runtime normalises these, whatever the attribute says
        shares = ops.softmax(_picked(ops.widen(logits), chosen), 1)
    else:
        given_shares = ops.with_shape(given_shares, logits.shape, "router_weights must match router_probs")
        shares = _picked(ops.widen(given_shares), chosen)
        shares = _normalised(shares) if normalize_routing_weights else shares

    def expanded(packed: Value, scales: Value, zeros: Value | None, bits: int) -> Value:
        expect(scales.rank in (2, 3), f"the scales must be for rows or for their blocks, got {scales}")
        levels, zeros = unpack(packed, bits), zero_points(x.builder, zeros, scales.shape, bits)
        levels = ops.reshape(levels, _matrices(levels, *scales.shape[:2]))
        if scales.rank == 2:
            scales, zeros = ops.unsqueeze(scales, 2), ops.unsqueeze(zeros, 2)
        whole = block_size <= 0 or scales.shape[2] == 1
        block = x.builder.assume.concrete(levels.shape[2]) if whole else block_size
        return dequantize_blocks(levels, scales, zeros, 2, block)

    up = expanded(up, up_scales, up_zeros, fc1_expert_weight_bits or expert_weight_bits)
    down = expanded(down, down_scales, down_zeros, fc2_expert_weight_bits or expert_weight_bits)
    return _mixture(x, chosen, shares, logits.shape[1], up, up_bias, down, down_bias, **options)


def _best(logits: Value, k: int) -> Value:
    """Each token's k best experts. Counting the better ones keeps this in a kernel, where a sort is not."""
    expect(logits.rank == 2 and k > 0, f"cannot choose {k} experts by {logits}")
    builder, experts = logits.builder, logits.shape[1]
    builder.assume.require_at_most(k, experts, "k is more than the experts")
    own, other = ops.unsqueeze(logits, 2), ops.unsqueeze(logits, 1)
    is_later = ops.iota(builder, experts, 2, 3) > ops.iota(builder, experts, 1, 3)  # which wins a tie
    rank = ops.reduce(ops.cast((other > own) | (ops.equal(other, own) & is_later), I64), "add", [2])
    holders = ops.where(ops.equal(rank, ops.iota(builder, k, 2, 3)), ops.iota(builder, experts, 1, 3), 0)
    return ops.reduce(holders, "max", [1], keepdims=False)


def _picked(rows: Value, chosen: Value) -> Value:
    return ops.gather(rows, ops.iota(rows.builder, rows.shape[0], 0, 2), chosen)


def _normalised(shares: Value) -> Value:
    total = ops.reduce(shares, "add", [1])
    return ops.where(ops.equal(total, 0), 0, shares / total)


def _matrices(weights: Value, experts: Dim, outputs: Dim) -> tuple[Dim, Dim, Dim]:
    """Older files declare each matrix with its axes exchanged, though its rows lie just the same."""
    expect(weights.rank == 3 and outputs != 0, f"the experts' weights cannot be {weights}")
    return experts, outputs, product(weights.shape[1:]) // outputs


@checked
def _mixture(
    x: Value,
    chosen: Value,
    shares: Value,
    experts: Dim,
    up_weights: Value,
    up_bias: Value | None,
    down_weights: Value,
    down_bias: Value | None,
    *,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: str = "relu",
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: int = 0,
    use_sparse_mixer: int = 0,
) -> Value:
    expect(x.rank in (2, 3), f"the input must be tokens or sequences of them, got {x}")
    expect(not use_sparse_mixer, "use_sparse_mixer is not supported")
    if is_gated := activation_type == "swiglu":
        expect(swiglu_fusion == 1, "swiglu is supported only with swiglu_fusion=1")
        expect(not swiglu_limit_after_activation, "swiglu_limit_after_activation is not supported")
    else:
        expect(activation_type in _ACTIVATIONS, f"the activation {activation_type!r} is not supported")

    def activate(y: Value) -> Value:
        if not is_gated:
            return _ACTIVATIONS[activation_type](y)
        gate, linear = (ops.narrow(y, 2, start, inner, 2) for start in (0, 1))
        gate, linear = ops.minimum(gate, swiglu_limit), ops.clip(linear, -swiglu_limit, swiglu_limit)
        return swish(gate, alpha=activation_alpha) * (linear + activation_beta)

    def projection(weights: Value, bias: Value | None, outputs: Dim, inputs: Dim) -> _Projection:
        bias = bias and ops.widen(ops.with_shape(bias, (experts, outputs), "a bias does not fit its weights"))
        return _Projection(ops.reshape(weights, (experts, outputs, inputs)), bias)

    (tokens, k), hidden = chosen.shape, x.builder.assume.concrete(x.shape[-1])
    inner = _matrices(down_weights, experts, hidden)[2]
    up = projection(up_weights, up_bias, 2 * inner if is_gated else inner, hidden)
    down = projection(down_weights, down_bias, hidden, inner)
    rows = ops.reshape(ops.widen(x), (tokens, hidden))
    if x.builder.assume.at_most(tokens * k, experts):  # whichever way reads fewer weights
        ys = down.by_chosen(activate(up.by_chosen(ops.unsqueeze(rows, 1), chosen)), chosen)
    else:
        ys = ops.gather(down.by_all(activate(up.by_all(rows))), chosen, ops.iota(x.builder, tokens, 0, 2))
    y = ops.reduce(ys * ops.unsqueeze(shares, 2), "add", [1])
    return ops.cast(ops.reshape(y, x.shape), x.dtype)

"""The com.microsoft attention of encoders, and of decoders whose cache grows by joining."""

from collections.abc import Sequence

from stolon.core.dims import Dim
from stolon.core.dtypes import F32, I64
from stolon.frontend.operators.attention import attend, join_heads, split_heads, within_window
from stolon.frontend.registry import Context, operator
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.ir.primitive import expect


@operator("Attention", domain="com.microsoft")
def attention(
    context: Context,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    score_bias: Value | None = None,
    past_length: Value | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Sequence[Value]:
    expect(not do_rotary, "do_rotary is not supported")
    expect(not past_present_share_buffer, "past_present_share_buffer is not supported")
    expect(weights.rank == 2, f"the weights must be a matrix, got {weights}")
    expect(len(qkv_hidden_sizes) in (0, 3), "qkv_hidden_sizes must have three elements")
    # A product for each part, rather than slices of one, leaves the rows of each part together.
    parts = ops.split(weights, 1, qkv_hidden_sizes or (weights.shape[1] // 3,) * 3)
    q, k, v = (ops.matmul(x, part) for part in parts)
    past_k, past_v = (None, None) if past is None else (ops.squeeze(p, 0) for p in ops.split(past, 0, (1, 1)))
    y, k, v = multi_head_attention(
        context,
        *(q, k, v, bias, mask, score_bias, past_k, past_v),
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
    )
    return (y, ops.stack([k, v], 0)) if any(context.wanted[1:]) else (y,)


@operator("MultiHeadAttention", domain="com.microsoft")
def multi_head_attention(
    context: Context,
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    score_bias: Value | None = None,
    past_k: Value | None = None,
    past_v: Value | None = None,
    past_length: Value | None = None,
    beams: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Sequence[Value]:
    expect(past_length is None and beams is None, "a cache that shares its buffer is not supported")
    expect((past_k is None) == (past_v is None), "past_key and past_value come together")
    expect(not any(context.wanted[3:]), "the qk output is not supported")
    q, k, v = _heads(q, k, v, bias, num_heads)
    # A lone query sees every key, which needs saying only where the keys are another sequence.
    causal = unidirectional and (q.shape[2] == k.shape[2] or not context.assume.equal(q.shape[2], 1))
    offset: Dim = 0
    if past_k is not None and past_v is not None:
        k, v, offset = ops.concat([past_k, k], 2), ops.concat([past_v, v], 2), past_k.shape[2]
    masks = [] if score_bias is None else [score_bias]
    if mask is not None:
        masks.append(ops.where(_allowed(mask, k), 0, context.builder.constant(mask_filter_value, F32)))
    if causal:
        masks += within_window(q, k, offset, -1, 0)
    y = attend(q, k, v, masks, scale=scale or None).output
    return join_heads(ops.cast(y, q.dtype)), k, v


def _heads(q: Value, k: Value | None, v: Value | None, bias: Value | None, heads: int) -> list[Value]:
    """Queries, keys and values from any of their layouts, with their biases."""
    if k is None:
        q, k, v = _unpacked(q, heads, 3)
    elif v is None:
        k, v = _unpacked(k, heads, 2)
    expect(q.rank == 3 and k.rank == v.rank, f"cannot attend with {q} to {k} and {v}")
    parts = [q, k, v]
    if bias is not None:
        widths = [x.shape[-1] * (heads if x.rank == 4 else 1) for x in parts]
        biases = ops.split(ops.with_shape(bias, (sum(widths),), "the bias does not fit"), 0, widths)
        # Those that come split into heads are from a cache, and have had their bias.
        parts = [x if x.rank == 4 else x + own for x, own in zip(parts, biases, strict=True)]
    return [x if x.rank == 4 else split_heads(x, heads) for x in parts]


def _unpacked(x: Value, heads: int, count: int) -> list[Value]:
    expect(x.rank == 5, f"a packed input must be [batch, sequence, heads, {count}, head size], got {x}")
    return [ops.reshape(part, (*x.shape[:2], heads * x.shape[4])) for part in ops.split(x, 3, (1,) * count)]


def _allowed(mask: Value, k: Value) -> Value:
    """Which keys are not padding. A vector holds the sequences' ends, and then perhaps their starts."""
    batch, _, keys, _ = k.shape
    expect(1 <= mask.rank <= 3, f"a mask like {mask} is not supported")
    if mask.rank > 1:
        mask = ops.with_shape(mask, (*mask.shape[:-1], keys), "the mask does not fit the keys")
        return ops.unsqueeze(mask > 0, *((1, 2) if mask.rank == 2 else (1,)))
    count = 1 if k.builder.assume.equal(mask.shape[0], batch, likely=True) else 2
    mask = ops.with_shape(mask, (count * batch,), "only masks of ends, or of ends and starts, are supported")
    ends, *starts = ops.split(ops.reshape(ops.cast(mask, I64), (count * batch, 1, 1, 1)), 0, (batch,) * count)
    position = ops.iota(k.builder, keys, 3, 4)
    return (position < ends) & (position >= starts[0]) if starts else position < ends

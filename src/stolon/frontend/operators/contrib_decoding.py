"""The com.microsoft operators of language models: grouped attention over a cache, and rotary embeddings."""

from collections.abc import Sequence

from stolon.core import dims
from stolon.core.dims import Dim
from stolon.core.dtypes import F64, I64
from stolon.frontend.operators import attention
from stolon.frontend.operators.attention import attend, join_heads, rotate, split_heads, within_window
from stolon.frontend.registry import Context, operator
from stolon.ir import ops
from stolon.ir.graph import Operand, Value
from stolon.ir.primitive import Mismatch, expect
from stolon.ir.reading import read_dims


@operator("RotaryEmbedding", domain="com.microsoft")
def rotary_embedding(
    context: Context,
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,  # only lifts a limit on the length
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    expect(scale == 1, "a scale other than 1 is not supported")
    expect(x.rank in (3, 4) and cos.rank == 2 and cos.shape[1] != 0, f"cannot rotate {x} by {cos}")
    expect(x.rank == 4 or num_heads > 0 or not rotary_embedding_dim, "rotary_embedding_dim needs num_heads")
    if positions.rank < 2:  # that of the first token
        positions = ops.reshape(positions, (1, 1)) + ops.iota(context.builder, x.shape[-2], 1, 2)
    if x.rank == 3 and not num_heads:
        num_heads = context.assume.concrete(x.shape[2] // (2 * cos.shape[1]))
    return attention.rotary_embedding(
        context,
        *(x, cos, sin, positions),
        interleaved=interleaved,
        num_heads=num_heads,
        rotary_embedding_dim=rotary_embedding_dim,
    )


@operator("GroupQueryAttention", domain="com.microsoft")
def group_query_attention(
    context: Context,
    q: Value,
    k: Value | None,
    v: Value | None,
    past_k: Value | None,
    past_v: Value | None,
    last: Value,
    longest: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    positions: Value | None = None,
    score_bias: Value | None = None,
    sinks: Value | None = None,
    *further_inputs: Value | None,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
    **further_attributes: object,
) -> Sequence[Value]:
    """`last` is the position of each sequence's last token, and `longest` is the longest one's length."""
    _refuse_extensions(further_inputs, further_attributes)
    expect((past_k is None) == (past_v is None), "past_key and past_value come together")
    expect(local_window_size == -1 or (local_window_size > 0 and causal == 1), "the local window is invalid")
    q, k, v = _heads(q, k, v, num_heads, kv_num_heads)
    builder, (batch, _, length, _) = context.builder, q.shape
    (total,) = read_dims(ops.reshape(longest, (1,)))
    last = ops.reshape(ops.cast(last, I64), (batch, 1, 1, 1))
    cached = ops.maximum(last + 1 - length, 0)  # a first prompt may be padded beyond its last token
    places = ops.reshape(cached, (batch, 1)) + ops.iota(builder, length, 1, 2)

    if do_rotary:
        if cos is None or sin is None:
            raise Mismatch("do_rotary needs cos_cache and sin_cache")
        turns = places if positions is None else _given_positions(positions, batch, length, total)
        cos, sin = ops.gather(cos, turns), ops.gather(sin, turns)
        q, k = (rotate(x, cos, sin, bool(rotary_interleaved)) for x in (q, k))
    k, v = _appended(past_k, k, cached, places, total), _appended(past_v, v, cached, places, total)

    seen_k, seen_v = ops.narrow(k, 2, 0, total), ops.narrow(v, 2, 0, total)
    masks = [ops.iota(builder, total, 3, 4) <= last]
    if causal:
        masks += within_window(q, seen_k, cached, max(local_window_size - 1, -1), 0)
    if score_bias is not None:
        masks.append(ops.narrow(score_bias, -1, 0, total))
    blind = local_window_size > 0  # padding may lie more than a window past the last token
    attended = attend(q, seen_k, seen_v, masks, scale=scale or None, softcap=softcap, zero_blind_rows=blind)
    y = attended.output
    if sinks is not None or smooth_softmax == 1:
        sink = 0 if sinks is None else ops.reshape(ops.cast(sinks, y.dtype), (num_heads, 1, 1))
        y = y * _share_beside(sink, attended.masked)
    return join_heads(ops.cast(y, q.dtype)), k, v


def _refuse_extensions(inputs: Sequence[Value | None], attributes: dict[str, object]) -> None:
    names = ("k_scale", "v_scale", "q_norm_weight", "k_norm_weight", "query_seqlens")
    used = [names[i] if i < len(names) else "a further input" for i, x in enumerate(inputs) if x is not None]
    used += [
        name
        for name, value in attributes.items()
        if value not in (0, "NONE") and not name.endswith("epsilon")
    ]
    expect(not used, f"not supported: {', '.join(used)}")


def _heads(q: Value, k: Value | None, v: Value | None, heads: int, kv_heads: int) -> Sequence[Value]:
    expect((k is None) == (v is None), "key and value come together")
    if k is None or v is None:
        return ops.split(split_heads(q, heads + 2 * kv_heads), 1, (heads, kv_heads, kv_heads))
    return split_heads(q, heads), split_heads(k, kv_heads), split_heads(v, kv_heads)


def _given_positions(positions: Value, batch: Dim, length: Dim, total: Dim) -> Value:
    """A first prompt counts up from the very first position, whatever the others are."""
    builder = positions.builder
    expect(positions.rank == 2, f"position_ids must be [batch, sequence], got {positions}")
    positions = ops.narrow(ops.narrow(positions, 0, 0, batch), 1, 0, length)
    counted = ops.narrow(ops.narrow(positions, 0, 0, 1), 1, 0, 1) + ops.iota(builder, length, 1, 2)
    # Compared as floats, which do not fold into a guard, so that prompts and tokens share a program.
    return ops.where(ops.equal(builder.value(total - length, F64), 0), counted, positions)


def _appended(past: Value | None, new: Value, cached: Value, places: Value, total: Dim) -> Value:
    """Each sequence's `cached` rows, its new ones, and then zeros. A roomy cache keeps its size."""
    builder, (batch, heads, length, size) = new.builder, new.shape
    if past is None:
        builder.assume.require_equal(length, total, "without a cache, the keys must be the whole sequence")
        return new
    expect(past.rank == 4, f"a cache must be [batch, heads, sequence, head size], got {past}")
    room = past.shape[2]
    past = ops.with_shape(past, (batch, heads, room, size), "the cache does not fit")
    kept = ops.where(ops.iota(builder, room, 2, 4) < cached, past, 0)
    grown = ops.pad(kept, [(0, 0), (0, 0), (0, dims.maximum(total - room, 0)), (0, 0)])
    rows = ops.iota(builder, batch, 0, 3), ops.iota(builder, heads, 1, 3), ops.unsqueeze(places, 1)
    return ops.scatter(grown, new, *rows)


def _share_beside(sink: Operand, scores: Value) -> Value:
    """The weight that is left for the keys when the softmax has one more score, `sink`."""
    peak = ops.maximum(ops.reduce(scores, "max", [-1]), sink)
    keys = ops.reduce(ops.exp(scores - peak), "add", [-1])
    return keys / (keys + ops.exp(sink - peak))

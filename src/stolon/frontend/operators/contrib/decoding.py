"""The com.microsoft operators of language models: grouped attention over a cache, and rotary embeddings."""

from collections.abc import Sequence

from stolon.core import dims
from stolon.core.dims import Dim
from stolon.core.dtypes import F64, I64
from stolon.frontend.operators import attention
from stolon.frontend.operators.attention import LOWEST, attend, join_heads, rotate, split_heads, within_window
from stolon.frontend.registry import operator
from stolon.ir import ops
from stolon.ir.graph import Operand, Value
from stolon.ir.primitive import Mismatch, expect
from stolon.ir.reading import read_dims


@operator("RotaryEmbedding", domain="com.microsoft")
def rotary_embedding(
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,  # only lifts a limit on the length
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,  # which ONNX Runtime never applies
) -> Value:
    expect(x.rank in (3, 4) and cos.rank == 2 and cos.shape[1] != 0, f"cannot rotate {x} by {cos}")
    expect(x.rank == 4 or num_heads > 0 or not rotary_embedding_dim, "rotary_embedding_dim needs num_heads")
    if positions.rank < 2:  # that of the first token
        positions = ops.reshape(positions, (1, 1)) + ops.iota(x.builder, x.shape[-2], 1, 2)
    if x.rank == 3 and not num_heads:
        num_heads = x.builder.assume.concrete(x.shape[2] // (2 * cos.shape[1]))
    return attention.rotary_embedding(
        *(x, cos, sin, positions),
        interleaved=interleaved,
        num_heads=num_heads,
        rotary_embedding_dim=rotary_embedding_dim,
    )


@operator("GroupQueryAttention", domain="com.microsoft")
def group_query_attention(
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
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm_weight: Value | None = None,
    k_norm_weight: Value | None = None,
    query_lengths: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    local_window_size: int = -1,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
    **further_attributes: object,
) -> Sequence[Value]:
    """`last` is the position of each sequence's last token, and `longest` is the longest one's length."""
    expect(k_scale is None and v_scale is None, "quantised caches are not supported")
    expect(
        q_norm_weight is None and k_norm_weight is None, "q_norm_weight and k_norm_weight are not supported"
    )
    used = [name for name, x in further_attributes.items() if x not in (0, "NONE") and "epsilon" not in name]
    expect(not used, f"not supported: {', '.join(used)}")
    expect((past_k is None) == (past_v is None), "past_key and past_value come together")
    expect(local_window_size == -1 or (local_window_size > 0 and causal == 1), "the local window is invalid")
    q, k, v = _heads(q, k, v, num_heads, kv_num_heads)
    builder, (batch, _, length, _) = q.builder, q.shape
    (total,) = read_dims(ops.reshape(longest, (1,)))
    last = ops.reshape(ops.cast(last, I64), (batch, 1, 1, 1))
    count = length if query_lengths is None else ops.reshape(ops.cast(query_lengths, I64), last.shape)
    cached = ops.maximum(last + 1 - count, 0)  # a first prompt may be padded beyond its last token
    # A layer that reads another layer's cache brings no keys of its own.
    appends = q.builder.assume.equal(k.shape[2], length, likely=True)
    if not appends:
        q.builder.assume.require_equal(k.shape[2], 0, "there must be a key for each query, or none")
    kept = cached if appends else last + 1

    if do_rotary:
        if cos is None or sin is None:
            raise Mismatch("do_rotary needs cos_cache and sin_cache")
        if positions is None:
            turns = ops.reshape(cached, (batch, 1)) + ops.iota(builder, length, 1, 2)
        else:
            turns = _given_positions(positions, batch, length, total if query_lengths is None else None)
        cos, sin = ops.gather(cos, turns), ops.gather(sin, turns)
        q = rotate(q, cos, sin, bool(rotary_interleaved))
        k = rotate(k, cos, sin, bool(rotary_interleaved)) if appends else k

    score_bias = score_bias and ops.narrow(score_bias, -1, 0, total)
    if sliding_window_cache:
        if past_k is None or local_window_size < 0:
            raise Mismatch("sliding_window_cache needs past_key and local_window_size")
        room = past_k.shape[2]
        q.builder.assume.require_at_most(local_window_size, room, "the cache is smaller than the window")
        gone, going = (_evicted(x, room, local_window_size) for x in (kept, last + 1))
        # From here on, positions count from the cache's first row.
        cached, kept, last, total = cached - gone, kept - gone, last - gone, room + k.shape[2]
        if score_bias is not None:
            score_bias = ops.move_axis(_rows_from(ops.move_axis(score_bias, 3, 2), gone, total), 2, 3)
    k, v = _appended(past_k, k, kept, total), _appended(past_v, v, kept, total)
    seen_k, seen_v = ops.narrow(k, 2, 0, total), ops.narrow(v, 2, 0, total)
    if sliding_window_cache:
        k, v = (_rows_from(x, going - gone, room) for x in (k, v))

    masks = [ops.iota(builder, total, 3, 4) <= last]
    if causal:
        masks += within_window(q, seen_k, cached, max(local_window_size - 1, -1), 0)
    if score_bias is not None:
        masks.append(score_bias)
    # A bias may hide every key, and padding may lie more than a window past the last token.
    hide_at = LOWEST if score_bias is not None or local_window_size > 0 else None
    attended = attend(q, seen_k, seen_v, masks, scale=scale or None, softcap=softcap, hide_at=hide_at)
    y = attended.output
    if sinks is not None or smooth_softmax == 1:
        sink = 0 if sinks is None else ops.reshape(ops.cast(sinks, y.dtype), (num_heads, 1, 1))
        y = y * _share_beside(sink, attended.masked)
    return join_heads(ops.cast(y, q.dtype)), k, v


def _heads(q: Value, k: Value | None, v: Value | None, heads: int, kv_heads: int) -> Sequence[Value]:
    expect((k is None) == (v is None), "key and value come together")
    if k is None or v is None:
        return ops.split(split_heads(q, heads + 2 * kv_heads), 1, (heads, kv_heads, kv_heads))
    return split_heads(q, heads), split_heads(k, kv_heads), split_heads(v, kv_heads)


def _given_positions(positions: Value, batch: Dim, length: Dim, total: Dim | None) -> Value:
    """A first prompt, which `total` tells, counts up from the very first position, and ignores the rest."""
    builder = positions.builder
    expect(positions.rank == 2, f"position_ids must be [batch, sequence], got {positions}")
    positions = ops.narrow(ops.narrow(positions, 0, 0, batch), 1, 0, length)
    if total is None:
        return positions
    counted = ops.narrow(ops.narrow(positions, 0, 0, 1), 1, 0, 1) + ops.iota(builder, length, 1, 2)
    # Compared as floats, which do not fold into a guard, so that prompts and tokens share a program.
    return ops.where(ops.equal(builder.value(total - length, F64), 0), counted, positions)


def _appended(past: Value | None, new: Value, cached: Value, total: Dim) -> Value:
    """Each sequence's `cached` rows, its new ones, and then zeros. A roomy cache keeps its size."""
    builder, (batch, heads, length, size) = new.builder, new.shape
    if past is None:
        builder.assume.require_equal(length, total, "without a cache, the keys must be the whole sequence")
        return new
    expect(past.rank == 4, f"a cache must be [batch, heads, sequence, head size], got {past}")
    room = past.shape[2]
    past = ops.with_shape(past, (batch, heads, room, size), "the cache does not fit")
    if total == room + length and cached.op == "sizes" and set(cached.as_dims().flat) == {room}:
        return ops.concat([past, new], 2)
    kept = ops.where(ops.iota(builder, room, 2, 4) < cached, past, 0)
    grown = ops.pad(kept, [(0, 0), (0, 0), (0, dims.maximum(total - room, 0)), (0, 0)])
    return ops.scatter(grown, new, *_row_indices(new, cached, length))


def _row_indices(x: Value, first: Value, count: Dim) -> list[Value]:
    """Of `count` rows in each head of each sequence, from the sequence's own `first`."""
    batch, heads, rows = (
        ops.iota(x.builder, size, axis, 3) for axis, size in enumerate((*x.shape[:2], count))
    )
    return [batch, heads, ops.squeeze(first, 3) + rows]


def _rows_from(x: Value, first: Value, count: Dim) -> Value:
    """Those that lie past the end repeat the last."""
    *outer, rows = _row_indices(x, first, count)
    return ops.gather(x, *outer, ops.minimum(rows, x.shape[2] - 1))


def _evicted(seen: Value, room: Dim, window: int) -> Value:
    """How many tokens a windowed cache has dropped. When it overflows, it drops all that are out of sight."""
    burst = room - window + 1
    return (ops.maximum(seen - room, 0) + (burst - 1)) / burst * burst


def _share_beside(sink: Operand, scores: Value) -> Value:
    """The weight that is left for the keys when the softmax has one more score, `sink`."""
    peak = ops.maximum(ops.reduce(scores, "max", [-1]), sink)
    keys = ops.reduce(ops.exp(scores - peak), "add", [-1])
    return keys / (keys + ops.exp(sink - peak))

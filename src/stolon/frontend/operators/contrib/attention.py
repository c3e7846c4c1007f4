"""The com.microsoft attention of encoders, and of decoders whose cache grows by joining."""

from collections.abc import Sequence
from typing import Any

from stolon.core.dims import Dim
from stolon.core.dtypes import F32, I64
from stolon.frontend.operators.attention import LOWEST, attend, join_heads, split_heads, within_window
from stolon.frontend.operators.integer_contractions import matmul_integer_to_float
from stolon.frontend.operators.quantization import is_single, zero_point
from stolon.frontend.registry import Context, checked, operator
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.ir.primitive import expect
from stolon.ir.reading import read_dims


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
    qkv_hidden_sizes: Sequence[int] = (),
    **options: Any,
) -> Sequence[Value]:
    expect(weights.rank == 2, f"the weights must be a matrix, got {weights}")
    expect(len(qkv_hidden_sizes) in (0, 3), "qkv_hidden_sizes must have three elements")
    # A matmul for each part, rather than slices of one, leaves the rows of each part together.
    parts = ops.split(weights, 1, qkv_hidden_sizes or (weights.shape[1] // 3,) * 3)
    return _self_attention(
        context, [ops.matmul(x, part) for part in parts], bias, mask, score_bias, past, **options
    )


@operator("QAttention", domain="com.microsoft")
def quantized_attention(
    context: Context,
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    w_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    past: Value | None = None,
    **options: Any,
) -> Sequence[Value]:
    expect(weights.rank == 2, f"the weights must be a matrix, got {weights}")

    def thirds(columns: Value) -> list[Value]:
        return [columns] * 3 if is_single(columns) else ops.split(columns, -1, (weights.shape[1] // 3,) * 3)

    parts = zip(*map(thirds, (weights, w_scale, zero_point(w_zero, weights))), strict=True)
    projected = [matmul_integer_to_float(x, w, x_scale, scale, x_zero, zero) for w, scale, zero in parts]
    return _self_attention(context, projected, bias, mask, None, past, **options)


@checked
def _self_attention(
    context: Context,
    projected: Sequence[Value],
    bias: Value | None,
    mask: Value | None,
    score_bias: Value | None,
    past: Value | None,
    *,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    rotary_embedding_dim: int = 0,
    **options: Any,
) -> Sequence[Value]:
    expect(not do_rotary, "do_rotary is not supported")
    expect(past is None or not past_present_share_buffer, "past_present_share_buffer is not supported")
    q, k, v = projected
    past_k, past_v = (None, None) if past is None else (ops.squeeze(p, 0) for p in ops.split(past, 0, (1, 1)))
    y, k, v, _ = multi_head_attention(q, k, v, bias, mask, score_bias, past_k, past_v, **options)
    return (y, ops.stack([k, v], 0)) if any(context.wanted[1:]) else (y,)


@operator("MultiHeadAttention", domain="com.microsoft")
def multi_head_attention(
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
    """With `past_length`, the cache has room to spare and keeps its size."""
    expect((past_k is None) == (past_v is None), "past_key and past_value come together")
    q, k, v = _heads(q, k, v, bias, num_heads)
    # A lone query sees every key, which needs saying only where the keys are another sequence.
    causal = unidirectional and (q.shape[2] == k.shape[2] or not q.builder.assume.equal(q.shape[2], 1))
    offset: Dim = 0
    caches = [k, v]
    if past_k is not None and past_v is not None:
        (offset,) = past_k.shape[2:3] if past_length is None else read_dims(ops.reshape(past_length, ()))
        caches = k, v = [
            ops.concat([ops.narrow(old, 2, 0, offset), new], 2) for old, new in ((past_k, k), (past_v, v))
        ]
        if past_length is not None:
            spare = k.shape[2], past_k.shape[2] - k.shape[2]
            caches = [ops.concat([x, ops.narrow(old, 2, *spare)], 2) for old, x in ((past_k, k), (past_v, v))]
            if beams is not None and q.builder.assume.equal(q.shape[2], 1):  # a prompt has no beams yet
                k, v = (_along_beams(x, beams, offset) for x in (k, v))
    masks = [] if score_bias is None else [score_bias]
    if mask is not None and not _is_uniform(mask, k):
        masks.append(ops.where(_allowed(mask, k), 0, q.builder.constant(mask_filter_value, F32)))
    if causal:
        masks += within_window(q, k, offset, -1, 0)
    attended = attend(q, k, v, masks, scale=scale or None)
    y, scores = (ops.cast(x, q.dtype) for x in (attended.output, ops.maximum(attended.masked, LOWEST)))
    return join_heads(y), *caches, scores


def _along_beams(cache: Value, beams: Value, past: Dim) -> Value:
    """`beams` tells, for each past token of each sequence, in which beam of its search the token lies."""
    expect(beams.rank == 3, f"cache_indirection must be [batch, beams, sequence], got {beams}")
    builder, (batch, heads, keys, _), width = cache.builder, cache.shape, beams.shape[1]
    own, places = ops.iota(builder, batch, 0, 3), ops.iota(builder, keys, 2, 3)
    beam = ops.reshape(ops.cast(ops.narrow(beams, 2, 0, keys), I64), (batch, 1, keys))
    rows = ops.where(places < past, own / width * width + beam, own)
    return ops.gather(cache, rows, ops.iota(builder, heads, 1, 3), places)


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


def _is_uniform(mask: Value, k: Value) -> bool:
    """A mask that broadcasts along the keys moves all of a query's scores alike, which changes nothing."""
    equal = mask.builder.assume.equal
    return mask.rank > 1 and not equal(mask.shape[-1], k.shape[2], likely=True) and equal(mask.shape[-1], 1)


def _allowed(mask: Value, k: Value) -> Value:
    """Which keys are not padding. A vector holds the sequences' ends, and then perhaps their starts."""
    batch, _, keys, _ = k.shape
    expect(1 <= mask.rank <= 3, f"a mask like {mask} is not supported")
    if mask.rank > 1:
        mask = ops.with_shape(mask, (*mask.shape[:-1], keys), "the mask does not fit the keys")
        return ops.unsqueeze(mask > 0, *((1, 2) if mask.rank == 2 else (1,)))
    if k.builder.assume.equal(mask.shape[0], 3 * batch + 2):
        mask = ops.narrow(mask, 0, 0, batch)  # the rest are offsets, which follow from the ends
    count = 1 if k.builder.assume.equal(mask.shape[0], batch, likely=True) else 2
    mask = ops.with_shape(mask, (count * batch,), "the mask does not fit the batch")
    ends, *starts = ops.split(ops.reshape(ops.cast(mask, I64), (count * batch, 1, 1, 1)), 0, (batch,) * count)
    position = ops.iota(k.builder, keys, 3, 4)
    return (position < ends) & (position >= starts[0]) if starts else position < ends

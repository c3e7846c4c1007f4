"""Attention and rotary embeddings. The shared functions take `[batch, heads, sequence, head size]`."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import onnx

from stolon.core.dims import Dim
from stolon.core.dtypes import BOOL, F64, is_float
from stolon.frontend.registry import Context, operator
from stolon.ir import ops
from stolon.ir.graph import Operand, Value
from stolon.ir.primitive import expect

LOWEST = float(np.finfo(np.float32).min)  # which ONNX Runtime writes for a hidden key


class Attended(NamedTuple):
    """The output, and the stages of the scores. Reading a stage makes it exist in memory."""

    output: Value
    scaled: Value
    capped: Value
    masked: Value
    weights: Value


def split_heads(x: Value, heads: int) -> Value:
    expect(x.rank == 3 and heads > 0, f"cannot split {x} into {heads} heads")
    return ops.move_axis(ops.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), 2, 1)


def join_heads(x: Value) -> Value:
    batch, heads, length, size = x.shape
    return ops.reshape(ops.move_axis(x, 1, 2), (batch, length, heads * size))


def within_window(q: Value, k: Value, offset: Operand, before: int, after: int) -> list[Value]:
    """Masks for the keys near each query, which stands at `offset` plus its index. -1 sets no limit."""
    queries, keys = ops.iota(q.builder, q.shape[2], 2, 4) + offset, ops.iota(q.builder, k.shape[2], 3, 4)
    return [
        distance <= most
        for distance, most in ((queries - keys, before), (keys - queries, after))
        if most >= 0
    ]


def attend(
    q: Value,
    k: Value,
    v: Value,
    masks: Sequence[Value] = (),
    *,
    scale: float | None = None,
    softcap: float = 0.0,
    hide_at: float | None = None,
) -> Attended:
    """Scaled dot-product attention, in at least float32. Several query heads may share a key head.

    A boolean mask allows keys, and any other is added to the scores. A query that may see no key at all
    gives NaN. With `hide_at` it gives zeros, and a mask's value that is as low as that hides a key.
    """
    expect(q.rank == k.rank == v.rank == 4, f"cannot attend with {q} to {k} and {v}")
    builder, (batch, heads, queries, size) = q.builder, q.shape
    groups, keys = k.shape[1:3]
    q = ops.widen(q)
    k = ops.with_shape(ops.cast(k, q.dtype), (batch, groups, keys, size), "the keys do not fit the queries")
    v = ops.with_shape(
        ops.cast(v, q.dtype), (batch, groups, keys, v.shape[3]), "the values do not fit the keys"
    )
    builder.assume.require_equal(
        heads % groups if groups != 0 else 1, 0, "the key heads must divide the query heads"
    )

    def grouped(x: Value) -> Value:
        split: tuple[Dim, Dim] = (1, 1) if x.shape[1] == 1 else (groups, heads // groups)
        return ops.reshape(x, (x.shape[0], *split, *x.shape[2:]))

    expect(all(mask.rank <= 4 for mask in masks), "a mask has more than four axes")
    masks = [grouped(builder.conform(mask, (batch, heads, queries, keys))) for mask in masks]
    # A scale that shrinks comes before the matmul and any other after it, so that neither overflows early.
    before, after = (1, scale) if scale is not None and abs(scale) > 1 else (scale, 1)
    q = q * (1 / ops.sqrt(builder.value(size, q.dtype)) if before is None else before)
    scaled = ops.matmul(grouped(q), ops.unsqueeze(ops.move_axis(k, 3, 2), 2)) * after
    capped = ops.apply("tanh", scaled / softcap) * softcap if softcap > 0 else scaled
    masked = reduce(Value.__add__, (ops.cast(mask, q.dtype) for mask in masks if mask.dtype != BOOL), capped)
    if allowed := [mask for mask in masks if mask.dtype == BOOL]:
        masked = ops.where(reduce(Value.__and__, allowed), masked, -math.inf)
    weights = ops.softmax(masked, -1)
    output = ops.matmul(weights, ops.unsqueeze(v, 2))
    if hide_at is not None and masks:
        # Read off the masks and applied last: the matmuls stay one kernel, and a NaN in the data shows.
        visible = (mask if mask.dtype == BOOL else ~(ops.cast(mask, q.dtype) <= hide_at) for mask in masks)
        sees = ops.reduce(reduce(Value.__and__, visible), "max", [-1])
        output, weights = ops.where(sees, output, 0), ops.where(sees, weights, 0)
    stages = output, scaled, capped, masked, weights
    return Attended(*(ops.reshape(stage, (batch, heads, *stage.shape[3:])) for stage in stages))


def rotate(x: Value, cos: Value, sin: Value, interleaved: bool) -> Value:
    """Turns pairs of each head's leading elements, by angles given as `[batch, sequence, pairs]`."""
    expect(x.rank == 4 and cos.rank == sin.rank == 3, f"cannot rotate {x} by {cos} and {sin}")
    expect(is_float(x.dtype), f"needs floats, got {x}")
    builder, pairs = x.builder, cos.shape[2]
    # With the two halves of a pair on an axis of their own, the exchange is a view and nothing is joined.
    axis, paired = (4, (pairs, 2)) if interleaved else (3, (2, pairs))
    turning = ops.reshape(ops.widen(ops.narrow(x, 3, 0, 2 * pairs)), (*x.shape[:3], *paired))
    cos, sin = (builder.conform(ops.unsqueeze(ops.widen(t), 1, axis), turning.shape) for t in (cos, sin))
    signs = ops.unsqueeze(builder.constant([-1, 1], turning.dtype), 0 if interleaved else 1)
    turned = ops.cast(turning * cos + ops.flip(turning, axis) * (sin * signs), x.dtype)
    turned = ops.reshape(turned, (*x.shape[:3], 2 * pairs))
    return ops.concat([turned, ops.narrow(x, 3, 2 * pairs, x.shape[3] - 2 * pairs)], 3)


@operator("Attention", since=23)
def attention(
    context: Context,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_k: Value | None = None,
    past_v: Value | None = None,
    lengths: Value | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
) -> Sequence[Value]:
    expect((past_k is None) == (past_v is None), "past_key and past_value come together")
    expect(past_k is None or lengths is None, "nonpad_kv_seqlen cannot be combined with past_key")
    expect(0 <= qk_matmul_output_mode <= 3, f"qk_matmul_output_mode cannot be {qk_matmul_output_mode}")
    if packed := q.rank == 3:
        q, k, v = split_heads(q, q_num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    expect(q.rank == k.rank == v.rank == 4, f"cannot attend with {q} to {k} and {v}")

    offset: Operand = 0
    masks = []
    if past_k is not None and past_v is not None:
        k, v, offset = ops.concat([past_k, k], 2), ops.concat([past_v, v], 2), past_k.shape[2]
    if lengths is not None:
        lengths = ops.reshape(lengths, (q.shape[0], 1, 1, 1))
        offset = lengths - q.shape[2]
        masks.append(ops.iota(context.builder, k.shape[2], 3, 4) < lengths)
    if mask is not None:
        masks.append(_covering(context, mask, k.shape[2]))
    hide_at = -math.inf if masks or left_window_size >= 0 else None
    masks += within_window(q, k, offset, left_window_size, 0 if is_causal else right_window_size)

    precise = ops.cast(q, F64) if softmax_precision == onnx.TensorProto.DOUBLE else q
    y, *stages = attend(precise, k, v, masks, scale=scale, softcap=softcap, hide_at=hide_at)
    y = ops.cast(y, q.dtype)
    return join_heads(y) if packed else y, k, v, ops.cast(stages[qk_matmul_output_mode], q.dtype)


def _covering(context: Context, mask: Value, keys: Dim) -> Value:
    """From opset 24, the keys past the end of a short mask are hidden."""
    if context.opset < 24 or mask.rank == 0 or mask.builder.assume.equal(mask.shape[-1], keys, likely=True):
        return mask
    mask.builder.assume.require_at_most(mask.shape[-1], keys, "the mask is longer than the keys")
    mask = mask if mask.dtype == BOOL or is_float(mask.dtype) else ops.cast(mask, F64)
    pads = [*[(0, 0)] * (mask.rank - 1), (0, keys - mask.shape[-1])]
    return ops.pad(mask, pads, False if mask.dtype == BOOL else -math.inf)


@operator("RotaryEmbedding", since=23)
def rotary_embedding(
    x: Value,
    cos: Value,
    sin: Value,
    positions: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    heads = x if x.rank == 4 else split_heads(x, num_heads)
    pairs = (rotary_embedding_dim or heads.shape[3]) // 2
    cos, sin = (
        ops.with_shape(cache, (*cache.shape[:-1], pairs), "a cache needs one angle for each pair")
        for cache in (cos, sin)
    )
    if positions is not None:
        cos, sin = ops.gather(cos, positions), ops.gather(sin, positions)
    y = rotate(heads, cos, sin, bool(interleaved))
    return y if x.rank == 4 else join_heads(y)

"""The primitives that carry a model's compute: matmul, sliding windows and attention."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from stolon.core.dims import product
from stolon.core.dtypes import F32, F64, I8, I32, U8, Array, DType, is_float, is_native
from stolon.ir.primitive import Kind, Primitive, Type, Typed, expect, joint_shape, same_dtype
from stolon.ir.primitives import elementwise
from stolon.ir.primitives.reductions import COMBINERS, identity, softmax, widened
from stolon.ir.window import Window


def _result_dtype(a: Typed, b: Typed) -> DType:
    """The products of bytes, signed or not, are summed exactly in int32."""
    if a.dtype in (I8, U8) and b.dtype in (I8, U8):
        return I32
    expect(a.dtype.kind not in "bO", "a matmul or a convolution needs numbers")
    return same_dtype(a, b)


def _accumulator(dtype: DType) -> DType:
    return F64 if is_float(dtype) else dtype


def _infer_dot(a: Typed, b: Typed) -> Type:
    expect(a.shape[-1] == b.shape[-2], "the inner sizes of a matmul differ")
    batch = joint_shape([a.shape[:-2], b.shape[:-2]])
    return Type(_result_dtype(a, b), (*batch, a.shape[-2], b.shape[-1]))


def _dot(a: Array, b: Array) -> Array:
    dtype = _result_dtype(a, b)
    return np.asarray(a.astype(_accumulator(dtype)) @ b.astype(_accumulator(dtype))).astype(dtype)


def _shifted(x: Array, window: Window, fill: float) -> Iterator[Array]:
    """For each tap, the element that it covers at every position."""
    counts: Any = window.positions(x.shape[2:])
    pads: Any = ((0, 0), (0, 0), *window.pads)
    padded = np.pad(x, pads, constant_values=np.array(fill, x.dtype))
    for tap in np.ndindex(window.sizes):
        axes = zip(tap, window.dilations, window.strides, counts, strict=True)
        yield padded[:, :, *(slice(t * gap, t * gap + n * stride, stride) for t, gap, stride, n in axes)]


def _infer_conv(x: Typed, w: Typed, *, window: Window, groups: int) -> Type:
    expect(w.shape[2:] == window.sizes, f"the weights {w.shape} do not match the window {window.sizes}")
    expect(x.shape[1] == w.shape[1] * groups, "the input's channels do not match the weights")
    expect(w.shape[0] % groups == 0, "the groups do not divide the filters")
    return Type(_result_dtype(x, w), (x.shape[0], w.shape[0], *window.positions(x.shape[2:])))


def _conv(x: Array, w: Array, *, window: Window, groups: int) -> Array:
    result: Any = _infer_conv(x, w, window=window, groups=groups)
    wide = _accumulator(result.dtype)
    batch, filters, depth, pixels = len(x), len(w) // groups, w.shape[1], math.prod(result.shape[2:])
    total = np.zeros((batch, groups, filters, pixels), wide)
    for tap, covered in zip(np.ndindex(window.sizes), _shifted(x.astype(wide), window, 0), strict=True):
        weights = w[:, :, *tap].astype(wide).reshape(groups, filters, depth)
        total += weights @ covered.reshape(batch, groups, depth, pixels)
    return total.reshape(result.shape).astype(result.dtype)


def _infer_pool(x: Typed, *, window: Window, combine: str) -> Type:
    expect(is_native(x.dtype), f"a pool is not defined for {x.dtype}")
    return Type(x.dtype, (*x.shape[:2], *window.positions(x.shape[2:])))


def _pool(x: Array, *, window: Window, combine: str) -> Array:
    covered = list(_shifted(widened(x), window, identity(combine, x.dtype)))
    return np.asarray(COMBINERS[combine].reduce(covered)).astype(x.dtype)


def _infer_attention(q: Typed, k: Typed, v: Typed, *others: Typed, **_: Any) -> Type:
    return _infer_dot(_infer_dot(q, k), v)


Steps = tuple[tuple[str, int, int], ...]


def _weights(q: Array, k: Array, others: Sequence[Array], steps: Steps, nan_to_zero: bool) -> Array:
    weights = softmax(_stepped(_dot(q, k), others, steps), axis=-1)
    return np.where(np.isnan(weights), 0, weights) if nan_to_zero else weights


def _stepped(scores: Array, others: Sequence[Array], steps: Steps) -> Array:
    meanings = {primitive.name: primitive.evaluate for primitive in elementwise.PRIMITIVES}
    for name, position, count in steps:
        operands, others = others[:count], others[count:]
        scores = meanings[name](*operands[:position], scores, *operands[position:])
    return scores


def attention(q: Array, k: Array, v: Array, *others: Array, steps: Steps, nan_to_zero: bool) -> Array:
    return _dot(_weights(q, k, others, steps, nan_to_zero), v)


def heads_inside(rank: int) -> list[int]:
    """The order of [batch, *heads, rows, columns] in which a model merges its heads again."""
    return [0, rank - 2, *range(1, rank - 2), rank - 1] if rank > 2 else [0, 1]


def _infer_attention_gradient(q: Typed, k: Typed, v: Typed, g: Typed, *others: Typed, **_: Any) -> Type:
    expect(
        q.shape[:-2] == k.shape[:-2] == v.shape[:-2], "the heads of an attention's gradient are not shared"
    )
    expect(g.shape == _infer_attention(q, k, v).shape, "a gradient has the shape of its value")
    return Type(same_dtype(q, k, v, g), (product(q.shape) + product(k.shape) + product(v.shape),))


def _attention_gradient(
    q: Array, k: Array, v: Array, g: Array, *others: Array, steps: Steps, back: Steps, nan_to_zero: bool
) -> Array:
    weights = _weights(q, k, others, steps, nan_to_zero)
    slopes = _dot(g, v.swapaxes(-1, -2))
    slopes = weights * (slopes - (weights * slopes).sum(-1, keepdims=True))
    slopes = _stepped(slopes, others[sum(count for *_, count in steps) :], back)
    pairs = (slopes, k.swapaxes(-1, -2)), (slopes.swapaxes(-1, -2), q), (weights.swapaxes(-1, -2), g)
    return np.concatenate([_dot(*pair).transpose(heads_inside(q.ndim)).ravel() for pair in pairs])


def _infer_dequantize(x: Typed, scale: Typed, zero: Typed) -> Type:
    expect(same_dtype(x, zero).itemsize == 1 and scale.dtype == F32, "needs bytes and a float32 scale")
    expect(joint_shape([x.shape, scale.shape, zero.shape]) == x.shape, "the parameters must broadcast to x")
    return Type(F32, x.shape)


def _dequantize(x: Array, scale: Array, zero: Array) -> Array:
    return np.asarray((x.astype(F32) - zero.astype(F32)) * scale)


PRIMITIVES = (
    # It stays whole until the passes have seen whether a matmul or a convolution reads it.
    Primitive("dequantize", Kind.KERNEL, _infer_dequantize, _dequantize, deferred=True),
    Primitive("dot", Kind.KERNEL, _infer_dot, _dot),  # [..., M, K] by [..., K, N]
    Primitive("conv", Kind.KERNEL, _infer_conv, _conv),  # [N, C, ...] by [filters, C / groups, ...]
    Primitive("pool", Kind.KERNEL, _infer_pool, _pool),  # padding takes no part
    # softmax(f(q @ k)) @ v, where f scales and masks. Each of f's `steps` is an elementwise primitive,
    # the position of the scores among its operands, and how many of the other operands it takes.
    Primitive("attention", Kind.KERNEL, _infer_attention, attention),
    # The gradients of q, of k's transpose and of v, each with its `heads_inside`, flat and end to end.
    # The steps `back` take a gradient through f, with the other operands that `steps` leave over.
    Primitive("attention_gradient", Kind.KERNEL, _infer_attention_gradient, _attention_gradient),
)

"""Attention over key-value caches that lie in pages, outside the graph. Each token has its own sequence.

The operand `pages` is a table of addresses, with a row for each sequence. `owners` gives each token's row,
and `positions` its place in that sequence. Nothing checks these, so only Stolon itself ever feeds them.
"""

import ctypes
from typing import Any

import numpy as np

from stolon.core.dtypes import F32, Array
from stolon.ir.cache_layer import LARGEST_LEVEL, PAGE_LENGTH, CacheLayer
from stolon.ir.primitive import Kind, Primitive, Type, Typed
from stolon.ir.primitives.contractions import Steps, attention


def _heads(page: int, layer: CacheLayer) -> Array:
    memory = (ctypes.c_char * layer.end).from_address(int(page))
    return np.frombuffer(memoryview(memory), layer.head, offset=layer.offset)


def _append(
    pages: Array, owners: Array, positions: Array, keys: Array, values: Array, *, layer: CacheLayer
) -> Array:
    for owner, position, key, value in zip(owners, positions, keys, values, strict=True):
        heads, row = _heads(pages[owner, position // PAGE_LENGTH], layer), position % PAGE_LENGTH
        if layer.is_scaled:
            heads["keys"][:, :, row], heads["key_scales"][:, row] = _levels(key)
            heads["values"][:, row, : layer.columns], heads["value_scales"][:, row] = _levels(value)
        else:
            heads["keys"][:, :, row], heads["values"][:, row, : layer.columns] = key, value
    return owners


def _levels(x: Array) -> tuple[Array, Array]:
    scales = np.abs(x).max(-1) / LARGEST_LEVEL
    return np.rint(np.nan_to_num(x / scales[:, None])), scales


def _attend(
    pages: Array,
    owners: Array,
    positions: Array,
    starts: Array,
    queries: Array,
    *others: Array,
    layer: CacheLayer,
    **form: Any,
) -> Array:
    results = np.empty((*queries.shape[:-1], layer.columns), F32)
    for token, (owner, last) in enumerate(zip(owners, positions, strict=True)):
        parts = [_heads(page, layer) for page in pages[owner, : last // PAGE_LENGTH + 1]]
        keys = np.concatenate([x["keys"] for x in parts], 2).astype(F32)
        values = np.concatenate([x["values"][..., : layer.columns] for x in parts], 1).astype(F32)
        if layer.is_scaled:
            keys *= np.concatenate([x["key_scales"] for x in parts], 1)[:, None]
            values *= np.concatenate([x["value_scales"] for x in parts], 1)[..., None]
        own = (x[token % len(x), ..., : last + 1] for x in others)
        results[token] = attention(queries[token], keys[..., : last + 1], values[:, : last + 1], *own, **form)
    return results


def _infer_attend(*operands: Typed, layer: CacheLayer, steps: Steps, nan_to_zero: bool) -> Type:
    return Type(F32, (*operands[4].shape[:-1], layer.columns))


PRIMITIVES = (
    # Writes keys [tokens, heads, depth] and values [tokens, heads, columns] at their positions. It gives
    # `owners` back, and whatever reads the layer takes them from here, so that it comes later.
    Primitive("append_to_pages", Kind.KERNEL, lambda _, x, *__, layer: Type(x.dtype, x.shape), _append),
    # `attention` of queries [tokens, heads, group, depth] to the positions up to their own. The other
    # operands broadcast to [tokens, heads, group, positions], and hide all positions before `starts`.
    Primitive("paged_attention", Kind.KERNEL, _infer_attend, _attend),
)

"""Random numbers, as a function of the operand, which is a counter, and of the attributes.

A `seed` holds one 32-bit number, or none if every run is to draw afresh. In training all draws follow from
the trainer's seed, and `name` tells the nodes apart.
"""

import math
from typing import Any

import numpy as np

from stolon.core.dtypes import Array, DType
from stolon.ir.counters import NOT_TRAINING
from stolon.ir.primitive import Kind, Primitive


def _generator(
    counter: Array, seed: tuple[int, ...], name: str
) -> "np.random.Generator | np.random.RandomState":
    if counter[0] != NOT_TRAINING:
        return np.random.default_rng([*counter.tolist(), *seed, *name.encode()])
    if not seed:
        return np.random.default_rng()
    # Only the older generator promises the same stream in every release of NumPy.
    if counter[1:].any():
        return np.random.RandomState([*seed, *counter[1:].astype("<i8").view("<u4")])
    return np.random.RandomState(*seed)  # the first draw is the one that ONNX's own cases expect


def _uniform(
    counter: Array, *, shape: tuple[int, ...], dtype: DType, low: float, high: float, **key: Any
) -> Array:
    return (_generator(counter, **key).random(shape) * (high - low) + low).astype(dtype)


def _normal(
    counter: Array, *, shape: tuple[int, ...], dtype: DType, mean: float, scale: float, **key: Any
) -> Array:
    return (_generator(counter, **key).standard_normal(shape) * scale + mean).astype(dtype)


def _drawn_bytes(counter: Array, *, shape: tuple[int, ...], **_: Any) -> int:
    return 2 * 8 * math.prod(shape)  # they are drawn and scaled in float64


PRIMITIVES = (
    Primitive("random_uniform", Kind.HOST, None, _uniform, _drawn_bytes, random=True),
    Primitive("random_normal", Kind.HOST, None, _normal, _drawn_bytes, random=True),
)

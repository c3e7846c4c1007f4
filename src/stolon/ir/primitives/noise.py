"""Random numbers. A `seed` holds one 32-bit number, or none if every run is to draw afresh."""

import numpy as np

from stolon.core.dtypes import Array, DType
from stolon.ir.primitive import Kind, Primitive


def _generator(seed: tuple[int, ...]) -> "np.random.Generator | np.random.RandomState":
    # Only the older generator promises the same stream in every release of NumPy.
    return np.random.RandomState(*seed) if seed else np.random.default_rng()


def _uniform(
    *, shape: tuple[int, ...], dtype: DType, seed: tuple[int, ...], low: float, high: float
) -> Array:
    return (_generator(seed).random(shape) * (high - low) + low).astype(dtype)


def _normal(
    *, shape: tuple[int, ...], dtype: DType, seed: tuple[int, ...], mean: float, scale: float
) -> Array:
    return (_generator(seed).standard_normal(shape) * scale + mean).astype(dtype)


PRIMITIVES = (
    Primitive("random_uniform", Kind.HOST, None, _uniform, random=True),
    Primitive("random_normal", Kind.HOST, None, _normal, random=True),
)

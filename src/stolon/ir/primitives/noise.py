"""Random numbers. A `seed` holds one 32-bit number, or none if every run is to draw afresh.

In training, an operand gives the trainer's seed and step, and `seed` also tells the nodes apart.
"""

import numpy as np

from stolon.core.dtypes import Array, DType
from stolon.ir.primitive import Kind, Primitive


def _generator(
    seed: tuple[int, ...], entropy: tuple[Array, ...]
) -> "np.random.Generator | np.random.RandomState":
    if entropy:
        return np.random.default_rng([*entropy[0].tolist(), *seed])
    # Only the older generator promises the same stream in every release of NumPy.
    return np.random.RandomState(*seed) if seed else np.random.default_rng()


def _uniform(
    *entropy: Array, shape: tuple[int, ...], dtype: DType, seed: tuple[int, ...], low: float, high: float
) -> Array:
    return (_generator(seed, entropy).random(shape) * (high - low) + low).astype(dtype)


def _normal(
    *entropy: Array, shape: tuple[int, ...], dtype: DType, seed: tuple[int, ...], mean: float, scale: float
) -> Array:
    return (_generator(seed, entropy).standard_normal(shape) * scale + mean).astype(dtype)


PRIMITIVES = (
    Primitive("random_uniform", Kind.HOST, None, _uniform, random=True),
    Primitive("random_normal", Kind.HOST, None, _normal, random=True),
)

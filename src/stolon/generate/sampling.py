"""From logits to the next token, with Transformers' steps in Transformers' order."""

from collections.abc import Sequence

import numpy as np

from stolon.core.dtypes import F32, F64, Array
from stolon.core.errors import ModelError
from stolon.generate.settings import GenerationSettings


class Sampler:
    """One request's. It draws once for each token, so the seed alone decides."""

    def __init__(self, settings: GenerationSettings, prompt: Sequence[int], vocabulary_size: int) -> None:
        self._settings, self._random = settings, np.random.default_rng(settings.seed)
        self._seen = np.zeros(vocabulary_size, bool)
        self._seen[prompt] = True

    def choose(self, logits: Array) -> int:
        """It writes to `logits`, in which a forbidden token has minus infinity."""
        if (penalty := self._settings.repetition_penalty) != 1:
            repeated = logits[seen := np.flatnonzero(self._seen)]
            with np.errstate(over="ignore"):
                logits[seen] = np.where(repeated < 0, repeated * penalty, repeated / penalty)
        token = int(logits.argmax())  # which finds any NaN
        if not np.isfinite(logits[token]):
            raise ModelError(f"the model's highest logit is {logits[token]}, so no token can be chosen")
        if self._settings.temperature:
            candidates, weights = distribution(logits, self._settings)
            totals = weights.cumsum(dtype=F64)
            token = int(candidates[totals.searchsorted(self._random.random() * totals[-1], "right")])
        self._seen[token] = True
        return token


def distribution(logits: Array, settings: GenerationSettings) -> tuple[Array, Array]:
    """The tokens that `top_k` and `top_p` leave, and their relative weights. Equal logits stay together."""
    if 0 < settings.top_k < len(logits):
        logits = logits[candidates := _highest(logits, settings.top_k)]
    else:
        candidates = np.arange(len(logits))
    temperature = F32.type(min(max(settings.temperature, 1e-37), 1e37))
    with np.errstate(over="ignore"):
        weights = np.exp((logits - logits.max()) / temperature)
    if settings.top_p < 1:
        total = weights.sum(dtype=F64)
        # Lighter tokens than these could not make up the rest of the weight together, and need no sorting.
        falling = np.sort(weights[weights >= F32.type((1 - settings.top_p) * total / len(weights) / 2)])[::-1]
        last = min(int(falling.cumsum(dtype=F64).searchsorted(settings.top_p * total)), len(falling) - 1)
        kept = np.flatnonzero(weights >= falling[last])
        candidates, weights = candidates[kept], weights[kept]
    return candidates, weights


def _highest(logits: Array, count: int) -> Array:
    """The peaks of a few groups give a bound first, since to partition all logits would slow each token."""
    groups = min(16 * count, len(logits))
    peaks = logits[: len(logits) // groups * groups].reshape(-1, groups).max(axis=0)
    near = np.flatnonzero(logits >= np.partition(peaks, -count)[-count])
    return near.compress(logits[near] >= np.partition(logits[near], -count)[-count])

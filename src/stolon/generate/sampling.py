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
    top_k = settings.top_k
    lowest = np.partition(logits, -top_k)[-top_k] if 0 < top_k < len(logits) else -np.inf
    candidates = np.flatnonzero(logits >= lowest)
    temperature = np.clip(settings.temperature, float(np.finfo(F32).tiny), float(np.finfo(F32).max))
    with np.errstate(over="ignore"):
        weights = np.exp((logits[candidates] - logits.max()) / F32.type(temperature))
    if settings.top_p < 1:
        falling = np.sort(weights)[::-1]
        totals = falling.cumsum(dtype=F64)
        kept = weights >= falling[totals.searchsorted(settings.top_p * totals[-1])]
        candidates, weights = candidates[kept], weights[kept]
    return candidates, weights

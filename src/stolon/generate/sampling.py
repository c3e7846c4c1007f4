"""From logits to the next token, with Transformers' steps in Transformers' order."""

from collections.abc import Sequence

import numpy as np

from stolon.core.dtypes import F32, F64, Array
from stolon.core.errors import ModelError
from stolon.generate.settings import GenerationSettings

BLOCK = 512


class Sampler:
    """One request's. It has random numbers of its own, so the seed alone decides."""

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
        if self._settings.temperature and 0 < self._settings.top_k < len(logits):
            candidates = _highest(logits, self._settings.top_k)
            token = int(candidates[self._draw(logits[candidates], logits[token])])
        elif self._settings.temperature:
            token = self._draw(logits, logits[token])
        self._seen[token] = True
        return token

    def _draw(self, logits: Array, highest: float) -> int:
        """From those that `top_p` leaves, among which equal logits stay together.

        To sort them all would be slow. So it draws from all, and after a miss from those that are heavier.
        """
        weights, top_p = logits - highest, self._settings.top_p
        with np.errstate(over="ignore"):
            weights *= F32.type(1 / min(max(self._settings.temperature, 1e-37), 1e37))
        np.exp(weights, out=weights)
        choice, total = _weighted_choice(weights, self._random)
        while top_p < 1 and weights[choice] < 1:
            weights *= weights > weights[choice]
            other, heavier = _weighted_choice(weights, self._random)
            if heavier < top_p * total:
                break
            choice = other
        return choice


def _weighted_choice(weights: Array, random: np.random.Generator) -> tuple[int, float]:
    """Also gives the total weight. A block is chosen first, since a running sum of all would be slow."""

    def among(totals: Array) -> int:
        return int(totals.searchsorted(random.random() * totals[-1], "right"))

    totals = np.add.reduceat(weights, np.arange(0, len(weights), BLOCK)).cumsum(dtype=F64)
    start = among(totals) * BLOCK
    return start + among(weights[start : start + BLOCK].cumsum(dtype=F64)), totals[-1]


def _highest(logits: Array, count: int) -> Array:
    """The peaks of a few groups give a bound first, since to partition all logits would slow each token."""
    groups = min(16 * count, len(logits))
    peaks = logits[: len(logits) // groups * groups].reshape(-1, groups).max(axis=0)
    near = np.flatnonzero(logits >= np.partition(peaks, -count)[-count])
    return near.compress(logits[near] >= np.partition(logits[near], -count)[-count])

import numpy as np
import pytest

import stolon
from stolon.generate.sampling import Sampler, distribution
from stolon.generate.settings import GenerationSettings

LOGITS = np.log(np.array([0.1, 0.4, 0.05, 0.3, 0.15], np.float32))


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ({}, [0.1, 0.4, 0.05, 0.3, 0.15]),
        ({"temperature": 0.5, "top_k": 0}, [0.01, 0.16, 0.0025, 0.09, 0.0225]),
        ({"temperature": 1e-300}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e300}, [1, 1, 1, 1, 1]),
        ({"top_k": 2}, [0, 0.4, 0, 0.3, 0]),
        ({"top_p": 0.75}, [0, 0.4, 0, 0.3, 0.15]),  # the token that crosses it stays
        ({"top_p": 0}, [0, 1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.8}, [0, 0.4, 0, 0.3, 0]),  # of what top_k leaves
        ({"temperature": 0.5, "top_p": 0.5}, [0, 1, 0, 0, 0]),  # and after the temperature
    ],
)
def test_the_distribution(settings, shares):
    candidates, weights = distribution(LOGITS, GenerationSettings(**settings))
    found = np.bincount(candidates, weights, len(LOGITS))
    np.testing.assert_allclose(found / found.sum(), np.divide(shares, sum(shares)), atol=1e-6)


@pytest.mark.parametrize("top_k", [0, 1, 7, 50, 1002])
def test_a_large_vocabulary_gives_what_a_full_sort_does(top_k):
    random = np.random.default_rng(top_k)
    for top_p in (0.3, 0.9, 0.999, 1):
        logits = 3 * random.standard_normal(1003, np.float32)
        logits[-1] = logits.max() + 0.1  # which lies in no whole row of groups
        order = np.argsort(-logits)[: top_k or None]
        weights = np.exp(logits[order], dtype=float)
        expected = order[weights.cumsum() - weights < top_p * weights.sum()]
        candidates, _ = distribution(logits, GenerationSettings(top_k=top_k, top_p=top_p))
        assert candidates.tolist() == sorted(expected)


def test_draws_follow_it_and_avoid_what_is_forbidden():
    sampler, logits = Sampler(GenerationSettings(seed=0), [0], 7), np.pad(LOGITS, 1, constant_values=-np.inf)
    counts = np.bincount([sampler.choose(logits) for _ in range(3000)], minlength=7)
    np.testing.assert_allclose(counts / 3000, np.exp(logits), rtol=0.25)


@pytest.mark.parametrize("logits", [[4, 3.5, 3, 1], [-2, -2.5, -3, -9]])
def test_the_prompt_and_the_reply_are_penalised_once_whatever_their_sign(logits):
    sampler = Sampler(GenerationSettings(temperature=0, repetition_penalty=2), [0, 0, 0], 4)
    assert [sampler.choose(np.array(logits, np.float32)) for _ in range(3)] == [1, 2, 0]


def test_logits_that_are_not_numbers_are_an_error():
    with pytest.raises(stolon.ModelError, match="nan"):
        Sampler(GenerationSettings(), [0], 2).choose(np.array([1, np.nan], np.float32))

import numpy as np
import pytest

import stolon
from stolon.generate.sampling import Sampler
from stolon.generate.settings import GenerationSettings

LOGITS = np.log(np.array([0.1, 0.4, 0.05, 0.3, 0.15], np.float32))


def shares_drawn(logits, count, **settings):
    sampler = Sampler(GenerationSettings(seed=0, **settings), [0], len(logits))
    return np.bincount([sampler.choose(logits) for _ in range(count)], minlength=len(logits)) / count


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
    found = shares_drawn(LOGITS, 2000, **settings)
    np.testing.assert_allclose(found, np.divide(shares, sum(shares)), atol=0.03)
    assert np.array_equal(found > 0, np.greater(shares, 0))


@pytest.mark.parametrize("top_k", [0, 1, 7, 50, 1202])
@pytest.mark.parametrize("top_p", [0.3, 0.9, 1])
def test_a_large_vocabulary_gives_what_a_full_sort_does(top_k, top_p):
    logits = 3 * np.random.default_rng(top_k).standard_normal(1203, np.float32)
    logits[-1] = logits.max() + 0.1  # which lies in no whole row of groups, and in no whole block
    order = np.argsort(-logits)[: top_k or None]
    weights = np.exp(logits[order], dtype=float)
    weights[weights.cumsum() - weights >= top_p * weights.sum()] = 0
    expected = np.bincount(order, weights / weights.sum(), len(logits))
    found = shares_drawn(logits, 1500, top_k=top_k, top_p=top_p)
    np.testing.assert_allclose(found, expected, atol=0.035)
    assert not found[expected == 0].any()
    assert found[expected > 0.005].all()


def test_draws_avoid_what_is_forbidden():
    logits = np.pad(LOGITS, 1, constant_values=-np.inf)
    np.testing.assert_allclose(shares_drawn(logits, 3000), np.exp(logits), rtol=0.25)


@pytest.mark.parametrize("logits", [[4, 3.5, 3, 1], [-2, -2.5, -3, -9]])
def test_the_prompt_and_the_reply_are_penalised_once_whatever_their_sign(logits):
    sampler = Sampler(GenerationSettings(temperature=0, repetition_penalty=2), [0, 0, 0], 4)
    assert [sampler.choose(np.array(logits, np.float32)) for _ in range(3)] == [1, 2, 0]


def test_logits_that_are_not_numbers_are_an_error():
    with pytest.raises(stolon.ModelError, match="nan"):
        Sampler(GenerationSettings(), [0], 2).choose(np.array([1, np.nan], np.float32))

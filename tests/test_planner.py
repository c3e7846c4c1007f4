import itertools
import random

import pytest

from stolon.memory.planner import Planner


@pytest.mark.parametrize("seed", range(20))
def test_buffers_that_are_alive_together_never_overlap(seed):
    rng = random.Random(seed)
    lifetimes = [(first, first + rng.randrange(8)) for first in rng.choices(range(30), k=40)]
    sizes = [64 * rng.randrange(50) for _ in lifetimes]
    planner = Planner(lifetimes)
    offsets, height = planner.place(sizes)
    for a, b in itertools.combinations(range(len(sizes)), 2):
        if max(lifetimes[a][0], lifetimes[b][0]) <= min(lifetimes[a][1], lifetimes[b][1]):
            assert max(offsets[a], offsets[b]) >= min(offsets[a] + sizes[a], offsets[b] + sizes[b])
    assert planner.lower_bound(sizes) <= height == max(map(sum, zip(offsets, sizes, strict=True)))


def test_a_crowd_of_buffers_is_placed_apart_and_nearly_tight():
    rng = random.Random(0)
    lifetimes = [(first, first + rng.randrange(600)) for first in range(1200)]
    sizes = [64 * rng.randrange(50) for _ in lifetimes]
    planner = Planner(lifetimes)
    offsets, height = planner.place(sizes)
    for a, b in itertools.combinations(range(len(sizes)), 2):
        if lifetimes[b][0] <= lifetimes[a][1] and sizes[a] and sizes[b]:
            assert max(offsets[a], offsets[b]) >= min(offsets[a] + sizes[a], offsets[b] + sizes[b])
    assert max(map(sum, zip(offsets, sizes, strict=True))) == height <= 1.15 * planner.lower_bound(sizes)


def test_a_chain_needs_two_buffers():
    planner = Planner([(step, step + 1) for step in range(10)])
    assert planner.place([64] * 10)[1] == planner.lower_bound([64] * 10) == 128

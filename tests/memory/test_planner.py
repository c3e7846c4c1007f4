import itertools
import random

import pytest

from stolon.memory import planner as planning
from stolon.memory.planner import NEAR_ENOUGH, Planner, Timeline


def jigsaw(seed, unit=64):
    """A rectangle cut into pieces at random, so that a plan with no gaps exists."""
    rng, pieces = random.Random(seed), [(0, 255, 1024)]
    for _ in range(120):
        first, last, size = pieces.pop(rng.randrange(min(len(pieces), 8)))
        if rng.random() < 0.6 and first < last:
            cut = rng.randrange(first, last)
            pieces += (first, cut, size), (cut + 1, last, size)
        else:
            cut = rng.randrange(size + 1)
            pieces += (first, last, cut), (first, last, size - cut)
    rng.shuffle(pieces)
    return [piece[:2] for piece in pieces], [unit * size for *_, size in pieces]


@pytest.fixture
def further_plans(monkeypatch):
    """The orders that the planner goes on to try after its first plan."""
    orders, place = [], planning.from_the_floor
    monkeypatch.setattr(planning, "from_the_floor", lambda *given: orders.append(given[0]) or place(*given))
    return orders


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("effort", [None, 30_000])
def test_buffers_that_are_alive_together_never_overlap(seed, effort):
    rng = random.Random(seed)
    lifetimes = [(first, first + rng.randrange(8)) for first in rng.choices(range(30), k=40)]
    sizes = [64 * rng.randrange(50) for _ in lifetimes]
    planner = Planner(lifetimes)
    offsets, height = planner.place(sizes, effort)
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


def test_nothing_needs_no_room():
    assert Planner([]).place([]) == ([], 0)
    assert Planner([(0, 1), (1, 2)]).place([0, 0]) == ([0, 0], 0)


def test_more_effort_gives_lower_plans_and_the_same_ones_each_time():
    totals = [0, 0, 0]
    for lifetimes, sizes in map(jigsaw, range(6)):
        planner = Planner(lifetimes)
        plans = [planner.place(sizes, effort) for effort in (0, 40_000, 400_000)]
        heights = [height for _, height in plans]
        assert heights == sorted(heights, reverse=True)
        assert planner.lower_bound(sizes) == 64 * 1024 <= heights[-1]
        assert planner.place(sizes, 400_000) == plans[-1]
        totals = list(map(sum, zip(totals, heights, strict=True)))
    assert totals[0] > totals[1] > totals[2]
    assert totals[2] <= 1.05 * 6 * 64 * 1024


def test_the_default_effort_follows_what_is_at_stake(further_plans):
    lifetimes, small = jigsaw(0)
    planner, scale = Planner(lifetimes), 1 << 14
    _, first = planner.place(small)
    assert first > NEAR_ENOUGH * planner.lower_bound(small)
    assert not further_plans
    assert planner.place([scale * size for size in small])[1] < scale * first


def test_the_search_stops_near_the_bound(further_plans):
    planner, sizes = Planner([(0, 0), (0, 1), (1, 2), (2, 2)]), [192, 128, 128, 192]
    assert planner.place(sizes, effort=0)[1] == 448
    assert planner.place(sizes, effort=10**6)[1] <= NEAR_ENOUGH * planner.lower_bound(sizes)
    assert len(further_plans) < 100


@pytest.mark.parametrize("seed", range(10))
def test_validation_refuses_exactly_the_plans_that_overlap(seed):
    rng = random.Random(seed)
    for _ in range(100):
        lifetimes = [(first, first + rng.randrange(3)) for first in rng.choices(range(5), k=5)]
        offsets, sizes = rng.choices(range(8), k=5), rng.choices(range(4), k=5)
        cells = [
            cell
            for (first, last), offset, size in zip(lifetimes, offsets, sizes, strict=True)
            for cell in itertools.product(range(first, last + 1), range(offset, offset + size))
        ]
        if len(set(cells)) == len(cells):
            Timeline(lifetimes).validate(offsets, sizes)
        else:
            with pytest.raises(AssertionError, match="no room"):
                Timeline(lifetimes).validate(offsets, sizes)


def test_a_faulty_plan_is_never_returned(monkeypatch):
    monkeypatch.setattr(planning, "into_gaps", lambda *_: [0, 32])
    with pytest.raises(AssertionError, match="no room"):
        Planner([(0, 1), (1, 2)]).place([64, 64])

import random

import pytest
from tapes import random_tape, simulate

from stolon.fitting.dataflow import floor, peak
from stolon.fitting.eviction import shed

FACTS = {"batch": 32}


def arena_peak(tape, facts):
    """From the lifetimes that the planner is given."""
    segment, sizes = tape.segment(), tape.sizes(facts)
    return max(
        sum(sizes[slot] for slot, first, last in segment.temporaries if first <= position <= last)
        for position in range(len(segment.launches))
    )


@pytest.mark.parametrize("swap", [True, False])
@pytest.mark.parametrize("seed", range(60))
def test_random_tapes_keep_their_results_and_meet_the_target(seed, swap):
    tape, rng = random_tape(seed), random.Random(seed)
    facts = {"batch": rng.choice([1, 5, 32])}
    lowest, highest = floor(tape, facts), arena_peak(tape, facts)
    for target in (0, rng.randint(lowest, highest), rng.randint(lowest, highest)):
        fitted = shed(tape, facts, target, swap=swap)
        assert peak(fitted, facts) == arena_peak(fitted, facts) <= (max(target, lowest) if swap else highest)
        assert swap or fitted.swap_bytes == 0
        for sizes in (facts, {"batch": 77}):
            assert simulate(fitted, sizes) == simulate(tape, sizes)

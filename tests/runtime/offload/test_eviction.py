import random

import pytest

from stolon.core.dims import evaluate
from stolon.runtime.offload.planning import costs
from stolon.runtime.offload.planning.dataflow import floor, peak
from stolon.runtime.offload.planning.eviction import shed
from tests.helpers.schedules import BATCH, Sketch, chain, random_schedule, resnet, simulate, transformer

BINDINGS = {"batch": 32}


def arena_peak(schedule, bindings):
    """From the lifetimes that the planner is given."""
    segment, sizes = schedule.segment(), schedule.sizes(bindings)
    return max(
        sum(sizes[slot] for slot, first, last in segment.temporaries if first <= position <= last)
        for position in range(len(segment.launches))
    )


@pytest.mark.parametrize("seed", range(60))
def test_random_schedules_keep_their_results_and_meet_the_target(seed):
    schedule, rng = random_schedule(seed), random.Random(seed)
    bindings = {"batch": rng.choice([1, 5, 32])}
    lowest, highest = floor(schedule, bindings), arena_peak(schedule, bindings)
    for target in (0, rng.randint(lowest, highest), rng.randint(lowest, highest)):
        fitted = shed(schedule, bindings, target)
        assert peak(fitted, bindings) == arena_peak(fitted, bindings) <= max(target, lowest)
        for sizes in (bindings, {"batch": 77}):
            assert simulate(fitted, sizes) == simulate(schedule, sizes)


@pytest.mark.parametrize("seed", range(20))
def test_a_schedule_can_be_shed_twice(seed):
    schedule, other = random_schedule(seed), {"batch": 3}
    fitted = shed(shed(schedule, other, 0), BINDINGS, 0)
    assert peak(fitted, BINDINGS) == floor(schedule, BINDINGS)
    assert simulate(fitted, BINDINGS) == simulate(schedule, BINDINGS)


def test_a_schedule_that_fits_or_can_go_no_lower_is_left_alone():
    schedule = transformer(1)
    assert shed(schedule, BINDINGS, peak(schedule, BINDINGS)) is schedule
    lowest = shed(schedule, BINDINGS, 0)
    assert shed(lowest, BINDINGS, 0) is lowest


def test_shedding_is_deterministic():
    first, second = (shed(resnet(), BINDINGS, 500 << 20) for _ in range(2))
    assert (first.segment(), first.slots) == (second.segment(), second.slots)


def long_lived_value(flops=0, overwrite_source=False):
    s = Sketch()
    source = s.given(BATCH * 10_000)
    value = s.make(BATCH * 10_000, source, flops=flops)
    s.launch([s.make(BATCH * 10_000, source)], [source if overwrite_source else s.result(1)])
    s.launch([value], [s.result(1)])
    return s.schedule()


def kernels(schedule):
    return [launch.kernel for launch in schedule.segment().launches]


def test_a_cheap_value_is_recomputed():
    assert kernels(shed(long_lived_value(), BINDINGS, 0)) == ["k0", "k1", "k2", "k0", "k3"]


@pytest.mark.parametrize("why", [{"flops": 10**10}, {"overwrite_source": True}])
def test_a_value_that_is_dear_or_cannot_be_made_again_is_swapped(why):
    fitted = shed(long_lived_value(**why), BINDINGS, 0)
    assert kernels(fitted) == ["k0", "write_blocks", "prefetch_blocks", "k1", "k2", "read_blocks", "k3"]
    assert fitted.swap_bytes == BATCH * 40_000


@pytest.mark.parametrize("network", [lambda: transformer(6), resnet], ids=["transformer", "resnet"])
def test_a_training_step_fits_a_third_for_a_fifth_more_work(network):
    schedule = network()
    third = peak(schedule, BINDINGS) // 3
    fitted = shed(schedule, BINDINGS, third)
    assert peak(fitted, BINDINGS) <= third
    assert evaluate(fitted.swap_bytes, BINDINGS) <= third
    assert costs.seconds(fitted, BINDINGS) <= 1.2 * costs.seconds(schedule, BINDINGS)
    assert simulate(fitted, BINDINGS) == simulate(schedule, BINDINGS)


def test_a_long_chain_is_not_recomputed_over_and_over():
    schedule = chain(400)
    tenth = peak(schedule, BINDINGS) // 10
    fitted = shed(schedule, BINDINGS, tenth)
    assert peak(fitted, BINDINGS) <= tenth
    assert len(fitted.tasks) <= 2 * len(schedule.tasks)


def test_the_estimate_counts_arithmetic_memory_and_transfers():
    schedule, size = long_lived_value(flops=10**10), 32 * 40_000
    assert costs.seconds(schedule, BINDINGS) == pytest.approx(
        4 * costs.LAUNCH_SECONDS + 10**10 / costs.FLOP_RATE + (6 * size + 8) / costs.MEMORY_RATE
    )
    extra = costs.seconds(shed(schedule, BINDINGS, 0), BINDINGS) - costs.seconds(schedule, BINDINGS)
    assert extra == pytest.approx(3 * costs.LAUNCH_SECONDS + size / costs.WRITE_RATE + size / costs.READ_RATE)

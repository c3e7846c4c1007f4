import random

import pytest

from stolon.program.program import Repeat
from stolon.runtime.offload.planning.launch_schedule import Task
from stolon.runtime.offload.planning.ordering import lighter_order
from tests.helpers.schedules import launch, schedule_of


def peak(schedule):
    lives = schedule.segment().temporaries
    return max(
        sum(schedule.slots[life.slot].size for life in lives if life.first <= step <= life.last)
        for step in range(len(schedule.segment().launches))
    )


def history(schedule):
    """What each task finds in each of its slots, as the tasks that have written it so far."""
    written, seen = {}, {}
    for task in schedule.tasks:
        seen[task] = [written.get(slot, ()) for slot in task.slots]
        for slot in task.writes:
            written[slot] = (*written.get(slot, ()), task)
    return seen


def branches(count):
    """Each makes something large and reduces it, but all the large ones are made first."""
    launches = [launch("grow", [0], [1 + i]) for i in range(count)]
    launches += [launch("shrink", [1 + i], [1 + count + i]) for i in range(count)]
    launches.append(launch("join", range(1 + count, 1 + 2 * count), [1 + 2 * count]))
    return schedule_of(launches, [1, *[1000] * count, *[1] * count, 1])


@pytest.mark.parametrize("count", [2, 8, 200])
def test_branches_are_finished_one_at_a_time(count):
    assert peak(lighter_order(branches(count), {})) == 1000 + count


def test_the_hungrier_branch_goes_first():
    steps = [([0], [1]), ([0], [2]), ([2], [3]), ([3], [4]), ([1, 4], [5])]
    schedule = schedule_of([launch(i, *step) for i, step in enumerate(steps)], [1, 50, 100, 100, 1, 1])
    assert (peak(schedule), peak(lighter_order(schedule, {}))) == (250, 200)


def test_a_schedule_that_cannot_be_bettered_is_returned_itself():
    chain = schedule_of([launch(i, [i], [i + 1]) for i in range(3000)], [64] * 3001)
    for schedule in (chain, lighter_order(branches(5), {}), schedule_of([], [1, 1])):
        assert lighter_order(schedule, {}) is schedule


def test_work_in_place_counts_as_free():
    def schedule(in_place):
        steps = [([0], [1], ()), ([0], [2], ()), ([2], [3], in_place), ([1, 3], [4], ())]
        return schedule_of([launch(i, *step) for i, step in enumerate(steps)], [1, 50, 100, 100, 1])

    copying, overwriting = schedule(()), schedule(((2, 3),))
    assert lighter_order(copying, {}) is not copying
    assert lighter_order(overwriting, {}) is overwriting


def test_a_swapped_value_is_read_back_after_it_was_written():
    schedule = branches(4)
    out, back = (Task((launch("transfer", [schedule.swap_file, slot], []),)) for slot in (8, 0))
    tasks = lighter_order(
        schedule.with_tasks([*schedule.tasks[:-1], out, back, schedule.tasks[-1]]), {}
    ).tasks
    assert tasks[:2] != schedule.tasks[:2]
    assert tasks.index(out) < tasks.index(back)


def random_schedule(seed):
    rng, launches, slots = random.Random(seed), [], 1
    for name in range(rng.randrange(5, 40)):
        reads = rng.choices(range(slots), k=rng.randrange(3))
        if slots > 1 and rng.random() < 0.2:  # another part of a concatenation, or a scatter
            launches.append(launch(name, reads, [rng.randrange(1, slots)]))
        else:
            launches.append(launch(name, reads, [slots]))
            slots += 1
    first = rng.randrange(len(launches) - 2)
    repeats = [Repeat(first, first + rng.randrange(3), 2)] * rng.randrange(2)
    return schedule_of(launches, rng.choices([0, 1, 10, 100, 1000], k=slots), repeats)


def test_any_new_order_computes_the_same_in_less():
    improved = 0
    for seed in range(200):
        lighter = lighter_order(schedule := random_schedule(seed), {})
        assert len(lighter.tasks) == len(schedule.tasks), seed
        assert history(lighter) == history(schedule), seed
        assert lighter is schedule or peak(lighter) < peak(schedule), seed
        improved += lighter is not schedule
    assert improved > 100

"""Rough running times. They only rank alternatives, so they are the same on every machine."""

from collections.abc import Callable, Mapping
from functools import cache

from stolon.core.dims import Dim, evaluate
from stolon.program.program import TRANSFER, Address, Launch
from stolon.runtime.offload.planning.launch_schedule import LaunchSchedule

FLOP_RATE = 250e9  # all rates are for a second, and the others are in bytes
MEMORY_RATE = 20e9
READ_RATE = 12e9  # of a file in the page cache
WRITE_RATE = 2e9
LAUNCH_SECONDS = 1.5e-6


def seconds(schedule: LaunchSchedule, bindings: Mapping[str, int]) -> float:
    return sum(task_seconds(schedule, bindings))


def task_seconds(schedule: LaunchSchedule, bindings: Mapping[str, int]) -> list[float]:
    sizes = schedule.sizes(bindings)
    number = cache(lambda dim: evaluate(dim, bindings))
    return [
        sum(_launch_seconds(launch, sizes, number) for launch in task.launches)
        * (1 if task.times is None else number(task.times))
        for task in schedule.tasks
    ]


def read_seconds(size: int) -> float:
    """With its prefetch."""
    return 2 * LAUNCH_SECONDS + size / READ_RATE


def write_seconds(size: int) -> float:
    return LAUNCH_SECONDS + size / WRITE_RATE


def _launch_seconds(launch: Launch, sizes: Mapping[int, int], number: Callable[[Dim], int]) -> float:
    if launch.family == TRANSFER:
        size = launch.arguments[2]
        assert not isinstance(size, Address)
        is_prefetch = not isinstance(launch.arguments[-1], Address)
        rate = READ_RATE if launch.writes else WRITE_RATE
        return LAUNCH_SECONDS + (0 if is_prefetch else number(size) / rate)
    # An address that moves in a repeat reaches only one step's worth of its slot each time.
    touched = {
        x.slot: sizes[x.slot] if x.step == 0 else abs(number(x.step))
        for x in launch.arguments
        if isinstance(x, Address)
    }
    return LAUNCH_SECONDS + number(launch.flops) / FLOP_RATE + sum(touched.values()) / MEMORY_RATE

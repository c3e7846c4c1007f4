"""A schedule's temporaries as values that never change: each write to a slot makes a new one."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field

from stolon.memory.planner import Timeline
from stolon.runtime.offload.planning.costs import task_seconds
from stolon.runtime.offload.planning.launch_schedule import LaunchSchedule, Task

NEVER = -1


@dataclass(eq=False, slots=True)
class SlotVersion:
    slot: int
    size: int  # in bytes
    producer: "DataflowNode"
    last_use: int
    uses: list[int] = field(default_factory=list)  # positions on the schedule

    def next_use(self, now: int) -> int:
        return self.uses[bisect_left(self.uses, now)]


@dataclass(eq=False, slots=True)
class DataflowNode:
    """A task. It may write only part of a slot, so the slot's earlier value is among its inputs."""

    task: Task
    position: int
    seconds: float
    expiry: int  # the last position before which it can run again
    inputs: list[SlotVersion] = field(default_factory=list)
    outputs: list[SlotVersion] = field(default_factory=list)


def dataflow(schedule: LaunchSchedule, bindings: Mapping[str, int]) -> list[DataflowNode]:
    sizes, nodes = schedule.sizes(bindings), []
    current: dict[int, SlotVersion] = {}
    described = zip(schedule.tasks, task_seconds(schedule, bindings), _expiries(schedule), strict=True)
    for position, (task, seconds, expiry) in enumerate(described):
        node = DataflowNode(task, position, seconds, expiry)
        for slot in filter(schedule.temporaries.__contains__, task.slots):
            if value := current.get(slot):
                node.inputs.append(value)
                value.uses.append(position)
                value.last_use = position
            if value is None or slot in task.writes:
                current[slot] = SlotVersion(slot, sizes[slot], node, position)
                node.outputs.append(current[slot])
        nodes.append(node)
    return nodes


def peak(schedule: LaunchSchedule, bindings: Mapping[str, int]) -> int:
    """The most bytes of temporaries that are alive at any task."""
    sizes = schedule.sizes(bindings)
    uses = [(slot, position) for position, task in enumerate(schedule.tasks) for slot in task.slots]
    first, last = dict(reversed(uses)), dict(uses)
    slots = list(schedule.temporaries)
    return Timeline([(first[slot], last[slot]) for slot in slots]).peak([sizes[slot] for slot in slots])


def floor(schedule: LaunchSchedule, bindings: Mapping[str, int]) -> int:
    """The most bytes of temporaries that one task uses."""
    sizes, temporaries = schedule.sizes(bindings), schedule.temporaries
    needs = (sum(sizes[slot] for slot in task.slots if slot in temporaries) for task in schedule.tasks)
    return max(needs, default=0)


def _expiries(schedule: LaunchSchedule) -> list[int]:
    """A task that writes outside the arena runs once. Others can, until what they read there changes."""
    end = len(schedule.tasks)
    next_write: dict[int, int] = {}
    expiries = []
    for position, task in reversed(list(enumerate(schedule.tasks))):
        if lasting := task.writes - schedule.temporaries:
            expiries.append(NEVER)
            next_write.update(dict.fromkeys(lasting, position))
        else:
            expiries.append(min((next_write.get(slot, end) for slot in task.slots), default=end))
    return expiries[::-1]

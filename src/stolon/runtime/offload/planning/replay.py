"""A new schedule in the making, and where each value is at its end."""

from collections import defaultdict
from dataclasses import replace

from stolon.core.dims import Dim
from stolon.program.program import Address, Slot
from stolon.runtime.offload.planning import transfers
from stolon.runtime.offload.planning.dataflow import DataflowNode, SlotVersion
from stolon.runtime.offload.planning.launch_schedule import LaunchSchedule, Task
from stolon.runtime.offload.planning.transfers import Extent

PREFETCH_LEAD = 3  # tasks


class Replay:
    """Dropping a value takes no task. If it is to be read back, its write is put in with hindsight."""

    def __init__(self, schedule: LaunchSchedule) -> None:
        self.held: dict[SlotVersion, int] = {}  # the slot that each is in
        self.held_bytes = 0
        self.swapped: dict[SlotVersion, Extent] = {}
        self._schedule = schedule
        self._tasks: list[Task] = []
        self._after: defaultdict[int, list[Task]] = defaultdict(list)  # transfers that follow each task
        self._births: dict[SlotVersion, tuple[int, int]] = {}  # each one's first task, and its slot then
        self._added: list[Slot] = []
        self._swap_bytes: Dim = schedule.swap_bytes

    def run(self, node: DataflowNode) -> None:
        """Its inputs must be held, and its outputs not. An input that it overwrites is no longer held."""
        inputs = {value.slot: value for value in node.inputs}
        names = {slot: self.held[value] for slot, value in inputs.items()}
        for value in node.outputs:
            if value.slot in inputs:
                self.drop(inputs[value.slot])
            elif value in self._births:
                names[value.slot] = self._fresh_slot(value)
            slot = names.get(value.slot, value.slot)
            self._hold(value, slot)
            self._births.setdefault(value, (len(self._tasks), slot))
        self._tasks.append(node.task.renamed({old: new for old, new in names.items() if old != new}))

    def swap_in(self, value: SlotVersion) -> None:
        origin = value.producer.task.launches[-1].origin
        birth, first_slot = self._births[value]
        if value not in self.swapped:
            dtype, count, _, _ = self._schedule.slots[value.slot]
            extent = Extent(Address(self._schedule.swap_file), self._swap_bytes, count * dtype.itemsize)
            self.swapped[value] = extent
            self._swap_bytes += extent.size
            self._after[birth].insert(0, transfers.write(first_slot, extent, origin))
        extent, slot = self.swapped[value], self._fresh_slot(value)
        ahead = max(birth, len(self._tasks) - 1 - PREFETCH_LEAD)
        self._after[ahead].append(transfers.prefetch(extent, origin))
        self._tasks.append(transfers.read(extent, slot, origin))
        self._hold(value, slot)

    def drop(self, value: SlotVersion) -> None:
        if self.held.pop(value, None) is not None:
            self.held_bytes -= value.size

    def schedule(self) -> LaunchSchedule:
        tasks = (x for index, task in enumerate(self._tasks) for x in (task, *self._after.get(index, ())))
        return replace(self._schedule.with_tasks(tasks, self._added), swap_bytes=self._swap_bytes)

    def _hold(self, value: SlotVersion, slot: int) -> None:
        self.held[value] = slot
        self.held_bytes += value.size

    def _fresh_slot(self, value: SlotVersion) -> int:
        self._added.append(self._schedule.slots[value.slot])
        return len(self._schedule.slots) + len(self._added) - 1

"""A segment as a list of tasks that can be reordered, repeated and added to."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from stolon.core.dims import Dim, evaluate
from stolon.core.dtypes import I64
from stolon.core.memo import cached_property
from stolon.program.program import Address, Launch, Repeat, Segment, Slot, lifetimes


@dataclass(frozen=True, eq=False)
class Task:
    """One launch, or the launches of a repeat, which stay together."""

    launches: tuple[Launch, ...]
    times: Dim | None = None  # of a repeat

    @cached_property
    def slots(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(slot for launch in self.launches for slot in launch.slots))

    @cached_property
    def writes(self) -> frozenset[int]:
        return frozenset(slot for launch in self.launches for slot in launch.writes)

    def renamed(self, names: Mapping[int, int], offsets: Mapping[int, int] = {}) -> "Task":
        """On other slots. A slot that has one of `offsets` lies that many bytes into its new one."""
        if names.keys().isdisjoint(self.slots):
            return self
        return Task(tuple(_renamed(launch, names, offsets) for launch in self.launches), self.times)


@dataclass(frozen=True, eq=False)
class LaunchSchedule:
    """`slots` are the program's, and then those that offloading has added."""

    tasks: tuple[Task, ...]
    slots: tuple[Slot, ...]
    original: Segment
    swap_file: int  # the slot that holds its descriptor
    swap_bytes: Dim = 0
    given: tuple[int, ...] = ()  # added slots that a run supplies, after those that the original reads
    reordered: bool = False

    @classmethod
    def of(cls, segment: Segment, slots: Sequence[Slot]) -> Self:
        tasks = (Task(segment.launches[block.start : block.stop], times) for block, times in segment.blocks())
        return cls(tuple(tasks), (*slots, Slot(I64, 1)), segment, len(slots), given=(len(slots),))

    def with_tasks(self, tasks: Iterable[Task], added: Iterable[Slot] = ()) -> Self:
        return replace(self, tasks=tuple(tasks), slots=(*self.slots, *added))

    @cached_property
    def temporaries(self) -> frozenset[int]:
        """The slots that lie in the arena. The others are there from the segment's start to its end."""
        outside = {*self.original.reads, *self.original.creates, *self.given}
        used = {slot for task in self.tasks for slot in task.slots}
        return frozenset(slot for slot in used - outside if self.slots[slot].weight is None)

    def sizes(self, bindings: Mapping[str, int]) -> dict[int, int]:
        """The bytes of every slot that is used."""
        slots = {slot: self.slots[slot] for task in self.tasks for slot in task.slots}
        counts = {size: evaluate(size, bindings) for size in {slot.size for slot in slots.values()}}
        return {number: counts[slot.size] * slot.dtype.itemsize for number, slot in slots.items()}

    def segment(self) -> Segment:
        launches: list[Launch] = []
        repeats = []
        for task in self.tasks:
            if task.times is not None:
                repeats.append(Repeat(len(launches), len(launches) + len(task.launches) - 1, task.times))
            launches += task.launches
        lives = lifetimes(launches, repeats).values()
        return self.original._replace(
            launches=tuple(launches),
            temporaries=tuple(life for life in lives if life.slot in self.temporaries),
            reads=(*self.original.reads, *self.given),
            repeats=tuple(repeats),
        )


def _renamed(launch: Launch, names: Mapping[int, int], offsets: Mapping[int, int]) -> Launch:
    def name(slot: int) -> int:
        return names.get(slot, slot)

    def moved(address: Address) -> Address:
        return Address(name(address.slot), address.start + offsets.get(address.slot, 0), address.step)

    return launch._replace(
        arguments=tuple(moved(x) if isinstance(x, Address) else x for x in launch.arguments),
        writes=tuple(map(name, launch.writes)),
        in_place=tuple((name(source), name(result)) for source, result in launch.in_place),
        pieces=launch.pieces and launch.pieces._replace(slot=name(launch.pieces.slot)),
    )

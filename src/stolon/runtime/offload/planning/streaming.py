"""Which of a segment's weights stay in memory, and launches that read the others as they are needed."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from stolon.cache.packs import Place
from stolon.core.dims import ceil_div
from stolon.core.dtypes import I64, U8
from stolon.core.memo import cached_property
from stolon.memory.planner import aligned
from stolon.memory.pool import paged
from stolon.program.program import LOOKUP, TRANSFER, Address, Launch, Slot
from stolon.runtime.offload.planning import transfers
from stolon.runtime.offload.planning.launch_schedule import LaunchSchedule, Task
from stolon.runtime.offload.planning.transfers import Extent

SMALL_WEIGHT = 64 << 10  # to stream one costs more in the call than in the bytes
WEIGHT_GROUPS, LARGEST_GROUP = 16, 4 << 20
PIECE_BYTES = 2 << 20  # of a large matrix, so that each thread's share stays in its cache
ROWS_PER_TASK = 16


@dataclass(frozen=True)
class WeightGroup:
    """Weights that are loaded and dropped together."""

    slots: tuple[int, ...]
    places: tuple[Place, ...]

    @cached_property
    def key(self) -> str:
        """Equal for the same weights in any variant or model, and quick to hash."""
        return repr([(place.pack.name, place.offset, place.size) for place in self.places])

    @cached_property
    def offsets(self) -> list[int]:
        return [*accumulate((aligned(place.size) for place in self.places), initial=0)]

    @cached_property
    def nbytes(self) -> int:
        return paged(self.offsets[-1])


def group_weights(schedule: LaunchSchedule, places: Sequence[Place]) -> list[WeightGroup]:
    """The most deserving first: small weights, and then the largest, which would not stream through a cache.

    Tables that are only looked up come last, since a run needs just a few of their rows.
    """
    slots = dict.fromkeys(slot for task in schedule.tasks for slot in task.slots)
    tables = slots.keys() - {slot for task in schedule.tasks if not _is_lookup(task) for slot in task.slots}
    weights = {slot: places[number] for slot in slots if (number := schedule.slots[slot].weight) is not None}
    total = sum(place.size for place in weights.values())
    capacity = min(max(total // WEIGHT_GROUPS, SMALL_WEIGHT), LARGEST_GROUP)
    groups: list[list[int]] = []
    room = 0
    for slot in sorted(
        weights, key=lambda x: (x in tables, weights[x].size >= SMALL_WEIGHT, -weights[x].size)
    ):
        if not groups or slot in tables or weights[slot].size > room:
            groups.append([])
            room = capacity
        groups[-1].append(slot)
        room -= weights[slot].size
    return [WeightGroup(tuple(group), tuple(weights[slot] for slot in group)) for group in groups]


class Streamer:
    """Points a schedule's launches at `groups`, and has them read every other weight just before they run.

    A run supplies the descriptors of `packs` in one slot, and then each weight group in one.
    """

    def __init__(
        self, schedule: LaunchSchedule, places: Sequence[Place], groups: Collection[WeightGroup], threads: int
    ) -> None:
        self._schedule, self._places, self._threads = schedule, places, threads
        self._slots = list(schedule.slots)
        self.packs = [*dict.fromkeys(place.pack for place in places)]
        self._given = [self._add(Slot(I64, len(self.packs)))]
        self._homes: dict[int, int] = {}  # the slot of each weight's group
        self._offsets: dict[int, int] = {}
        for group in groups:
            self._given.append(self._add(Slot(U8, group.nbytes)))
            self._homes.update(dict.fromkeys(group.slots, self._given[-1]))
            self._offsets.update(zip(group.slots, group.offsets, strict=False))
        self.streamed_bytes = 0

    def schedule(self, *, smallest_pieces: bool = False) -> LaunchSchedule:
        stages = [stage for task in self._schedule.tasks for stage in self._stages(task, smallest_pieces)]
        tasks: list[Task] = []
        ahead = iter([reads for reads, _ in stages if reads][1:])
        for reads, task in stages:
            origin = task.launches[0].origin
            tasks += (transfers.read(extent, slot, origin) for extent, slot in reads)
            following = next(ahead, ()) if reads else ()
            large = (x for x, _ in following if isinstance(x.size, int) and x.size >= SMALL_WEIGHT)
            tasks += (*(transfers.prefetch(extent, origin) for extent in large), task)
        given = (*self._schedule.given, *self._given)
        return replace(self._schedule, tasks=tuple(tasks), slots=tuple(self._slots), given=given)

    def _stages(self, task: Task, smallest: bool) -> Iterator[tuple[list[tuple[Extent, int]], Task]]:
        """What to read into which slots, and the task that then has all its weights."""
        weights = (slot for slot in task.slots if self._slots[slot].weight is not None)
        streamed, first = [slot for slot in weights if slot not in self._homes], task.launches[0]
        if _is_lookup(task) and streamed:
            yield [], Task((self._reading_rows(first, *streamed),))
            return
        pieces = first.pieces if task.times is None else None
        if pieces is None or pieces.slot not in streamed:
            buffers = {slot: self._buffer(self._extent(slot)) for slot in streamed}
            yield list(buffers.values()), self._pointed(task, buffers)
            return
        buffers = {slot: self._buffer(self._extent(slot)) for slot in streamed if slot != pieces.slot}
        reads, whole = list(buffers.values()), self._extent(pieces.slot)
        size = self._place(pieces.slot).size // pieces.total
        step = 1 if smallest else aligned(max(PIECE_BYTES // size, 1), self._threads)
        for start in range(0, pieces.total, step):
            count = min(step, pieces.total - start)
            buffers[pieces.slot] = self._buffer(Extent(whole.file, whole.offset + start * size, count * size))
            part = Task((first.on_pieces(start, count),))
            yield [*reads, buffers[pieces.slot]], self._pointed(part, buffers)
            reads = []

    def _reading_rows(self, lookup: Launch, table: int) -> Launch:
        (result,), ((_, rows),), (file, offset, size) = lookup.writes, lookup.checks, self._extent(table)
        (indices,) = set(lookup.slots) - {table, result}
        width, itemsize = lookup.panel_width, self._slots[table].dtype.itemsize
        layout = rows, ceil_div(size, ceil_div(rows, width) * width), width, itemsize
        return lookup._replace(
            kernel="read_rows",
            family=TRANSFER,
            units=self._slots[indices].size,
            grain=ROWS_PER_TASK,
            arguments=(file, offset, *layout, Address(indices), Address(result)),
        )

    def _pointed(self, task: Task, buffers: dict[int, tuple[Extent, int]]) -> Task:
        names = {slot: self._homes[slot] for slot in task.slots if slot in self._homes}
        names |= {weight: slot for weight, (_, slot) in buffers.items()}
        return task.renamed(names, self._offsets)

    def _buffer(self, extent: Extent) -> tuple[Extent, int]:
        assert isinstance(extent.size, int)
        self.streamed_bytes += extent.size
        return extent, self._add(Slot(U8, extent.size))

    def _extent(self, slot: int) -> Extent:
        pack, offset, size = self._place(slot)
        return Extent(Address(self._given[0], I64.itemsize * self.packs.index(pack)), offset, size)

    def _place(self, slot: int) -> Place:
        number = self._slots[slot].weight
        assert number is not None
        return self._places[number]

    def _add(self, slot: Slot) -> int:
        self._slots.append(slot)
        return len(self._slots) - 1


def _is_lookup(task: Task) -> bool:
    return task.times is None and task.launches[0].family == LOOKUP

"""The cheapest way to run one segment in a given room."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from stolon.backends.layout import LaunchTable
from stolon.cache.packs import Pack, Place
from stolon.core.guards import Bindings
from stolon.core.memo import Memo
from stolon.memory.planner import rounded
from stolon.memory.pool import paged
from stolon.program.program import TRANSFER, Segment, Slot
from stolon.runtime.offload.planning.eviction import shed
from stolon.runtime.offload.planning.launch_schedule import LaunchSchedule
from stolon.runtime.offload.planning.ordering import lighter_order
from stolon.runtime.offload.planning.streaming import Streamer, WeightGroup, shelve

KEPT_TABLES = 24
SHEDDING_ATTEMPTS = 6

Link = Callable[[Segment, Sequence[Slot]], LaunchTable[Any]]


@dataclass(frozen=True, eq=False)
class Arrangement:
    """Launches that serve any sizes. A run supplies the swap file, `packs` and `shelves`, in that order."""

    tape: LaunchSchedule
    table: LaunchTable[Any]
    packs: Sequence[Pack]
    shelves: Sequence[WeightGroup]
    streamed_bytes: int
    reordered: bool
    recomputed: int  # launches


class SegmentPlan(NamedTuple):
    arrangement: Arrangement
    workspace: int
    resident: int

    @property
    def nbytes(self) -> int:
        return self.workspace + self.resident


class _Schedule(NamedTuple):
    """A tape whose weights are still where the compiler put them. Equal only to itself."""

    tape: LaunchSchedule
    identity: object
    reordered: bool = False


class SegmentPlanner:
    """Results are not counted here. A size that `bindings` lack is a `KeyError`."""

    def __init__(
        self, table: LaunchTable[Any], slots: Sequence[Slot], places: Sequence[Place], link: Link
    ) -> None:
        self.plain, self._places, self._link = table, places, link
        self._original = _Schedule(LaunchSchedule.of(table.segment, slots), object())
        self.shelves = shelve(self._original.tape, places)
        self.weight_bytes = sum(shelf.nbytes for shelf in self.shelves)
        self._orders: Memo[int, _Schedule] = Memo(KEPT_TABLES)
        self._shed: Memo[tuple[int, int], _Schedule] = Memo(KEPT_TABLES)
        self._arrangements: Memo[object, Arrangement] = Memo(KEPT_TABLES)
        self._fits: Memo[object, SegmentPlan | None] = Memo(KEPT_TABLES)
        self._tightest: Memo[object, SegmentPlan] = Memo(KEPT_TABLES)

    def fit(
        self, bindings: Bindings, room: int, share: float = 1, *, evict: bool = True
    ) -> SegmentPlan | None:
        """At most `share` of the weights stay in memory. With `evict`, any room from `tightest` up does."""
        key = (room, share, evict, *[bindings[name] for name in self.plain.symbols])
        return self._fits.get(key, lambda: next(self._candidates(bindings, room, share, evict), None))

    def bare(self, bindings: Bindings) -> SegmentPlan:
        """In the compiler's order, with every weight streamed. It takes no search."""
        return self._measure(self._original, (), bindings)

    def tightest(self, bindings: Bindings) -> SegmentPlan:
        """It borrows nothing from other sizes, or a limit that one process names might not do in another."""

        def search() -> SegmentPlan:
            lightest = self._if_lighter(self._reordered(bindings), bindings)
            schedules = lightest, _shedding(lightest, bindings, 0)
            fits = (self._measure(x, (), bindings, smallest) for smallest in (False, True) for x in schedules)
            return min(fits, key=lambda fit: fit.nbytes)

        return self._tightest.get(tuple(bindings[name] for name in self.plain.symbols), search)

    def _candidates(self, bindings: Bindings, room: int, share: float, evict: bool) -> Iterator[SegmentPlan]:
        """Those that fit, the cheapest first."""
        yield from self._resident(self._original, bindings, room, share)
        lightest = self._lightest(bindings)
        yield from self._filled(lightest, bindings, room, share)
        if not evict:
            return
        target = room
        for _ in range(SHEDDING_ATTEMPTS):  # gaps, scratch and streamed weights come on top of the target
            key = self.plain.sized(bindings).workspace_bytes, rounded(target)
            schedule = self._shed.get(key, partial(_shedding, lightest, bindings, target))
            yield from self._filled(schedule, bindings, room, share)
            if (
                target := target - max(self._measure(schedule, (), bindings).nbytes - room, target // 16)
            ) <= 0:
                break
        if (tightest := self.tightest(bindings)).nbytes <= room:
            yield tightest

    def _resident(
        self, schedule: _Schedule, bindings: Bindings, room: int, share: float
    ) -> list[SegmentPlan]:
        if share < 1 or self.weight_bytes > room:
            return []
        return [whole] if (whole := self._measure(schedule, self.shelves, bindings)).nbytes <= room else []

    def _filled(
        self, schedule: _Schedule, bindings: Bindings, room: int, share: float
    ) -> Iterator[SegmentPlan]:
        """With as many weights in memory as there is room for."""
        yield from self._resident(schedule, bindings, room, share)
        if (bare := self._measure(schedule, (), bindings)).nbytes > room:
            return
        spare, shelves = min(room - bare.nbytes, share * self.weight_bytes), []
        for shelf in self.shelves:
            if shelf.nbytes <= spare:
                shelves.append(shelf)
                spare -= shelf.nbytes
        while (fit := self._measure(schedule, shelves, bindings)).nbytes > room:  # its arena has other gaps
            shelves.pop()
        yield fit

    def _lightest(self, bindings: Bindings) -> _Schedule:
        """An order that is found for one size serves those of its magnitude."""
        magnitude = self.plain.sized(bindings).workspace_bytes.bit_length()
        return self._if_lighter(self._orders.get(magnitude, partial(self._reordered, bindings)), bindings)

    def _reordered(self, bindings: Bindings) -> _Schedule:
        tape = lighter_order(self._original.tape, bindings)
        return self._original if tape is self._original.tape else _Schedule(tape, object(), True)

    def _if_lighter(self, other: _Schedule, bindings: Bindings) -> _Schedule:
        return min(self._original, other, key=lambda schedule: self._measure(schedule, (), bindings).nbytes)

    def _measure(
        self,
        schedule: _Schedule,
        shelves: Sequence[WeightGroup],
        bindings: Bindings,
        smallest_pieces: bool = False,
    ) -> SegmentPlan:
        def arrange() -> Arrangement:
            streamer = Streamer(schedule.tape, self._places, shelves, self.plain.threads)
            tape = streamer.tape(smallest_pieces=smallest_pieces)
            return Arrangement(
                tape,
                self._link(tape.segment(), tape.slots),
                streamer.packs,
                tuple(shelves),
                streamer.streamed_bytes,
                schedule.reordered,
                _kernels(schedule.tape) - _kernels(self._original.tape),
            )

        key = (schedule.identity, smallest_pieces, *[shelf.slots[0] for shelf in shelves])
        arrangement = self._arrangements.get(key, arrange)
        workspace = paged(arrangement.table.sized(bindings).workspace_bytes)
        return SegmentPlan(arrangement, workspace, sum(shelf.nbytes for shelf in shelves))


def _shedding(schedule: _Schedule, bindings: Bindings, target: int) -> _Schedule:
    tape = shed(schedule.tape, bindings, target)
    return schedule if tape is schedule.tape else schedule._replace(tape=tape, identity=object())


def _kernels(tape: LaunchSchedule) -> int:
    return sum(launch.family != TRANSFER for task in tape.tasks for launch in task.launches)

"""The cheapest way to run one segment in a given room."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from stolon.backends.layout import Layout
from stolon.cache.packs import Pack, Place
from stolon.core.guards import Facts
from stolon.memory.planner import rounded
from stolon.memory.pool import paged
from stolon.program.program import TRANSFER, Segment, Slot
from stolon.runtime.offload.planning.eviction import shed
from stolon.runtime.offload.planning.launch_schedule import Tape
from stolon.runtime.offload.planning.ordering import lighter_order
from stolon.runtime.offload.planning.streaming import Shelf, Streamer, shelve
from stolon.system.memo import Memo

KEPT_TABLES = 24
SHEDDING_ATTEMPTS = 6

Link = Callable[[Segment, Sequence[Slot]], Layout[Any]]


@dataclass(frozen=True, eq=False)
class Arrangement:
    """Launches that serve any sizes. A run supplies the swap file, `packs` and `shelves`, in that order."""

    tape: Tape
    table: Layout[Any]
    packs: Sequence[Pack]
    shelves: Sequence[Shelf]
    streamed_bytes: int
    reordered: bool
    recomputed: int  # launches


class Fit(NamedTuple):
    arrangement: Arrangement
    workspace: int
    resident: int

    @property
    def nbytes(self) -> int:
        return self.workspace + self.resident


class _Schedule(NamedTuple):
    """A tape whose weights are still where the compiler put them. Equal only to itself."""

    tape: Tape
    identity: object
    reordered: bool = False


class SegmentFitter:
    """Results are not counted here. A size that `facts` lack is a `KeyError`."""

    def __init__(
        self, table: Layout[Any], slots: Sequence[Slot], places: Sequence[Place], link: Link
    ) -> None:
        self.plain, self._places, self._link = table, places, link
        self._original = _Schedule(Tape.of(table.segment, slots), object())
        self.shelves = shelve(self._original.tape, places)
        self.weight_bytes = sum(shelf.nbytes for shelf in self.shelves)
        self._orders: Memo[int, _Schedule] = Memo(KEPT_TABLES)
        self._shed: Memo[tuple[int, int], _Schedule] = Memo(KEPT_TABLES)
        self._arrangements: Memo[object, Arrangement] = Memo(KEPT_TABLES)
        self._fits: Memo[object, Fit | None] = Memo(KEPT_TABLES)
        self._tightest: Memo[object, Fit] = Memo(KEPT_TABLES)

    def fit(self, facts: Facts, room: int, share: float = 1, *, evict: bool = True) -> Fit | None:
        """At most `share` of the weights stay in memory. With `evict`, any room from `tightest` up does."""
        key = (room, share, evict, *[facts[name] for name in self.plain.symbols])
        return self._fits.get(key, lambda: next(self._candidates(facts, room, share, evict), None))

    def bare(self, facts: Facts) -> Fit:
        """In the compiler's order, with every weight streamed. It takes no search."""
        return self._measure(self._original, (), facts)

    def tightest(self, facts: Facts) -> Fit:
        """It borrows nothing from other sizes, or a limit that one process names might not do in another."""

        def search() -> Fit:
            lightest = self._if_lighter(self._reordered(facts), facts)
            schedules = lightest, _shedding(lightest, facts, 0)
            fits = (self._measure(x, (), facts, smallest) for smallest in (False, True) for x in schedules)
            return min(fits, key=lambda fit: fit.nbytes)

        return self._tightest.get(tuple(facts[name] for name in self.plain.symbols), search)

    def _candidates(self, facts: Facts, room: int, share: float, evict: bool) -> Iterator[Fit]:
        """Those that fit, the cheapest first."""
        yield from self._resident(self._original, facts, room, share)
        lightest = self._lightest(facts)
        yield from self._filled(lightest, facts, room, share)
        if not evict:
            return
        target = room
        for _ in range(SHEDDING_ATTEMPTS):  # gaps, scratch and streamed weights come on top of the target
            key = self.plain.sized(facts).workspace_bytes, rounded(target)
            schedule = self._shed.get(key, partial(_shedding, lightest, facts, target))
            yield from self._filled(schedule, facts, room, share)
            if (target := target - max(self._measure(schedule, (), facts).nbytes - room, target // 16)) <= 0:
                break
        if (tightest := self.tightest(facts)).nbytes <= room:
            yield tightest

    def _resident(self, schedule: _Schedule, facts: Facts, room: int, share: float) -> list[Fit]:
        if share < 1 or self.weight_bytes > room:
            return []
        return [whole] if (whole := self._measure(schedule, self.shelves, facts)).nbytes <= room else []

    def _filled(self, schedule: _Schedule, facts: Facts, room: int, share: float) -> Iterator[Fit]:
        """With as many weights in memory as there is room for."""
        yield from self._resident(schedule, facts, room, share)
        if (bare := self._measure(schedule, (), facts)).nbytes > room:
            return
        spare, shelves = min(room - bare.nbytes, share * self.weight_bytes), []
        for shelf in self.shelves:
            if shelf.nbytes <= spare:
                shelves.append(shelf)
                spare -= shelf.nbytes
        while (fit := self._measure(schedule, shelves, facts)).nbytes > room:  # its arena has other gaps
            shelves.pop()
        yield fit

    def _lightest(self, facts: Facts) -> _Schedule:
        """An order that is found for one size serves those of its magnitude."""
        magnitude = self.plain.sized(facts).workspace_bytes.bit_length()
        return self._if_lighter(self._orders.get(magnitude, partial(self._reordered, facts)), facts)

    def _reordered(self, facts: Facts) -> _Schedule:
        tape = lighter_order(self._original.tape, facts)
        return self._original if tape is self._original.tape else _Schedule(tape, object(), True)

    def _if_lighter(self, other: _Schedule, facts: Facts) -> _Schedule:
        return min(self._original, other, key=lambda schedule: self._measure(schedule, (), facts).nbytes)

    def _measure(
        self, schedule: _Schedule, shelves: Sequence[Shelf], facts: Facts, smallest_pieces: bool = False
    ) -> Fit:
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
        workspace = paged(arrangement.table.sized(facts).workspace_bytes)
        return Fit(arrangement, workspace, sum(shelf.nbytes for shelf in shelves))


def _shedding(schedule: _Schedule, facts: Facts, target: int) -> _Schedule:
    tape = shed(schedule.tape, facts, target)
    return schedule if tape is schedule.tape else schedule._replace(tape=tape, identity=object())


def _kernels(tape: Tape) -> int:
    return sum(launch.family != TRANSFER for task in tape.tasks for launch in task.launches)

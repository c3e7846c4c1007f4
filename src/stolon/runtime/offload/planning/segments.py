"""The cheapest way to run one segment in a given room."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from stolon.backends.layout import LaunchTable
from stolon.cache.packs import Pack, Place
from stolon.core.dims import symbols_in
from stolon.core.guards import Bindings
from stolon.core.memo import Memo
from stolon.memory.planner import rounded
from stolon.memory.pool import paged
from stolon.program.program import TRANSFER, Slot
from stolon.runtime.executor.linked_segment import LinkedSegment
from stolon.runtime.offload.planning.eviction import shed
from stolon.runtime.offload.planning.launch_schedule import LaunchSchedule
from stolon.runtime.offload.planning.ordering import lighter_order
from stolon.runtime.offload.planning.streaming import Streamer, WeightGroup, group_weights

KEPT_TABLES = 24
SHEDDING_ATTEMPTS = 6


@dataclass(frozen=True, eq=False)
class Arrangement:
    """Launches for any sizes. A run supplies the swap file, `packs`, and then `weight_groups`."""

    schedule: LaunchSchedule
    table: LaunchTable
    packs: Sequence[Pack]
    weight_groups: Sequence[WeightGroup]
    streamed_bytes: int
    recomputed: int  # launches


class SegmentPlan(NamedTuple):
    arrangement: Arrangement
    workspace: int
    resident: int

    @property
    def nbytes(self) -> int:
        return self.workspace + self.resident


class SegmentPlanner:
    """Results are not counted here. A size that `bindings` lack is a `KeyError`."""

    def __init__(self, segment: LinkedSegment, slots: Sequence[Slot], places: Sequence[Place]) -> None:
        self.plain, self._places, self._link = segment.table, places, segment.link
        self._original = LaunchSchedule.of(self.plain.segment, slots)
        # Kernels may need only a guard on the size of a tensor that they read, but the plans weigh it.
        used = (slots[slot].size for task in self._original.tasks for slot in task.slots)
        self.symbols = sorted({*self.plain.symbols, *symbols_in(*used)})
        self.weight_groups = group_weights(self._original, places)
        self.weight_bytes = sum(group.nbytes for group in self.weight_groups)
        self._orders: Memo[int, LaunchSchedule] = Memo(KEPT_TABLES)
        self._shed: Memo[tuple[int, int], LaunchSchedule] = Memo(KEPT_TABLES)
        self._arrangements: Memo[object, Arrangement] = Memo(KEPT_TABLES)
        self._plans: Memo[object, SegmentPlan | None] = Memo(KEPT_TABLES)
        self._tightest: Memo[object, SegmentPlan] = Memo(KEPT_TABLES)

    def plan(
        self, bindings: Bindings, room: int, share: float = 1, *, evict: bool = True
    ) -> SegmentPlan | None:
        """At most `share` of the weights stay in memory. With `evict`, any room from `tightest` up does."""
        key = (room, share, evict, *[bindings[name] for name in self.symbols])
        return self._plans.get(key, lambda: next(self._candidates(bindings, room, share, evict), None))

    def bare(self, bindings: Bindings) -> SegmentPlan:
        """In the compiler's order, with every weight streamed. It takes no search."""
        return self._measure(self._original, (), bindings)

    def tightest(self, bindings: Bindings) -> SegmentPlan:
        """It borrows nothing from other sizes, or a limit that one process names might not do in another."""

        def search() -> SegmentPlan:
            lightest = self._if_lighter(lighter_order(self._original, bindings), bindings)
            rewrites = lightest, shed(lightest, bindings, 0)
            plans = (self._measure(x, (), bindings, smallest) for smallest in (False, True) for x in rewrites)
            return min(plans, key=lambda plan: plan.nbytes)

        return self._tightest.get(tuple(bindings[name] for name in self.symbols), search)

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
            rewrite = self._shed.get(key, partial(shed, lightest, bindings, target))
            yield from self._filled(rewrite, bindings, room, share)
            target -= max(self._measure(rewrite, (), bindings).nbytes - room, target // 16)
            if target <= 0:
                break
        if (tightest := self.tightest(bindings)).nbytes <= room:
            yield tightest

    def _resident(
        self, rewrite: LaunchSchedule, bindings: Bindings, room: int, share: float
    ) -> list[SegmentPlan]:
        if share < 1 or self.weight_bytes > room:
            return []
        whole = self._measure(rewrite, self.weight_groups, bindings)
        return [whole] if whole.nbytes <= room else []

    def _filled(
        self, rewrite: LaunchSchedule, bindings: Bindings, room: int, share: float
    ) -> Iterator[SegmentPlan]:
        """With as many weights in memory as there is room for."""
        yield from self._resident(rewrite, bindings, room, share)
        if (bare := self._measure(rewrite, (), bindings)).nbytes > room:
            return
        spare, groups = min(room - bare.nbytes, share * self.weight_bytes), []
        for group in self.weight_groups:
            if group.nbytes <= spare:
                groups.append(group)
                spare -= group.nbytes
        while (plan := self._measure(rewrite, groups, bindings)).nbytes > room:  # its arena has other gaps
            groups.pop()
        yield plan

    def _lightest(self, bindings: Bindings) -> LaunchSchedule:
        """An order that is found for one size serves those of its magnitude."""
        magnitude = self.plain.sized(bindings).workspace_bytes.bit_length()
        order = self._orders.get(magnitude, partial(lighter_order, self._original, bindings))
        return self._if_lighter(order, bindings)

    def _if_lighter(self, other: LaunchSchedule, bindings: Bindings) -> LaunchSchedule:
        return min(self._original, other, key=lambda rewrite: self._measure(rewrite, (), bindings).nbytes)

    def _measure(
        self,
        rewrite: LaunchSchedule,
        groups: Sequence[WeightGroup],
        bindings: Bindings,
        smallest_pieces: bool = False,
    ) -> SegmentPlan:
        """The weights of a `rewrite` are still where the compiler put them. Only `groups` stay in memory."""

        def arrange() -> Arrangement:
            streamer = Streamer(rewrite, self._places, groups, self.plain.threads)
            schedule = streamer.schedule(smallest_pieces=smallest_pieces)
            return Arrangement(
                schedule,
                self._link(schedule.segment(), schedule.slots, {}),  # it names no weight any more
                streamer.packs,
                tuple(groups),
                streamer.streamed_bytes,
                _kernels(rewrite) - _kernels(self._original),
            )

        key = (rewrite, smallest_pieces, *[group.slots[0] for group in groups])
        arrangement = self._arrangements.get(key, arrange)
        workspace = paged(arrangement.table.sized(bindings).workspace_bytes)
        return SegmentPlan(arrangement, workspace, sum(group.nbytes for group in groups))


def _kernels(schedule: LaunchSchedule) -> int:
    return sum(launch.family != TRANSFER for task in schedule.tasks for launch in task.launches)

"""Lowers a schedule's peak by dropping long-lived values, and recomputing them or swapping them back in.

It is played through with the target as its memory. When that is full, the value to go is the one that
costs least to get back, for its size and for the time until it is next used.
"""

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Container, Iterable, Mapping
from operator import attrgetter

from stolon.runtime.offload.planning.costs import read_seconds, write_seconds
from stolon.runtime.offload.planning.dataflow import DataflowNode, SlotVersion, dataflow, floor, peak
from stolon.runtime.offload.planning.launch_schedule import LaunchSchedule
from stolon.runtime.offload.planning.replay import Replay

DEPTHS = (12, 6, 3, 1)  # of the recomputations that are tried before swapping
PRICE_SLACK = 1.2  # a value goes if it is this near to the best, which spares pricing all again each time
PATIENCE = 0.5  # the power of the distance to its next use by which a value's price is divided


def shed(schedule: LaunchSchedule, bindings: Mapping[str, int], target: int) -> LaunchSchedule:
    """One with the same results, whose temporaries peak at `target` bytes, or at `floor` if that is more.

    The results are the same for all sizes, and the peak holds for `bindings`.
    """
    height = peak(schedule, bindings)
    if height <= target or height <= (limit := max(target, floor(schedule, bindings))):
        return schedule
    return _Player(schedule, limit).play(dataflow(schedule, bindings))


class _Player:
    def __init__(self, schedule: LaunchSchedule, limit: int) -> None:
        self._limit, self._replay = limit, Replay(schedule)
        self._recovery = _Recovery(self._replay, limit)
        self._now = 0  # the first task that has not yet run
        self._pins: Counter[SlotVersion] = Counter()  # uses by the tasks in hand
        self._unpriced: dict[SlotVersion, None] = {}
        self._offers: list[tuple[float, int, SlotVersion]] = []  # a heap. Stale scores are mostly too low
        self._latest_offer: dict[SlotVersion, int] = {}
        self._serials = itertools.count()

    def play(self, nodes: Iterable[DataflowNode]) -> LaunchSchedule:
        for node in nodes:
            self._pins.update(node.inputs)
            missing = [value for value in node.inputs if value not in self._replay.held]
            for value in sorted(missing, key=lambda value: value.producer.position):
                if value not in self._replay.held:  # it may have come back with another
                    self._recover(value, node)
            self._run(node)
        return self._replay.schedule()

    def _recover(self, value: SlotVersion, user: DataflowNode) -> None:
        recomputation = self._recovery.recomputation(value, user)
        self._pins.update(source for node in recomputation for source in node.inputs)
        for node in recomputation:
            self._run(node)
        self._swap_in([value])

    def _swap_in(self, values: Iterable[SlotVersion]) -> None:
        for value in values:
            if value not in self._replay.held:
                self._make_room(value.size)
                self._replay.swap_in(value)

    def _run(self, node: DataflowNode) -> None:
        for value in node.outputs:  # a task that runs again for one of them makes them all anew
            self._replay.drop(value)
        overwritten = {value.slot for value in node.inputs}
        self._swap_in(node.inputs)
        self._make_room(sum(value.size for value in node.outputs if value.slot not in overwritten))
        self._replay.run(node)
        self._now = max(self._now, node.position + 1)
        self._pins.subtract(node.inputs)
        for value in (*node.inputs, *node.outputs):
            if self._pins[value]:
                continue
            if value.last_use < self._now:
                self._replay.drop(value)
            elif value.size:
                self._unpriced[value] = None

    def _make_room(self, size: int) -> None:
        replay, offers = self._replay, self._offers
        if replay.held_bytes + size <= self._limit:
            return
        for value in self._unpriced:
            self._offer(value, self._score(value))
        self._unpriced.clear()
        while offers and replay.held_bytes + size > self._limit:
            offered, serial, value = heapq.heappop(offers)
            if serial != self._latest_offer[value] or (score := self._score(value)) is None:
                continue
            if score <= PRICE_SLACK * (offers[0][0] if offers else offered):
                replay.drop(value)
            else:
                self._offer(value, score)

    def _offer(self, value: SlotVersion, score: float | None) -> None:
        if score is not None:
            self._latest_offer[value] = serial = next(self._serials)
            heapq.heappush(self._offers, (score, serial, value))

    def _score(self, value: SlotVersion) -> float | None:
        """The lowest goes first. None if it cannot go before it has been used again."""
        if value not in self._replay.held or self._pins[value]:
            return None
        price = self._recovery.price(value, self._now)
        distance = value.next_use(self._now) - self._now + 1
        return price / (value.size * math.pow(distance, PATIENCE))


class _Recovery:
    """How a dropped value is got back, and at what cost. Any can be read back, so none is recomputed far."""

    def __init__(self, replay: Replay, limit: int) -> None:
        self._replay, self._limit = replay, limit

    def price(self, value: SlotVersion, now: int) -> float:
        """The seconds that dropping it would add."""
        return self._quote(value, value.next_use(now), DEPTHS[0], {})

    def recomputation(self, value: SlotVersion, user: DataflowNode) -> list[DataflowNode]:
        """The tasks to run again, in order. What they lack, or `value` if there are none, is swapped in."""
        held = self._replay.held
        for depth in DEPTHS:
            quotes: dict[SlotVersion, float] = {}
            self._quote(value, user.position, depth, quotes)
            cheaper = {x for x, seconds in quotes.items() if seconds < self._swap_seconds(x)}
            nodes = _producers(value, cheaper)
            touched = {x for node in nodes for x in (*node.inputs, *node.outputs)}
            touched.update(x for x in user.inputs if x in held)
            if sum(x.size for x in touched) <= self._limit:
                return nodes
        return []

    def _quote(self, value: SlotVersion, when: int, depth: int, quotes: dict[SlotVersion, float]) -> float:
        """The seconds that the cheaper way takes. `quotes` gains them, and those of the sources."""
        swapping, node = self._swap_seconds(value), value.producer
        seconds = node.seconds if depth and when <= node.expiry else swapping
        for source in node.inputs:
            if seconds >= swapping:
                break
            is_wanted = source.last_use >= when
            if is_wanted and source in self._replay.held:
                continue
            cost = quotes.get(source) or self._quote(source, when, depth - 1, quotes)
            # One that is wanted must come back anyway. At worst it is then read once more.
            seconds += min(cost, read_seconds(source.size)) if is_wanted else cost
        quotes[value] = min(seconds, swapping)
        return quotes[value]

    def _swap_seconds(self, value: SlotVersion) -> float:
        return read_seconds(value.size) + (0 if value in self._replay.swapped else write_seconds(value.size))


def _producers(value: SlotVersion, recomputed: Container[SlotVersion]) -> list[DataflowNode]:
    """In the schedule's order, so that none overwrites what another has yet to read."""
    found: set[DataflowNode] = set()
    wanted = [value]
    while wanted:
        if (value := wanted.pop()) in recomputed and value.producer not in found:
            found.add(value.producer)
            wanted += value.producer.inputs
    return sorted(found, key=attrgetter("position"))

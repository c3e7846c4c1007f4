"""Lowers a tape's peak by dropping long-lived values, and recomputing them or swapping them back in.

The tape is played through with the target as its memory. When that is full, the value to go is the one that
costs least to get back, for its size and for the time until it is next used.
"""

import heapq
import itertools
from collections import Counter
from collections.abc import Iterable, Mapping

from stolon.fitting.dataflow import Dataflow, Node, Value, floor, peak, total_size
from stolon.fitting.recovery import RecomputeOnly, RecomputeOrSwap, Recovery
from stolon.fitting.replay import Replay
from stolon.fitting.tape import Tape

PRICE_SLACK = 1.2  # a value goes if it is this near to the best, which spares pricing all again each time
PATIENCE = 0.5  # the power of the distance to its next use by which a value's price is divided
MOST_RERUNS = 4  # for each task, on average, where nothing can be swapped
BISECTIONS = 6


def shed(tape: Tape, facts: Mapping[str, int], target: int, *, swap: bool = True) -> Tape:
    """A tape with the same results, whose temporaries peak at `target` bytes or as near as can be reached.

    With `swap`, that is the larger of `target` and `floor`. The results are the same for all sizes, and
    the peak holds for `facts`.
    """
    height = peak(tape, facts)
    if height <= target or height <= (limit := max(target, floor(tape, facts))):
        return tape
    flow = Dataflow(tape, facts)
    if fitted := _Player(flow, limit, swap).play():
        return fitted
    # Recomputing alone cannot get that low, or only in quadratic time. Look for the lowest that it can.
    best, too_low = tape, limit
    for _ in range(BISECTIONS):
        limit = int((max(too_low, 1) * height) ** 0.5)
        if fitted := _Player(flow, limit, swap).play():
            best, height = fitted, limit
        else:
            too_low = limit
    return best


class _Player:
    def __init__(self, flow: Dataflow, limit: int, swap: bool) -> None:
        self._nodes, self._limit = flow.nodes, limit
        self._replay = replay = Replay(flow.tape)
        self._recovery: Recovery = RecomputeOrSwap(replay, limit) if swap else RecomputeOnly(replay, flow)
        self._reruns_left = float("inf") if swap else MOST_RERUNS * len(flow.nodes)
        self._now = 0  # the first task that has not yet run
        self._pins: Counter[Value] = Counter()  # uses by the tasks in hand
        self._unpriced: dict[Value, None] = {}
        self._offers: list[tuple[float, int, Value]] = []  # a heap. Scores mostly rise as they grow stale
        self._latest_offer: dict[Value, int] = {}
        self._serials = itertools.count()

    def play(self) -> Tape | None:
        """None if the limit cannot be kept, which happens only without swapping."""
        for node in self._nodes:
            self._pins.update(node.inputs)
            missing = [value for value in node.inputs if value not in self._replay.held]
            for value in sorted(missing, key=lambda value: value.producer.position):
                if not self._recover(value, node):
                    return None
            if not self._run(node):
                return None
        return self._replay.tape()

    def _recover(self, value: Value, user: Node) -> bool:
        if value in self._replay.held:
            return True
        recipe = self._recovery.recipe(value, user)
        self._reruns_left -= len(recipe)
        self._pins.update(source for node in recipe for source in node.inputs)
        return self._reruns_left >= 0 and all(map(self._run, recipe)) and self._swap_in([value])

    def _swap_in(self, values: Iterable[Value]) -> bool:
        for value in values:
            if value not in self._replay.held:
                if not self._make_room(value.size):
                    return False
                self._replay.swap_in(value)
        return True

    def _run(self, node: Node) -> bool:
        for value in node.outputs:  # a task that runs again for one of them makes them all anew
            self._replay.drop(value)
        overwritten = {value.slot for value in node.inputs}
        growth = total_size(value for value in node.outputs if value.slot not in overwritten)
        if not (self._swap_in(node.inputs) and self._make_room(growth)):
            return False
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
        return True

    def _make_room(self, size: int) -> bool:
        replay, offers = self._replay, self._offers
        if replay.held_bytes + size <= self._limit:
            return True
        for value in self._unpriced:
            self._offer(value, self._score(value))
        self._unpriced.clear()
        while replay.held_bytes + size > self._limit:
            if not offers:
                return False
            offered, serial, value = heapq.heappop(offers)
            if serial != self._latest_offer[value] or (score := self._score(value)) is None:
                continue
            if score <= PRICE_SLACK * (offers[0][0] if offers else offered):
                replay.drop(value)
            else:
                self._offer(value, score)
        return True

    def _offer(self, value: Value, score: float | None) -> None:
        if score is not None:
            self._latest_offer[value] = serial = next(self._serials)
            heapq.heappush(self._offers, (score, serial, value))

    def _score(self, value: Value) -> float | None:
        """The lowest goes first. None if it cannot go before it has been used again."""
        if value not in self._replay.held or self._pins[value]:
            return None
        price = self._recovery.price(value, self._now)
        distance = value.next_use(self._now) - self._now + 1
        return price and price / (value.size * distance**PATIENCE)

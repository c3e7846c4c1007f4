"""How a dropped value is got back, and what that will cost: with a swap file, and without one."""

from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Protocol

from stolon.fitting.costs import read_seconds, write_seconds
from stolon.fitting.dataflow import Dataflow, Node, Value, total_size
from stolon.fitting.replay import Replay

DEPTHS = (12, 6, 3, 1)  # of the recomputations that are tried before swapping
NEIGHBOURHOOD = 48  # about the most tasks that a price looks at, each way


class Recovery(Protocol):
    def price(self, value: Value, now: int) -> float | None:
        """The seconds that dropping it would add, or None if it could not be got back."""

    def recipe(self, value: Value, user: Node) -> list[Node]:
        """The tasks to run again, in order. What they lack, or `value` if there are none, is swapped in."""


class RecomputeOrSwap:
    """Anything can be read back, so no recomputation need go far."""

    def __init__(self, replay: Replay, limit: int) -> None:
        self._replay, self._limit = replay, limit

    def price(self, value: Value, now: int) -> float:
        return self._quote(value, value.next_use(now), DEPTHS[0], {})

    def recipe(self, value: Value, user: Node) -> list[Node]:
        held = self._replay.held
        for depth in DEPTHS:
            quotes: dict[Value, float] = {}
            self._quote(value, user.position, depth, quotes)
            cheaper = {x for x, seconds in quotes.items() if seconds < self._swap_seconds(x)}
            nodes = _producers(value, cheaper.__contains__)
            touched = {x for node in nodes for x in (*node.inputs, *node.outputs)}
            if total_size(touched.union(x for x in user.inputs if x in held)) <= self._limit:
                return nodes
        return []

    def _quote(self, value: Value, when: int, depth: int, quotes: dict[Value, float]) -> float:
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

    def _swap_seconds(self, value: Value) -> float:
        return read_seconds(value.size) + (0 if value in self._replay.swapped else write_seconds(value.size))


class RecomputeOnly:
    """A value's price is that of the whole run of dropped ones that it would join."""

    def __init__(self, replay: Replay, flow: Dataflow) -> None:
        self._held, self._nodes = replay.held, flow.nodes
        self._expiry: dict[Node, int] = {}  # allowing for its sources, which may have been dropped too
        for node in flow.nodes:
            sources = (max(x.last_use, self._expiry[x.producer]) for x in node.inputs)
            self._expiry[node] = min((node.expiry, *sources))

    def price(self, value: Value, now: int) -> float | None:
        when, held = value.next_use(now), self._held
        if when > self._expiry[value.producer]:
            return None

        def sources(node: Node) -> list[Node]:
            return [x.producer for x in node.inputs if x not in held or x.last_use < when]

        def dependants(node: Node) -> list[Node]:
            users = (
                self._nodes[use]
                for x in node.outputs
                if x is value or x not in held
                for use in x.uses[:NEIGHBOURHOOD]
            )
            return [x for x in users if x.position < now and not all(map(held.__contains__, x.outputs))]

        before = _reach(value.producer, sources, NEIGHBOURHOOD)
        after = _reach(value.producer, dependants, NEIGHBOURHOOD)
        waiting = (x for x in after[1:] if any(output.last_use >= now for output in x.outputs))
        return sum(node.seconds for node in (*before, *waiting))

    def recipe(self, value: Value, user: Node) -> list[Node]:
        return _producers(value, lambda x: x not in self._held)


def _producers(value: Value, is_recomputed: Callable[[Value], bool]) -> list[Node]:
    """In the tape's order, so that none overwrites what another has yet to read."""
    if not is_recomputed(value):
        return []
    nodes = _reach(value.producer, lambda node: [x.producer for x in node.inputs if is_recomputed(x)])
    return sorted(nodes, key=attrgetter("position"))


def _reach(start: Node, neighbours: Callable[[Node], Iterable[Node]], most: int | None = None) -> list[Node]:
    """Nearest first."""
    found, seen = [start], {start}
    for node in found:
        if most is not None and len(found) >= most:
            break
        for neighbour in neighbours(node):
            if neighbour not in seen:
                seen.add(neighbour)
                found.append(neighbour)
    return found

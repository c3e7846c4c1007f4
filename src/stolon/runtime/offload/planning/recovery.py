"""How a dropped value is got back, by recomputing or from the swap file, and what that will cost."""

from collections.abc import Container
from operator import attrgetter

from stolon.runtime.offload.planning.costs import read_seconds, write_seconds
from stolon.runtime.offload.planning.dataflow import DataflowNode, SlotVersion, total_size
from stolon.runtime.offload.planning.replay import Replay

DEPTHS = (12, 6, 3, 1)  # of the recomputations that are tried before swapping


class Recovery:
    """Anything can be read back, so no recomputation need go far."""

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
            if total_size(touched.union(x for x in user.inputs if x in held)) <= self._limit:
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

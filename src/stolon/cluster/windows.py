"""The accounts of credit at the two ends of a connection. They do no waiting and no input or output.

Credit is a ceiling on the step, not a count of messages. So the oldest step in flight always has credit on
every edge, however far a skip edge has run ahead, and no wait for credit can be part of a cycle.
"""

from collections.abc import Collection, Sequence

from stolon.cluster.transport import Frames
from stolon.cluster.wire import EdgeError, Part, edge_name
from stolon.program.stages import Edge


class Steps:
    """A set of steps that fills up from zero, though not in order."""

    def __init__(self) -> None:
        self.floor = 0  # the first that is missing
        self._beyond: set[int] = set()

    def __contains__(self, step: int) -> bool:
        return step < self.floor or step in self._beyond

    def add(self, step: int) -> None:
        self._beyond.add(step)
        while self.floor in self._beyond:
            self._beyond.remove(self.floor)
            self.floor += 1


class Arrivals:
    """What has come on a node's incoming edges, and waits for its step."""

    def __init__(self, edges: Collection[Edge]) -> None:
        self.ceiling, self.taken = 0, Steps()
        self._numbers = {edge.number for edge in edges}
        self._waiting: dict[int, dict[int, Part]] = {}

    def add(self, part: Part) -> None:
        edge, step = part.edge, part.step
        if edge.number not in self._numbers:
            raise EdgeError(f"{edge_name(edge)} was sent step {step} in the wrong direction")
        if step >= self.ceiling:
            problem = f"step {step}, but had credit only for steps below {self.ceiling}"
            raise EdgeError(f"{edge_name(edge)} was sent {problem}", edge.source)
        if step in self.taken or edge.number in self._waiting.setdefault(step, {}):
            raise EdgeError(f"{edge_name(edge)} was sent step {step} twice", edge.source)
        self._waiting[step][edge.number] = part

    def has_all(self, step: int) -> bool:
        return len(self._waiting.get(step, ())) == len(self._numbers)

    def take(self, step: int) -> list[Part]:
        self.taken.add(step)
        return list(self._waiting.pop(step, {}).values())


class Departures:
    """The messages for one node that wait for its credit."""

    def __init__(self, edges: Sequence[Edge]) -> None:
        self.edges, self.ceiling = edges, 0
        self.waiting: dict[int, Frames] = {}

    def take_ready(self) -> list[Frames]:
        return [self.waiting.pop(step) for step in sorted(self.waiting) if step < self.ceiling]

"""The queues at the two ends of a connection. They do no waiting and no input or output.

Credit is a ceiling on the step. So the oldest step in flight always has credit on every edge, however far
a skip edge has run ahead, and no wait for credit can be part of a cycle.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping

from stolon.core.dtypes import Array
from stolon.distributed.transport.interface import Frames
from stolon.distributed.transport.wire import EdgeError, Format, MessageKind, MessagePart, edge_name
from stolon.program.stages import Edge


class Arrivals:
    """What has come on a node's incoming edges, from `step`, the next to be taken, up to `ceiling`."""

    def __init__(self, edges: Iterable[Edge]) -> None:
        self.step = self.ceiling = 0
        self._queues: dict[int, deque[MessagePart]] = {edge.number: deque() for edge in edges}

    def add(self, part: MessagePart) -> None:
        if (queue := self._queues.get(part.edge.number)) is None:
            raise EdgeError(f"{edge_name(part.edge)} was sent step {part.step} in the wrong direction")
        if part.step >= self.ceiling:
            raise _refusal(part, f"had credit only for steps below {self.ceiling}")
        if part.step != self.step + len(queue):
            raise _refusal(part, f"step {self.step + len(queue)} was due")
        queue.append(part)

    def has_all(self) -> bool:
        return all(self._queues.values())

    def pop_step(self) -> list[MessagePart]:
        self.step += 1
        return [queue.popleft() for queue in self._queues.values()]


def _refusal(part: MessagePart, reason: str) -> EdgeError:
    return EdgeError(f"{edge_name(part.edge)} was sent step {part.step}, but {reason}", part.edge.source)


class Departures:
    """The edges to one node, and their messages that wait for its credit."""

    def __init__(self) -> None:
        self.formats: list[Format] = []
        self.waiting: deque[Frames] = deque()
        self.ceiling = self._step = 0

    def message(self, step: int, tensors: Mapping[str, Array], copy: bool) -> Frames:
        pairs = [form.encode(step, tensors[form.edge.name], copy=copy) for form in self.formats]
        headers, payloads = zip(*pairs, strict=True)
        return [b"".join(headers), *payloads]

    def skipping(self, step: int) -> Frames:
        return [b"".join(form.signal(MessageKind.SKIP, step) for form in self.formats)]

    def pop_ready(self) -> Iterator[Frames]:
        while self.waiting and self._step < self.ceiling:
            self._step += 1
            yield self.waiting.popleft()

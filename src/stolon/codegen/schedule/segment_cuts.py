"""Segments in the making, and where to cut them so that independent loops can overlap."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from stolon.core.dims import Dim
from stolon.program.program import Copy, HostCall, Launch, Lifetime, Repeat, lifetimes


@dataclass
class OpenSegment:
    device: str
    launches: list[Launch] = field(default_factory=list)
    scratch: list[Dim] = field(default_factory=list)
    repeats: list[Repeat] = field(default_factory=list)
    overwrites_state: bool = False

    def lifetimes(self) -> dict[int, Lifetime]:
        return lifetimes(self.launches, self.repeats)

    def pop(self, position: int) -> tuple[Launch, Dim]:
        """Takes out a launch that is in no repeat, and its scratch."""
        self.repeats = [Repeat(a - (a > position), b - (b > position), n) for a, b, n in self.repeats]
        return self.launches.pop(position), self.scratch.pop(position)

    def between(self, start: int, end: int) -> "OpenSegment":
        repeats = [Repeat(a - start, b - start, times) for a, b, times in self.repeats if start <= a < end]
        return OpenSegment(self.device, self.launches[start:end], self.scratch[start:end], repeats)


Part = HostCall | Copy | OpenSegment


def untangled(parts: Sequence[Part], given: Iterable[int]) -> Iterator[Part]:
    """The kernels between two loops may be one's aftermath and then the other's preparation.

    As one segment, they would make the second loop wait for the first. `given` are the inputs and weights.
    """
    behind: dict[int, frozenset[int]] = dict.fromkeys(given, frozenset())  # the loops that each slot needs
    for index, (part, following) in enumerate(zip(parts, [*parts[1:], None], strict=False)):
        if not isinstance(part, OpenSegment):
            is_loop = isinstance(part, HostCall) and part.bodies
            loops = _loops(part.reads, behind) | ({index} if is_loop else set())
            behind |= dict.fromkeys(part.creates, loops)
            yield part
            continue
        cut = _cut(part, following, behind) if isinstance(following, HostCall) and following.bodies else 0
        for piece in [part.between(0, cut), part.between(cut, len(part.launches))] if cut else [part]:
            slots = piece.lifetimes().keys()
            behind |= dict.fromkeys(slots - behind.keys(), _loops(slots, behind))
            yield piece


def _cut(segment: OpenSegment, loop: HostCall, behind: dict[int, frozenset[int]]) -> int:
    """The first launch of a tail that `loop` needs, and that waits for fewer loops than the head; or 0."""
    lives = segment.lifetimes().values()
    made, awaited = [x for x in lives if x.slot not in behind], [x for x in lives if behind.get(x.slot)]
    needed = min((life.first for life in made if life.slot in loop.reads), default=0)
    for cut in range(needed if awaited else 0, 0, -1):
        if not any(life.first < cut <= life.last for life in made):
            tail = _loops([*loop.reads, *(life.slot for life in awaited if life.last >= cut)], behind)
            return cut if _loops((life.slot for life in awaited), behind) - tail else 0
    return 0


def _loops(slots: Iterable[int], behind: dict[int, frozenset[int]]) -> frozenset[int]:
    return frozenset().union(*(behind.get(slot, ()) for slot in slots))

"""Tells a caller, while a run goes on, of the outputs that the run is done with."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence

from stolon.backends.cpu.segment import SegmentTable
from stolon.core.dtypes import Array
from stolon.runtime.executor.actors import Actor, revealing
from stolon.runtime.executor.request import Request


def past_all_guards(actors: Sequence[Actor]) -> list[Actor]:
    """Those that fire only once no guard can fail, and so begin the run again."""
    safe = set(range(len(actors)))
    for index, actor in enumerate(actors):
        if any(call.guards or call.bodies for call in revealing(actor.behaviour.step)):
            later = set(actor.successors)
            for other in range(index + 1, len(actors)):
                if other in later:
                    later.update(actors[other].successors)
            safe &= later
    return [actors[index] for index in sorted(safe)]


class EarlyOutputs:
    """For one run of a segment. `early` are the slots that nothing after it needs, with their positions."""

    def __init__(
        self, table: SegmentTable, arrays: Sequence[Array], early: Mapping[int, int], request: Request
    ) -> None:
        segment, self._tell = table.segment, request.on_finished
        last_uses = sorted(
            (table.ends[slot], early[slot])
            for slot, array in zip(segment.creates, arrays[len(segment.reads) :], strict=True)
            if slot in early and array is request.out.get(early[slot])
        )
        self._ends, self._outputs = [end for end, _ in last_uses], [output for _, output in last_uses]
        self._told = 0

    def reach(self, position: int) -> None:
        """The driver has run all records before this position, or all of them if it is 0."""
        assert self._tell is not None
        done = bisect_right(self._ends, position) if position else len(self._ends)
        news, self._told = self._outputs[self._told : done], max(done, self._told)
        self._tell(news)

"""Decides which outputs are written straight into the memory of the state that they replace.

There are two safe ways. An output that only appends to its state writes past the present end, at any time.
Any other is written by a last segment, which waits for all other steps. Whatever needs the old state has then
run, and no guard or check can fail any more. The executor copies an output that suits neither, after the run.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

from stolon.codegen.schedule.segment_cuts import OpenSegment, Part
from stolon.core.dims import symbols_in
from stolon.ir.graph import Graph
from stolon.program.program import Copy, Donation, Launch, Operand
from stolon.program.sharing import overwritable


def write_in_place(
    graph: Graph, parts: list[Part], outputs: Sequence[Operand], device: str
) -> tuple[list[Part], tuple[Donation, ...]]:
    """The parts rearranged, and the graph's donations. State lies on `device`."""
    slots, in_place = [output.slot for output in outputs], set()
    own = [(state, output) for state, output in graph.donations if slots.index(slots[output]) == output]
    given = symbols_in(*(size for value in graph.inputs for size in value.shape))
    # A capacity must be checked before anything is written, so sizes that depend on data rule out both ways.
    if all(symbols_in(*outputs[output].shape) <= given for _, output in graph.donations):
        for state, output in own:
            if _appends(graph, state, output) and _drop_first_write(parts, slots[output], device):
                in_place.add(slots[output])
        states = {slots[output]: state for state, output in own if slots[output] not in in_place}
        last = _last_segment(parts, states, slots, device)
        in_place.update(slot for launch in last.launches for slot in launch.writes)
        parts = [part for part in (*parts, last) if not isinstance(part, OpenSegment) or part.launches]
    written = {output for _, output in own if slots[output] in in_place}
    return parts, tuple(Donation(state, output, output in written) for state, output in graph.donations)


def _appends(graph: Graph, state: int, output: int) -> bool:
    assert graph.outputs is not None
    node = graph.outputs[output].node
    return node.op == "concat" and node.attrs["axis"] == 0 and node.inputs[0] is graph.inputs[state]


def _drop_first_write(parts: Sequence[Part], slot: int, device: str) -> bool:
    """That of a concatenation copies its first operand, which in this case is there already."""
    for part in parts:
        if isinstance(part, OpenSegment) and part.device == device:
            for position, launch in enumerate(part.launches):
                if slot in launch.writes:
                    part.pop(position)
                    return True
    return False


def _last_segment(
    parts: Sequence[Part], states: Mapping[int, int], outputs: Sequence[int], device: str
) -> OpenSegment:
    """Moves launches from `parts` into it. `states` gives the input that each result replaces, by slot.

    None of them reads what another overwrites, so a memory limit may put them in any order.
    """
    uses: Counter[int] = Counter()
    originals: dict[int, int] = {}  # an input's copy to the device where it lies is the input itself
    viewed = list(outputs)  # these may be read through a view, even after the last segment
    for part in parts:
        if isinstance(part, OpenSegment):
            uses.update(slot for launch in part.launches for slot in set(launch.slots))
            continue
        uses.update(part.reads)
        if isinstance(part, Copy):
            originals[part.destination] = part.source
        elif part.creates:
            viewed += part.reads
    needed = {originals.get(slot, slot) for slot in viewed}  # in their old contents
    overwritten: set[int] = set()

    def can_go_last(launch: Launch) -> bool:
        reads = {originals.get(slot, slot): slot for slot in launch.slots}
        replaced = {states[result]: result for result in launch.writes if result in states}
        if not replaced or launch.checks or any(uses[result] > 1 for result in launch.writes):
            return False
        if needed & replaced.keys() or overwritten & reads.keys():
            return False
        return all(reads[x] in overwritable(launch, replaced[x]) for x in replaced.keys() & reads.keys())

    last = OpenSegment(device, overwrites_state=True)
    for part in (x for x in parts if isinstance(x, OpenSegment) and x.device == device):
        for position, launch in reversed(list(enumerate(part.launches))):
            if not any(x.first <= position <= x.last for x in part.repeats) and can_go_last(launch):
                last.launches.append(launch)
                last.scratch.append(part.pop(position)[1])
                needed.update(originals.get(slot, slot) for slot in launch.slots)
                overwritten.update(states[result] for result in launch.writes if result in states)
    return last

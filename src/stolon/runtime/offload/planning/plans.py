"""The cheapest way to run a whole program in a given room."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from stolon.core.dims import evaluate, evaluate_all, symbols_in, symbols_within
from stolon.core.dtypes import BOX
from stolon.core.guards import Bindings
from stolon.core.memo import Memo, cached_property
from stolon.core.sizes import format_size
from stolon.memory.pool import paged
from stolon.program.program import CPU, HostCall
from stolon.runtime.executor.executable import Executable
from stolon.runtime.executor.host_actor import blank, first_bindings, temporary_bytes
from stolon.runtime.offload.planning import costs
from stolon.runtime.offload.planning.segments import SegmentPlan, SegmentPlanner
from stolon.runtime.offload.planning.slices import Slicing, copied_bytes, slicings

KEPT_PLANS = 256
SLICE_SECONDS = 1e-4  # of Python


class _Outline(NamedTuple):
    """What is known of a run before any choice is made for its segments."""

    bindings: Bindings
    slicing: Slicing | None
    tensors: dict[SegmentPlanner, int]  # the bytes alive during each segment whose sizes are known
    peak: int  # of tensors alone, and of bodies at their tightest
    is_complete: bool  # no size depends on data

    def need(self, plan_for: Callable[[SegmentPlanner, Bindings], SegmentPlan]) -> int:
        parts = (alive + plan_for(planner, self.bindings).nbytes for planner, alive in self.tensors.items())
        return max(self.peak, *parts, 1)


@dataclass(frozen=True)
class OffloadPlan:
    """An incomplete plan takes all the room, and has its segments planned as they come."""

    bindings: Bindings
    slicing: Slicing | None
    segments: Mapping[SegmentPlanner, SegmentPlan]
    working: int  # the most in tensors and workspace at once
    share: float  # of the weights that may stay in memory
    is_complete: bool

    @cached_property
    def weight_groups(self) -> dict[Hashable, int]:
        groups = (group for plan in self.segments.values() for group in plan.arrangement.weight_groups)
        return {group.key: group.nbytes for group in groups}

    def seconds(self) -> float:
        schedules = (plan.arrangement.schedule for plan in self.segments.values())
        once = SLICE_SECONDS + sum(costs.seconds(schedule, self.bindings) for schedule in schedules)
        return once * (self.slicing.count if self.slicing else 1)

    def measures(self) -> list[str]:
        """What it does to keep the limit, in words."""
        parts, slicing = [plan.arrangement for plan in self.segments.values()], self.slicing
        streamed, recomputed = sum(x.streamed_bytes for x in parts), sum(x.recomputed for x in parts)
        swapped = sum(evaluate(x.schedule.swap_bytes, self.bindings) for x in parts)
        measures = {
            "reorders kernels": any(x.schedule.reordered for x in parts),
            f"runs in {slicing.count} slices of {slicing.length}" if slicing else "": slicing,
            f"streams {format_size(streamed)} of weights": streamed,
            f"repeats {recomputed} kernels": recomputed,
            f"swaps {format_size(swapped)} to disk": swapped,
        }
        return [text for text, applies in measures.items() if applies]


class OffloadPlanner:
    """Its executable keeps it, so it must not refer back. A summary uses it too, with no limit."""

    def __init__(self, executable: Executable) -> None:
        program, own = executable.program, set(executable.handed_over.values())
        self._program, self._bodies, self._brought = program, executable.bodies, executable.brought()
        self.segments = {  # by position among the steps
            position: SegmentPlanner(segment, program.slots, executable.places)
            for position, segment in executable.segments.items()
        }
        self._copied = [
            slot
            for position, slot in enumerate(program.output_slots)
            if position not in own or (program.slots[slot].device != CPU and slot not in self._brought)
        ]
        self._plans: Memo[object, OffloadPlan | None] = Memo(KEPT_PLANS)
        self._least: Memo[object, int] = Memo(KEPT_PLANS)

    def least(self, bindings: Bindings) -> int:
        """The smallest room for which there is a plan."""

        def search() -> int:
            return min(outline.need(SegmentPlanner.tightest) for outline in self._extremes(bindings))

        return self._least.get((*bindings.items(),), search)

    def is_complete(self, bindings: Bindings) -> bool:
        return self._outline(bindings, None).is_complete

    def sufficient(self, bindings: Bindings, ample: int) -> int:
        """A room for which there is a plan. The search for the least is spared if `ample` plainly does."""
        rough = self._outline(bindings, None).need(SegmentPlanner.bare)
        return rough if rough <= ample else self.least(bindings)

    def plan(self, bindings: Bindings, room: int) -> OffloadPlan | None:
        return self._plans.get((room, *bindings.items()), lambda: self._choose(bindings, room))

    def _choose(self, bindings: Bindings, room: int) -> OffloadPlan | None:
        whole = self._outline(bindings, None)
        best = self._plan(whole, room, evict=False)
        if best and not any(plan.arrangement.streamed_bytes for plan in best.segments.values()):
            return best
        for slicing in self._slicings(whole):
            if plan := self._plan(self._outline(bindings, slicing), room, evict=False):
                if best and best.seconds() <= plan.seconds():
                    break  # shorter slices only read the weights more often
                best = plan
        if best:
            return best
        evicting = (self._plan(outline, room, evict=True) for outline in self._extremes(bindings))
        return min(filter(None, evicting), key=OffloadPlan.seconds, default=None)

    def _slicings(self, whole: _Outline) -> list[Slicing]:
        return slicings(self._program, whole.bindings) if whole.is_complete else []

    def _extremes(self, bindings: Bindings) -> list[_Outline]:
        """The whole, and the shortest slices of each dimension."""
        whole = self._outline(bindings, None)
        shortest = {x.along: x for x in self._slicings(whole)}
        return [whole, *(self._outline(bindings, slicing) for slicing in shortest.values())]

    def _plan(self, outline: _Outline, room: int, evict: bool) -> OffloadPlan | None:
        if outline.peak > room:
            return None
        share, plans, working = self._share(outline, room), {}, outline.peak
        for planner, tensors in outline.tensors.items():
            if (plan := planner.plan(outline.bindings, room - tensors, share, evict=evict)) is None:
                return None
            plans[planner], working = plan, max(working, tensors + plan.workspace)
        return OffloadPlan(outline.bindings, outline.slicing, plans, working, share, outline.is_complete)

    def _share(self, outline: _Outline, room: int) -> float:
        """If each of several segments took what it could, they would push out one another's weights."""
        bodies = {part for body in self._bodies.values() for part in body.latest.with_bodies()}
        of_bodies = sum(x.weight_bytes for body in bodies for x in planner_of(body).segments.values())
        if len(self.segments) == 1 and not of_bodies:
            return 1
        weights = of_bodies + sum(planner.weight_bytes for planner in self.segments.values())
        working = outline.peak
        for planner, alive in outline.tensors.items():
            working = max(working, alive + paged(planner.plain.sized(outline.bindings).workspace_bytes))
        return min(max(room - working, 0) / max(weights, 1), 1)

    def _outline(self, whole: Bindings, slicing: Slicing | None) -> _Outline:
        """Follows the tensors between steps. What depends on data counts as nothing."""
        program, bindings = self._program, slicing.bindings if slicing else whole
        outputs = program.output_slots
        readers = Counter([*(slot for step in program.steps for slot in step.reads), *outputs])
        sizes = {slot: self._bytes(slot, bindings) for step in program.steps for slot in step.creates}
        sizes |= dict.fromkeys(self._brought, 0)
        complete, tensors = program.outputs is not None and None not in sizes.values(), {}
        alive = peak = 0
        if slicing:
            copied = copied_bytes(slicing, program)
            copied += len(slicing.along.inputs) * paged(1) if copied else 0  # each is charged in whole pages
            alive = peak = copied + sum(self._bytes(slot, whole) or 0 for slot in outputs)
        for position, step in enumerate(program.steps):
            alive += sum(sizes[slot] or 0 for slot in step.creates)
            if isinstance(step, HostCall):
                weights = (x for x in set(step.reads) if program.slots[x].weight is not None)
                passing = sum(self._bytes(slot, bindings) or 0 for slot in weights)
                passing += self._body_need(step, bindings) if step.bodies else self._temporary(step, bindings)
                peak = max(peak, alive + passing)
                complete &= not step.bodies
            elif planner := self.segments.get(position):
                if bindings.keys() >= set(planner.symbols):
                    tensors[planner] = alive
                else:
                    complete = False
            peak = max(peak, alive)
            readers.subtract(step.reads)
            alive -= sum(sizes.get(slot) or 0 for slot in set(step.reads) if not readers[slot])
        copies = [self._bytes(slot, bindings) for slot in self._copied]
        peak = max(peak, alive + sum(filter(None, copies)))
        return _Outline(bindings, slicing, tensors, peak, complete and None not in copies)

    def _body_need(self, step: HostCall, bindings: Bindings) -> int:
        inner = first_bindings(step, bindings)
        return max(planner_of(self._bodies[name].latest).least(known) for name, known in inner)

    def _temporary(self, step: HostCall, bindings: Bindings) -> int:
        slots, needed = self._program.slots, symbols_within((step.operands, (*step.attrs.values(),)))
        if (
            step.op == "bind"
            or not bindings.keys() >= {*needed}
            or any(slots[x].dtype == BOX for x in (*step.reads, *step.creates))
        ):
            return 0
        operands = [blank(evaluate_all(x.shape, bindings), slots[x.slot].dtype) for x in step.operands]
        return paged(nbytes) if (nbytes := temporary_bytes(step, operands, bindings)) else 0

    def _bytes(self, number: int, bindings: Bindings) -> int | None:
        slot = self._program.slots[number]
        if slot.dtype == BOX or not symbols_in(slot.size) <= bindings.keys():
            return None
        return paged(evaluate(slot.size, bindings) * slot.dtype.itemsize)


def planner_of(executable: Executable) -> OffloadPlanner:
    planner: OffloadPlanner = executable.planner or OffloadPlanner(executable)
    executable.planner = planner
    return planner

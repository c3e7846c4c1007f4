"""Plans for an executable. A summary asks for them too, so that they need no limit."""

from collections.abc import Mapping
from functools import partial

from stolon.core.guards import Bindings
from stolon.program.program import HostCall
from stolon.runtime.executor.executable import Body, Executable
from stolon.runtime.executor.host_actor import first_bindings
from stolon.runtime.offload.planning.plans import OffloadPlan, OffloadPlanner
from stolon.runtime.offload.planning.segments import SegmentPlanner


def planner_of(executable: Executable) -> OffloadPlanner:
    planner: OffloadPlanner | None = executable.planner
    if planner is None:
        program, body_need = executable.program, partial(_least_of_bodies, executable.bodies)
        segments = {
            position: SegmentPlanner(segment.table, program.slots, executable.places, segment.link)
            for position, segment in executable.segments.items()
        }
        planner = OffloadPlanner(program, segments, executable.handed_over, body_need, executable.brought())
        executable.planner = planner
    return planner


def plan_for(executable: Executable, bindings: Bindings, room: int) -> OffloadPlan | None:
    inner = executable.with_bodies()[1:] if executable.bodies else ()
    weights = sum(x.weight_bytes for part in inner for x in planner_of(part).segments.values())
    return planner_of(executable).plan(bindings, room, weights)


def _least_of_bodies(bodies: Mapping[str, Body], step: HostCall, bindings: Bindings) -> int:
    inner = zip(step.bodies, first_bindings(step, bindings), strict=True)
    return max(planner_of(bodies[name].latest).least(known) for name, known in inner)

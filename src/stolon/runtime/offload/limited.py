"""A program that runs inside a memory limit."""

import traceback
import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from stolon.backends.layout import LaunchTable
from stolon.cache.packs import Place
from stolon.core.dims import evaluate
from stolon.core.dtypes import Array
from stolon.core.guards import Bindings
from stolon.program.program import Program
from stolon.runtime.executor.actors import Behaviour, connect
from stolon.runtime.executor.direct import Prepared
from stolon.runtime.executor.executable import Executable
from stolon.runtime.executor.host_actor import HostActor, shaped
from stolon.runtime.executor.request import NEVER_GIVES_WAY, MemoryGrant, Request
from stolon.runtime.executor.resources import ModelResources
from stolon.runtime.executor.segment_actor import SegmentActor
from stolon.runtime.offload.account import Account
from stolon.runtime.offload.budget import Need, Use
from stolon.runtime.offload.limited_actors import LimitedHostActor, LimitedSegmentActor, ReadWeight
from stolon.runtime.offload.planning.plans import OffloadPlan
from stolon.runtime.offload.planning.slices import Slicing, run_in_slices
from stolon.system import interrupts

if TYPE_CHECKING:
    from stolon.runtime.executor.variants import Variants


class LimitedExecutable(Executable):
    """A run waits until all that its plan needs is free, and then takes its steps one by one."""

    def __init__(
        self,
        program: Program,
        places: Sequence[Place],
        resources: ModelResources,
        bodies: Mapping[str, "Variants"],
    ) -> None:
        super().__init__(program, places, resources, bodies)
        assert resources.shared.limit is not None
        self._limit, self._read_weight = resources.shared.limit, ReadWeight(program.slots, places)
        segments = self.planner.segments
        actors: list[Behaviour] = list(self._steps)
        for position, step in enumerate(self._steps):
            if isinstance(step, HostActor):
                actors[position] = LimitedHostActor(step, self._read_weight)
            elif isinstance(step, SegmentActor):
                actors[position] = LimitedSegmentActor(step, segments[position], resources)
        self._actors = connect(actors)
        groups = [group.key for segment in segments.values() for group in segment.weight_groups]
        weakref.finalize(self, self._limit.drop_weights, groups)

    @property
    def tables_in_use(self) -> list[LaunchTable[Any]]:
        actors = (actor.behaviour for actor in self._actors)
        return [x.latest for x in actors if isinstance(x, LimitedSegmentActor) and x.latest]

    def _prepare(self, bindings: Bindings) -> Prepared:
        return partial(self._run if self.program.specialisation.body else self._admit, bindings)

    def _admit(self, bindings: Bindings, inputs: Sequence[Array], request: Request) -> list[Array]:
        budget, known = self._limit.budget, self.revealed_by(inputs, bindings)
        self.with_bodies(request.stop)  # which a plan needs, and another process may still be compiling
        plan: OffloadPlan | None = None
        room = 0

        def need() -> Need | None:
            nonlocal plan, room
            if plan := self.plan(known, room := budget.room(Use.KEPT, Use.SUBMITTED)):
                is_exact = plan.is_complete and plan.working + sum(plan.weight_groups.values()) <= room
                return Need(plan.working, plan.weight_groups) if is_exact else Need(room)
            least = self.planner.least(known)
            if request.queued or not room < least <= budget.room(Use.KEPT):  # waiting would not help
                raise budget.refusal(f"{self._resources.name} on these inputs", least)
            return None

        def stop() -> None:
            interrupts.deliver()
            request.stop()

        claim = budget.admit_run(need, request.priority, request.stop)
        assert plan is not None
        with interrupts.deferred():  # the account changes with each array, so Ctrl-C comes as a timeout does
            account, results = Account(budget, self._resources.shared.pool, room, inputs), []
            try:
                # To pause while holding room might keep the more urgent run waiting for ever.
                grant = MemoryGrant(account, plan.segments if plan.is_complete else {}, plan.share)
                admitted = request._replace(stop=stop, priority=NEVER_GIVES_WAY, grant=grant)
                if plan.slicing:
                    results = self._run_in_slices(plan.slicing, known, inputs, admitted)
                else:
                    results = self._run(bindings, inputs, admitted)
                return results
            except BaseException as error:
                traceback.clear_frames(error.__traceback__)  # they hold weights, whose room others need
                raise
            finally:
                account.close(results)
                claim.release()

    def _run_in_slices(
        self, slicing: Slicing, bindings: Bindings, inputs: Sequence[Array], request: Request
    ) -> list[Array]:
        assert request.grant is not None
        account, name, wholes = request.grant.account, self._resources.name, []
        for position, output in enumerate(self.program.outputs or ()):
            shape, given = tuple(evaluate(size, bindings) for size in output.shape), request.out.get(position)
            if not isinstance(given, np.ndarray) or given.shape != shape:
                home = account.host if request.on_device else None
                given = account.empty(shape, self.program.slots[output.slot].dtype, name, home)
            wholes.append(given)

        def run(parts: list[Array], out: dict[int, Array]) -> list[Array]:
            request.stop()
            for part in parts:
                account.hold(part, name)
            return self._run(slicing.bindings, parts, request._replace(out=out, on_device=False))

        run_in_slices(slicing, [np.asarray(x) for x in inputs], wholes, run)
        return wholes

    def _results(self, arrays: dict[int, Array], bindings: Bindings, request: Request) -> list[Array]:
        assert request.grant is not None
        account, own, results = request.grant.account, set(self._handed_over.values()), []
        for position, output in enumerate(self.program.outputs or ()):
            result = shaped(output, arrays, bindings)
            if (weight := self._read_weight(output.slot, account, pooled=request.on_device)) is not None:
                result = weight.reshape(result.shape)
            elif not isinstance(result, np.ndarray):
                result = self._from_gpu(result, position, request)
            elif position not in own and not self.program.specialisation.body:
                home = account.host if request.on_device else None
                copy = account.empty(result.shape, result.dtype, "an output", home)
                copy[...], result = result, copy
            results.append(result)
        return results

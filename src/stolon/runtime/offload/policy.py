"""The memory policy under a limit."""

import traceback
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import numpy as np

from stolon.backends.arrays import AnyArray
from stolon.backends.cpu.device import Device
from stolon.backends.layout import Sized
from stolon.cache.packs import Place
from stolon.core.dims import evaluate
from stolon.core.dtypes import I64, Array, DType
from stolon.core.guards import Bindings
from stolon.memory.planner import aligned
from stolon.memory.pool import Pool, paged
from stolon.runtime.executor.executable import Executable
from stolon.runtime.executor.linked_segment import Arrays, LinkedSegment
from stolon.runtime.executor.memory_policy import MemoryPolicy
from stolon.runtime.executor.request import NEVER_GIVES_WAY, Prepared, Request, Stop
from stolon.runtime.offload.account import Account
from stolon.runtime.offload.budget import Claim, Need, Use
from stolon.runtime.offload.limit import Limit
from stolon.runtime.offload.planning.plans import OffloadPlan, planner_of
from stolon.runtime.offload.planning.segments import SegmentPlanner
from stolon.runtime.offload.planning.slices import Slicing, run_in_slices
from stolon.runtime.offload.planning.worst_case import worst_case_bytes
from stolon.system import interrupts
from stolon.system.finalisers import finalise

AMPLE_SHARE = 4  # to promise a run this fraction of the room, though less would do, is in nobody's way


class OffloadPolicy(MemoryPolicy):
    """A run waits until all that its plan needs is free, and then takes its steps one by one.

    Its arrays are charged to its account, and each segment runs in an arrangement that suits the room left.
    """

    keeps_weights = runs_regions = shares_blocks = False

    def __init__(self, pool_on: Callable[[Device], Pool], limit: Limit) -> None:
        super().__init__(pool_on)
        self._limit = limit
        self._planners = weakref.WeakKeyDictionary[LinkedSegment, SegmentPlanner]()

    def link(self, executable: Executable) -> None:
        planners = planner_of(executable).segments
        for position, segment in executable.segments.items():
            self._planners[segment], segment.in_use = planners[position], None
        keys = [group.key for planner in planners.values() for group in planner.weight_groups]
        finalise(executable, self._limit.drop_weights, keys)

    def admission(self, executable: Executable, bindings: Bindings) -> Prepared:
        if executable.program.specialisation.body:  # which lives on its caller's grant
            return partial(executable.run_actors, bindings)
        return partial(self._admit, executable, bindings)

    def admit_batch(
        self,
        choose: Callable[[], tuple[Executable, Bindings]],
        inputs: Sequence[Array],
        arrays: Sequence[Array],
        queue: object,
        stop: Stop,
    ) -> Claim:
        """There must be room to copy the arrays, and then to run on them."""
        budget, (executable, bindings) = self._limit.budget, choose()
        executable.with_bodies(stop)
        nbytes = paged(sum(aligned(max(array.nbytes, 1)) for array in arrays)) if arrays else 0
        ample = (budget.room(Use.KEPT, Use.SUBMITTED) - nbytes) // AMPLE_SHARE
        promised = planner_of(executable).sufficient(bindings, ample)
        use = Use.SUBMITTED if queue is None else Use.KEPT
        worst_case = partial(worst_case_bytes, executable, inputs, bindings)
        return budget.admit_batch(Need(nbytes, {}, use, promised, queue), stop, worst_case)

    def empty(
        self,
        device: Device,
        shape: Sequence[int],
        dtype: DType,
        owner: object,
        request: Request,
        is_output: bool = False,
    ) -> AnyArray:
        is_pooled = device is not self._host or (is_output and request.on_device)
        return _account(request).empty(shape, dtype, owner, device if is_pooled else None)

    def reserve(self, nbytes: Callable[[], int], owner: object, request: Request) -> object:
        return _account(request).reserve(nbytes(), owner)

    def adopt(self, result: Array, owner: object, request: Request) -> Array:
        return _account(request).adopt(result, owner)

    def weight(self, mapped: Array, place: Place, request: Request, is_output: bool = False) -> Array:
        """It is read into charged memory, where it stays for as long as it is referred to."""
        array: Array = self.empty(self._host, mapped.shape, mapped.dtype, "a weight", request, is_output)
        place.read_into(array)
        return array

    def launch(
        self, segment: LinkedSegment, sized: Sized, arrays: Arrays, bindings: Bindings, request: Request
    ) -> None:
        account = _account(request)
        planner, reads = self._planners[segment], len(segment.table.segment.reads)
        planned = account.plan.segments if account.plan.is_complete else {}
        plan = planned.get(planner) or planner.plan(bindings, account.left, account.plan.share)
        if plan is None:
            account.require((plan := planner.tightest(bindings)).nbytes, segment.name)
        chosen = plan.arrangement
        segment.in_use = table = chosen.table
        with self._limit.swap_file(evaluate(chosen.schedule.swap_bytes, bindings)) as swap_file:
            files = np.array([swap_file], I64), np.array([pack.descriptor for pack in chosen.packs], I64)
            weights = self._limit.weight_caches[segment.device].load(chosen.weight_groups)
            arrays = (*arrays[:reads], *files, *weights, *arrays[reads:])
            workspace = segment.pool.allocate(plan.workspace, segment.name)
            try:
                segment.drive(table, table.sized(bindings), workspace.address, arrays, bindings, request)
            finally:
                segment.pool.free(workspace)

    def _admit(
        self, executable: Executable, bindings: Bindings, inputs: Sequence[Array], request: Request
    ) -> list[Array]:
        budget, known = self._limit.budget, executable.revealed_by(inputs, bindings)
        executable.with_bodies(request.stop)  # which a plan needs, and another process may still be compiling
        plan: OffloadPlan | None = None
        room, worst_case = 0, partial(worst_case_bytes, executable, inputs, known)

        def need() -> Need | None:
            nonlocal plan, room
            if plan := planner_of(executable).plan(known, room := budget.room(Use.KEPT, Use.SUBMITTED)):
                is_exact = plan.is_complete and plan.working + sum(plan.weight_groups.values()) <= room
                return Need(plan.working, plan.weight_groups) if is_exact else Need(room)
            least = planner_of(executable).least(known)
            if request.queued or not room < least <= budget.room(Use.KEPT):  # waiting would not help
                raise budget.refusal(f"{executable.resources.name} on these inputs", least, worst_case())
            return None

        def stop() -> None:
            interrupts.deliver()
            request.stop()

        claim = budget.admit_run(need, request.priority, request.stop)
        assert plan is not None
        with interrupts.deferred():  # the account changes with each array, so Ctrl-C comes as a timeout does
            account, results = Account(executable.resources.shared, room, plan, inputs, worst_case), []
            try:
                # To pause while holding room might keep the more urgent run waiting for ever.
                admitted = request._replace(stop=stop, priority=NEVER_GIVES_WAY, grant=account)
                if plan.slicing:
                    results = self._run_in_slices(executable, plan.slicing, known, inputs, admitted)
                else:
                    results = executable.run_actors(bindings, inputs, admitted)
                account.reserve_copies(results)
                return results
            except BaseException as error:
                traceback.clear_frames(error.__traceback__)  # they hold weights, whose room others need
                raise
            finally:
                account.close(results)
                claim.release()

    def _run_in_slices(
        self,
        executable: Executable,
        slicing: Slicing,
        bindings: Bindings,
        inputs: Sequence[Array],
        request: Request,
    ) -> list[Array]:
        program, name, wholes = executable.program, executable.resources.name, []
        for position, output in enumerate(program.outputs or ()):
            shape, given = tuple(evaluate(size, bindings) for size in output.shape), request.out.get(position)
            if not isinstance(given, np.ndarray) or given.shape != shape:
                given = self.empty(self._host, shape, program.slots[output.slot].dtype, name, request, True)
            wholes.append(given)

        def run(parts: list[Array], out: dict[int, Array]) -> list[Array]:
            request.stop()
            for part in parts:
                _account(request).hold(part, name)
            return executable.run_actors(slicing.bindings, parts, request._replace(out=out, on_device=False))

        run_in_slices(slicing, [np.asarray(x) for x in inputs], wholes, run)
        return wholes


def _account(request: Request) -> Account:
    return cast(Account, request.grant)

"""Actors that take their memory from a run's account."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stolon.backends.layout import LaunchTable
from stolon.cache.packs import Place
from stolon.core.dims import evaluate
from stolon.core.dtypes import I64, Array
from stolon.core.guards import Bindings
from stolon.program.program import Slot
from stolon.runtime.executor.host_actor import HostActor
from stolon.runtime.executor.request import Request
from stolon.runtime.executor.resources import ModelResources
from stolon.runtime.executor.segment_actor import SegmentActor
from stolon.runtime.offload.account import Account
from stolon.runtime.offload.planning.segments import SegmentPlan, SegmentPlanner


class LimitedSegmentActor:
    def __init__(self, plain: SegmentActor, planner: SegmentPlanner, resources: ModelResources) -> None:
        self.step, self.name, self.symbols = plain.step, plain.name, plain.symbols
        self._plain, self._planner, self._shared = plain, planner, resources.shared
        self.latest: LaunchTable[Any] | None = None

    def fire(self, arrays: dict[int, Array], bindings: Bindings, request: Request) -> None:
        assert request.grant is not None
        step, (account, plans, share) = self.step, request.grant
        counts = zip(step.creates, self._plain.sized(bindings).counts, strict=True)
        results = [self._result(slot, count, account, request) for slot, count in counts]
        plan = plans.get(self._planner) or self._plan_now(bindings, account, share)
        self._launch(plan, [arrays[slot] for slot in step.reads], results, bindings, request)
        arrays.update(zip(step.creates, results, strict=True))

    def _result(self, slot: int, count: int, account: Account, request: Request) -> Any:
        plain, dtype = self._plain, self._plain.slots[slot].dtype
        if (given := plain.destination(slot, count, request)) is not None:
            return given
        if request.on_device and slot in plain.outputs and plain.device is self._shared.host:
            return account.empty([count], dtype, self.name, account.host)
        return self._shared.empty(plain.device, [count], dtype, self.name, request)

    def _plan_now(self, bindings: Bindings, account: Account, share: float) -> SegmentPlan:
        if (plan := self._planner.plan(bindings, account.left, share)) is None:
            account.require((plan := self._planner.tightest(bindings)).nbytes, self.name)
        return plan

    def _launch(
        self,
        plan: SegmentPlan,
        reads: list[Array],
        results: list[Array],
        bindings: Bindings,
        request: Request,
    ) -> None:
        chosen, pool, limit = plan.arrangement, self._shared.pool_on(self._plain.device), self._shared.limit
        assert limit is not None
        self.latest = table = chosen.table
        with limit.swap_file(evaluate(chosen.schedule.swap_bytes, bindings)) as swap_file:
            files = np.array([swap_file], I64), np.array([pack.descriptor for pack in chosen.packs], I64)
            arrays = (
                *reads,
                *files,
                *limit.weight_caches[self._plain.device].load(chosen.weight_groups),
                *results,
            )
            workspace = pool.allocate(plan.workspace, self.name)
            try:
                self._plain.drive(table, table.sized(bindings), workspace.address, arrays, bindings, request)
            finally:
                pool.free(workspace)


class LimitedHostActor:
    """Reads its weights for the length of the call, and charges its results."""

    def __init__(self, plain: HostActor, read: "ReadWeight") -> None:
        self.step, self.name, self.symbols = plain.step, plain.name, plain.symbols
        self._plain, self._read = plain, read

    def fire(self, arrays: dict[int, Array], bindings: Bindings, request: Request) -> None:
        assert request.grant is not None
        account, own = request.grant.account, {slot: arrays[slot] for slot in self.step.reads}
        own |= {slot: weight for slot in own if (weight := self._read(slot, account)) is not None}
        self._plain.fire(own, bindings, request)
        for slot in self.step.creates:
            arrays[slot] = account.adopt(own.pop(slot), self.name)


class ReadWeight:
    """Gives a slot's contents in charged memory, or None if it is no weight."""

    def __init__(self, slots: Sequence[Slot], places: Sequence[Place]) -> None:
        self._slots, self._places = slots, places

    def __call__(self, number: int, account: Account, *, pooled: bool = False) -> Array | None:
        dtype, _, weight, _ = self._slots[number]
        if weight is None:
            return None
        place = self._places[weight]
        array: Array = account.empty(
            [place.size // dtype.itemsize], dtype, "a weight", account.host if pooled else None
        )
        place.read_into(array)
        return array

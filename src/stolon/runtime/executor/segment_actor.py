"""The actor of a segment: it finds memory, and hands the kernels to the native driver."""

import time
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from stolon.backends.arrays import device_of
from stolon.backends.layout import LaunchTable, Sized
from stolon.core.dims import evaluate
from stolon.core.dtypes import I64, Array
from stolon.core.errors import MemoryLimitError
from stolon.core.guards import Bindings
from stolon.memory.arrays import Lease, view
from stolon.memory.planner import aligned
from stolon.program.program import Address, Slot
from stolon.runtime.executor.early_outputs import EarlyOutputs
from stolon.runtime.executor.launches import failure, show_stamped
from stolon.runtime.executor.request import NEVER_GIVES_WAY, Request
from stolon.runtime.executor.resources import ModelResources
from stolon.runtime.executor.workspaces import PooledWorkspaces


class SegmentActor:
    """`outputs` gives the position among the model's outputs of those slots that are handed to the caller."""

    def __init__(
        self,
        table: LaunchTable[Any],
        slots: Sequence[Slot],
        outputs: dict[int, int],
        resources: ModelResources,
    ) -> None:
        self.table, self.step, self.slots, self.outputs = table, table.segment, slots, outputs
        self._resources, self._shared = resources, resources.shared
        self.device = resources.devices[self.step.device]
        self.early: dict[int, int] = {}  # those of `outputs` that no later step needs or could make again
        first, last = (self.step.launches[end].origin for end in (0, -1))
        self.name = f"the kernels of {first}" if first == last else f"the kernels from {first} to {last}"

    def symbols(self) -> set[str]:
        return set(self.table.symbols)

    def fire(self, arrays: dict[int, Array], bindings: Bindings, request: Request) -> None:
        sized, step = self.sized(bindings), self.step
        reads = [arrays[slot] for slot in step.reads]
        if request.on_device and not request.out and isinstance(self._resources.workspaces, PooledWorkspaces):
            results = self._launch_into_pool(sized, reads, bindings, request)
        else:
            results = [
                self._result(slot, count, request)
                for slot, count in zip(step.creates, sized.counts, strict=True)
            ]
            self.launch(sized, (*reads, *results), bindings, request)
        arrays.update(zip(step.creates, results, strict=True))

    def sized(self, bindings: Bindings) -> Sized:
        try:
            sized: Sized = self.table.sized(bindings)
        except (MemoryError, OverflowError) as error:
            raise MemoryLimitError(
                f"the run needs more memory than there is: {self._largest(bindings)}"
            ) from error
        return sized

    def launch(self, sized: Sized, arrays: tuple[Array, ...], bindings: Bindings, request: Request) -> None:
        workspaces = self._resources.workspaces
        if isinstance(workspaces, PooledWorkspaces):
            workspace = workspaces.borrow(sized.workspace_bytes, self.name)
            try:
                self.drive(self.table, sized, workspace.address, arrays, bindings, request)
            finally:
                workspaces.give_back(workspace)
        else:  # to pause with it would keep the more urgent run waiting for ever
            request = request._replace(priority=NEVER_GIVES_WAY)
            work = partial(self.drive, self.table, sized, arrays=arrays, bindings=bindings, request=request)
            workspaces.lend(sized.workspace_bytes, self.name, request.stop, work)
        if self._shared.host.trace:
            self._shared.pool.stats()  # counts the workspace as free, as the trace should show it

    def drive(
        self,
        table: Any,
        sized: Any,
        workspace: int,
        arrays: tuple[Any, ...],
        bindings: Bindings,
        request: Request,
    ) -> None:
        """Has the native driver walk `table`, its own or a rearranged one. It returns about every 20 ms."""
        threads, host, priority = table.pool, self._shared.host, request.priority
        if not threads.started:
            threads.start()
        position, started = 0, time.monotonic_ns() if (trace := host.trace) else 0
        outputs = EarlyOutputs(table, arrays, self.early, request) if request.on_finished else None
        while (position := threads.run(sized.address, workspace, arrays, position, priority)) > 0:
            if launch := table.launches.get(position):
                self._shared.recorder.record(self.name, f"reached {launch.origin}")
            if outputs:
                outputs.reach(position)
            host.priority_gate.give_way(priority, request.stop)
        if position < 0:
            check, position = divmod(~position, 1 << 32)
            raise failure(table.launches[position], check, bindings)
        if trace:
            show_stamped(trace, table, workspace, started, bindings)
        if outputs:
            outputs.reach(0)

    def destination(self, slot: int, count: int, request: Request) -> Array | None:
        """The caller's buffer for a result, if there is one that it fits."""
        given = request.out.get(self.outputs.get(slot, -1))
        return (
            given if given is not None and given.size == count and device_of(given) is self.device else None
        )

    def _result(self, slot: int, count: int, request: Request) -> Array:
        if (given := self.destination(slot, count, request)) is not None:
            return given
        try:
            return np.empty(count, self.slots[slot].dtype)
        except (MemoryError, ValueError) as error:
            nbytes = count * self.slots[slot].dtype.itemsize
            raise MemoryLimitError(
                f"out of memory: a result of {self.name} needs {nbytes:,} bytes", nbytes
            ) from error

    def _launch_into_pool(
        self, sized: Sized, reads: list[Array], bindings: Bindings, request: Request
    ) -> list[Array]:
        """Results and workspace are one allocation, of which the results are kept."""
        pool, dtypes = self._shared.pool, [self.slots[slot].dtype for slot in self.step.creates]
        sizes = [
            aligned(max(count * dtype.itemsize, 1)) for count, dtype in zip(sized.counts, dtypes, strict=True)
        ]
        *offsets, end = accumulate(sizes, initial=0)
        block, keep = pool.allocate(end + sized.workspace_bytes, self.name), []
        try:
            places = [view(block.address + offset, I64, ()) for offset in offsets]
            arrays = (*reads, *places)
            self.drive(self.table, sized, block.address + end, arrays, bindings, request)
            keep = list(zip(offsets, sizes, strict=True))
        finally:
            kept = pool.free(block, keep)
        return [
            Lease(pool, part).array(dtype, [count])
            for part, dtype, count in zip(kept, dtypes, sized.counts, strict=True)
        ]

    def _largest(self, bindings: Bindings) -> str:
        nbytes, origin = max(
            (evaluate(self.slots[x.slot].size, bindings) * self.slots[x.slot].dtype.itemsize, launch.origin)
            for launch in self.step.launches
            for x in launch.arguments
            if isinstance(x, Address)
        )
        return f"{origin} has a tensor of {nbytes:,} bytes"

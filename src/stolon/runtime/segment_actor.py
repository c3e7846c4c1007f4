"""The actor of a segment: it finds memory, and hands the kernels to the native driver."""

import time
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from stolon.backends.cpu.abi import Record
from stolon.backends.cpu.segment import SegmentTable, SizedSegment
from stolon.core.dims import evaluate
from stolon.core.dtypes import I64, Array
from stolon.core.errors import InputError, MemoryLimitError
from stolon.core.guards import Facts
from stolon.memory.arrays import Lease, view
from stolon.memory.planner import aligned
from stolon.observe.trace import Trace
from stolon.program.program import Address, Slot
from stolon.runtime.request import Request
from stolon.runtime.resources import Resources

NEVER_GIVES_WAY = 2**62


class SegmentActor:
    """`outputs` gives the position among the model's outputs of those slots that are handed to the caller."""

    def __init__(
        self, table: SegmentTable, slots: Sequence[Slot], outputs: dict[int, int], resources: Resources
    ) -> None:
        self.table, self.step, self._slots, self._outputs = table, table.segment, slots, outputs
        self._resources, self._device = resources, resources.shared.device
        first, last = (self.step.launches[end].origin for end in (0, -1))
        self.name = f"the kernels of {first}" if first == last else f"the kernels from {first} to {last}"

    def symbols(self) -> set[str]:
        return set(self.table.symbols)

    def fire(self, arrays: dict[int, Array], facts: Facts, request: Request) -> None:
        sized, step = self.sized(facts), self.step
        reads = [arrays[slot] for slot in step.reads]
        if request.on_device and not request.out and not self._resources.workspaces.exclusive:
            results = self._launch_into_pool(sized, reads, facts, request)
        else:
            results = [
                self._result(slot, count, request)
                for slot, count in zip(step.creates, sized.counts, strict=True)
            ]
            self.launch(sized, (*reads, *results), facts, request)
        arrays.update(zip(step.creates, results, strict=True))

    def sized(self, facts: Facts) -> SizedSegment:
        try:
            return self.table.sized(facts)
        except (MemoryError, OverflowError) as error:
            raise MemoryLimitError(
                f"the run needs more memory than there is: {self._largest(facts)}"
            ) from error

    def launch(self, sized: SizedSegment, arrays: tuple[Array, ...], facts: Facts, request: Request) -> None:
        workspaces = self._resources.workspaces
        workspace = workspaces.take(sized.workspace_bytes, self.name, request.stop)
        try:
            # Pausing with the only workspace would keep the more urgent run waiting for ever.
            priority = NEVER_GIVES_WAY if workspaces.exclusive else request.priority
            self._drive(sized, workspace.address, arrays, facts, request, priority)
        finally:
            workspaces.give_back(workspace)
        if self._device.trace:
            self._resources.shared.pool.stats()  # counts the workspace as free, as the trace should show it

    def _drive(
        self,
        sized: SizedSegment,
        workspace: int,
        arrays: tuple[Array, ...],
        facts: Facts,
        request: Request,
        priority: int,
    ) -> None:
        threads, trace = self.table.pool, self._device.trace
        if not threads.started:
            threads.start()
        position, started = 0, time.monotonic_ns() if trace else 0
        while (position := threads.run(sized.address, workspace, arrays, position, priority)) > 0:
            if launch := self.table.launches.get(position):
                self._resources.shared.recorder.record(self.name, f"reached {launch.origin}")
            self._device.precedence.give_way(priority, request.stop)
        if position < 0:
            failed, position = divmod(~position, 1 << 32)
            origin, extent = self.table.launches[position].checks[failed - 1]
            raise InputError(
                f"{origin}: an index is out of range for an axis of size {evaluate(extent, facts)}"
            )
        if trace:
            self._trace_kernels(trace, workspace, started, facts)

    def _result(self, slot: int, count: int, request: Request) -> Array:
        given = request.out.get(self._outputs.get(slot, -1))
        if given is not None and given.size == count:
            return given
        try:
            return np.empty(count, self._slots[slot].dtype)
        except (MemoryError, ValueError) as error:
            nbytes = count * self._slots[slot].dtype.itemsize
            raise MemoryLimitError(
                f"out of memory: a result of {self.name} needs {nbytes:,} bytes", nbytes
            ) from error

    def _launch_into_pool(
        self, sized: SizedSegment, reads: list[Array], facts: Facts, request: Request
    ) -> list[Array]:
        """Results and workspace are one allocation, of which the results are kept."""
        pool, dtypes = self._resources.shared.pool, [self._slots[slot].dtype for slot in self.step.creates]
        sizes = [
            aligned(max(count * dtype.itemsize, 1)) for count, dtype in zip(sized.counts, dtypes, strict=True)
        ]
        *offsets, end = accumulate(sizes, initial=0)
        block, keep = pool.allocate(end + sized.workspace_bytes, self.name), []
        try:
            places = [view(block.address + offset, I64, ()) for offset in offsets]
            self._drive(sized, block.address + end, (*reads, *places), facts, request, request.priority)
            keep = list(zip(offsets, sizes, strict=True))
        finally:
            kept = pool.free(block, keep)
        return [
            Lease(pool, part).array(dtype, [count])
            for part, dtype, count in zip(kept, dtypes, sized.counts, strict=True)
        ]

    def _trace_kernels(self, trace: Trace, workspace: int, start: int, facts: Facts) -> None:
        """The driver stamps every record. The first kernel of a native loop is charged with all its turns."""
        records = view(workspace, I64, [max(self.table.launches) + Record.ARGUMENTS])
        work = self.table.flops(facts)
        for (position, launch), flops in zip(self.table.launches.items(), work, strict=True):
            if (end := int(records[position + Record.FINISHED])) > start:
                details = {"operator": launch.origin.op_type, "kernel": launch.kernel, "flops": flops}
                trace.span("kernel", launch.origin.name, start, end, **details)
                start = end

    def _largest(self, facts: Facts) -> str:
        nbytes, origin = max(
            (evaluate(self._slots[x.slot].size, facts) * self._slots[x.slot].dtype.itemsize, launch.origin)
            for launch in self.step.launches
            for x in launch.arguments
            if isinstance(x, Address)
        )
        return f"{origin} has a tensor of {nbytes:,} bytes"

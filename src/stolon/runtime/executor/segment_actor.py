"""The actor of a segment: it finds memory for the results, and has the kernels launched."""

from collections.abc import Sequence
from itertools import accumulate

from stolon.backends.arrays import AnyArray, device_of
from stolon.backends.layout import Sized
from stolon.core.dims import evaluate
from stolon.core.dtypes import I64, Array
from stolon.core.errors import MemoryLimitError
from stolon.core.guards import Bindings
from stolon.memory.arrays import Lease, view
from stolon.memory.planner import aligned
from stolon.program.program import Address, Slot
from stolon.runtime.executor.linked_segment import LinkedSegment
from stolon.runtime.executor.request import Request
from stolon.runtime.executor.resources import ModelResources


class SegmentActor:
    """`outputs` gives the position among the model's outputs of those slots that are handed to the caller."""

    def __init__(
        self,
        segment: LinkedSegment,
        slots: Sequence[Slot],
        outputs: dict[int, int],
        resources: ModelResources,
    ) -> None:
        self.segment, self.slots, self.outputs, self.resources = segment, slots, outputs, resources
        self.step, self.name = segment.table.segment, segment.name

    def symbols(self) -> set[str]:
        return set(self.segment.table.symbols)

    def fire(self, arrays: dict[int, AnyArray], bindings: Bindings, request: Request) -> None:
        sized, step, segment, memory = self.sized(bindings), self.step, self.segment, self.resources.memory
        reads = [arrays[slot] for slot in step.reads]
        if request.on_device and not request.out and memory.shares_blocks and segment.device is segment.host:
            results = self._launch_into_pool(sized, reads, bindings, request)
        else:
            counts = zip(step.creates, sized.counts, strict=True)
            results = [self.result(slot, count, request) for slot, count in counts]
            memory.launch(segment, sized, (*reads, *results), bindings, request)
        arrays.update(zip(step.creates, results, strict=True))

    def sized(self, bindings: Bindings) -> Sized:
        try:
            return self.segment.table.sized(bindings)
        except (MemoryError, OverflowError) as error:
            raise MemoryLimitError(
                f"the run needs more memory than there is: {self._largest(bindings)}"
            ) from error

    def result(self, slot: int, count: int, request: Request) -> AnyArray:
        """The caller's buffer, if there is one that it fits."""
        device, dtype = self.segment.device, self.slots[slot].dtype
        given = request.out.get(self.outputs.get(slot, -1))
        if given is not None and given.size == count and device_of(given) is device:
            return given
        try:
            return self.resources.memory.empty(
                device, [count], dtype, self.name, request, slot in self.outputs
            )
        except (MemoryError, ValueError) as error:
            nbytes = count * dtype.itemsize
            raise MemoryLimitError(
                f"out of memory: a result of {self.name} needs {nbytes:,} bytes", nbytes
            ) from error

    def _launch_into_pool(
        self, sized: Sized, reads: list[Array], bindings: Bindings, request: Request
    ) -> list[Array]:
        """Results and workspace are one allocation, of which the results are kept."""
        pool, dtypes = self.segment.pool, [self.slots[slot].dtype for slot in self.step.creates]
        sizes = [
            aligned(max(count * dtype.itemsize, 1)) for count, dtype in zip(sized.counts, dtypes, strict=True)
        ]
        *offsets, end = accumulate(sizes, initial=0)
        block, keep = pool.allocate(end + sized.workspace_bytes, self.name), []
        try:
            places = [view(block.address + offset, I64, ()) for offset in offsets]
            arrays = (*reads, *places)
            self.segment.drive(self.segment.table, sized, block.address + end, arrays, bindings, request)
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

"""The actor of a segment: it finds memory for the results, and has the kernels launched."""

from collections.abc import Sequence

from stolon.backends.arrays import AnyArray, device_of
from stolon.backends.layout import Sized
from stolon.core.dims import evaluate
from stolon.core.dtypes import Array
from stolon.core.errors import MemoryLimitError
from stolon.core.guards import Bindings
from stolon.memory.arrays import Lease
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
        sized, step, segment = self.sized(bindings), self.step, self.segment
        if request.on_device and not (request.out or request.grant) and segment.device is segment.host:
            results = self._results_in_pool(sized.counts)
        else:
            counts = zip(step.creates, sized.counts, strict=True)
            results = [self.result(slot, count, request) for slot, count in counts]
        passed = (*map(arrays.__getitem__, step.reads), *results)
        self.resources.memory.launch(segment, sized, passed, bindings, request)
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

    def _results_in_pool(self, counts: Sequence[int]) -> list[Array]:
        """In one allocation. Under a limit, each is charged to the run's grant instead."""
        pool, dtypes = self.segment.pool, [self.slots[slot].dtype for slot in self.step.creates]
        sizes = [count * dtype.itemsize for count, dtype in zip(counts, dtypes, strict=True)]
        parts = zip(pool.allocate_together(sizes, self.name), dtypes, counts, strict=True)
        return [Lease(pool, block).array(dtype, [count]) for block, dtype, count in parts]

    def _largest(self, bindings: Bindings) -> str:
        nbytes, origin = max(
            (evaluate(self.slots[x.slot].size, bindings) * self.slots[x.slot].dtype.itemsize, launch.origin)
            for launch in self.step.launches
            for x in launch.arguments
            if isinstance(x, Address)
        )
        return f"{origin} has a tensor of {nbytes:,} bytes"

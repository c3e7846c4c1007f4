"""The actors of a program that uses GPUs: their segments, and the copies between devices."""

from collections.abc import Sequence
from typing import Any

from stolon.backends.arrays import AnyArray, assign, device_of
from stolon.core.dims import evaluate, symbols_in
from stolon.core.errors import DeviceError
from stolon.core.guards import Bindings
from stolon.program.program import Copy, Slot
from stolon.runtime.executor.gpu_driving import drive_gpu
from stolon.runtime.executor.request import Request
from stolon.runtime.executor.resources import ModelResources
from stolon.runtime.executor.segment_actor import SegmentActor


class GpuSegmentActor(SegmentActor):
    def fire(self, arrays: dict[int, AnyArray], bindings: Bindings, request: Request) -> None:
        sized, step, shared = self.sized(bindings), self.step, self._shared
        results = [
            shared.empty(self.device, [count], self.slots[slot].dtype, self.name, request)
            if (given := self.destination(slot, count, request)) is None
            else given
            for slot, count in zip(step.creates, sized.counts, strict=True)
        ]
        pool = shared.pool_on(self.device)
        workspace = pool.allocate(sized.workspace_bytes, self.name)
        try:
            operands = (*map(arrays.__getitem__, step.reads), *results)
            self.drive(self.table, sized, workspace.address, operands, bindings, request)
        finally:
            pool.free(workspace)
        arrays.update(zip(step.creates, results, strict=True))

    def drive(
        self,
        table: Any,
        sized: Any,
        workspace: int,
        arrays: tuple[Any, ...],
        bindings: Bindings,
        request: Request,
    ) -> None:
        drive_gpu(table, sized, workspace, arrays, bindings, request, self._shared)


class CopyActor:
    """The scheduler drops the source when this has fired, unless it has other readers."""

    def __init__(self, step: Copy, slots: Sequence[Slot], resources: ModelResources) -> None:
        self.step, self._slot, self._shared = step, slots[step.destination], resources.shared
        self._device = resources.devices[self._slot.device]
        self.name = f"the copy to {self._device} for {step.origin}"

    def symbols(self) -> set[str]:
        return symbols_in(self._slot.size)

    def fire(self, arrays: dict[int, AnyArray], bindings: Bindings, request: Request) -> None:
        source, dtype, count = arrays[self.step.source], self._slot.dtype, evaluate(self._slot.size, bindings)
        if (source.dtype, source.size) != (dtype, count):
            raise DeviceError(
                f"{self.name} takes {dtype}[{count}], and got {source.dtype}{list(source.shape)}"
            )
        result = source  # a feed may be there already
        if device_of(source) is not self._device:
            result = self._shared.empty(self._device, source.shape, dtype, self.name, request)
            assign(result, source, node=self.step.origin.name)
        arrays[self.step.destination] = result

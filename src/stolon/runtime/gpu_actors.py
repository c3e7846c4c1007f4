"""The actors of a program that uses GPUs: their segments, and the copies between devices."""

from collections.abc import Sequence

import numpy as np

from stolon.backends.arrays import Anywhere, assign, device_of
from stolon.backends.cpu.device import Device
from stolon.core.dims import evaluate, symbols_in
from stolon.core.dtypes import DType
from stolon.core.errors import DeviceError
from stolon.core.guards import Facts
from stolon.program.program import Copy, Slot
from stolon.runtime.driving import drive
from stolon.runtime.request import Request
from stolon.runtime.resources import Resources, Shared
from stolon.runtime.segment_actor import SegmentActor


class GpuSegmentActor(SegmentActor):
    def fire(self, arrays: dict[int, Anywhere], facts: Facts, request: Request) -> None:
        sized, step, shared = self.sized(facts), self.step, self._shared
        results = [
            empty(self.device, [count], self.slots[slot].dtype, self.name, request, shared)
            if (given := self.destination(slot, count, request)) is None
            else given
            for slot, count in zip(step.creates, sized.counts, strict=True)
        ]
        pool = shared.pool_on(self.device)
        workspace = pool.allocate(sized.workspace_bytes, self.name)
        try:
            operands = (*map(arrays.__getitem__, step.reads), *results)
            drive(self.table, sized, workspace.address, operands, facts, request, shared, self.name)
        finally:
            pool.free(workspace)
        arrays.update(zip(step.creates, results, strict=True))


class CopyActor:
    """The scheduler drops the source when this has fired, unless it has other readers."""

    def __init__(self, step: Copy, slots: Sequence[Slot], resources: Resources) -> None:
        self.step, self._slot, self._shared = step, slots[step.destination], resources.shared
        self._device = resources.devices[self._slot.device]
        self.name = f"the copy to {self._device} for {step.origin}"

    def symbols(self) -> set[str]:
        return symbols_in(self._slot.size)

    def fire(self, arrays: dict[int, Anywhere], facts: Facts, request: Request) -> None:
        source, dtype, count = arrays[self.step.source], self._slot.dtype, evaluate(self._slot.size, facts)
        if (source.dtype, source.size) != (dtype, count):
            raise DeviceError(
                f"{self.name} takes {dtype}[{count}], and got {source.dtype}{list(source.shape)}"
            )
        result = source  # a feed may be there already
        if device_of(source) is not self._device:
            result = empty(self._device, source.shape, dtype, self.name, request, self._shared)
            assign(result, source, node=self.step.origin.name)
        arrays[self.step.destination] = result


def empty(
    device: Device, shape: Sequence[int], dtype: DType, owner: object, request: Request, shared: Shared
) -> Anywhere:
    """For a tensor between steps, or an output: NumPy's own memory on the CPU, and the pool's on a GPU."""
    if request.allowance:
        home = None if device is shared.host else (shared.pool_on(device), device.array)
        return request.allowance.account.empty(shape, dtype, owner, home)
    if device is shared.host:
        return np.empty(shape, dtype)
    return device.empty(shared.pool_on(device), shape, dtype, owner)

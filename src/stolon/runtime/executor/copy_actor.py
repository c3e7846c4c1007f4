"""The actor that carries a tensor to another device."""

from collections.abc import Sequence

from stolon.backends.arrays import AnyArray, assign, device_of
from stolon.core.dims import evaluate, symbols_in
from stolon.core.errors import DeviceError
from stolon.core.guards import Bindings
from stolon.program.program import Copy, Slot
from stolon.runtime.executor.request import Request
from stolon.runtime.executor.resources import ModelResources


class CopyActor:
    """The scheduler drops the source when this has fired, unless it has other readers."""

    def __init__(self, step: Copy, slots: Sequence[Slot], resources: ModelResources) -> None:
        self.step, self._slot, self._resources = step, slots[step.destination], resources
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
            result = self._resources.memory.empty(self._device, source.shape, dtype, self.name, request)
            assign(result, source, node=self.step.origin.name)
        arrays[self.step.destination] = result

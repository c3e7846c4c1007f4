"""Where a run's outputs go: into the caller's buffers, or into tensors on the device."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stolon.api.feeds import suggestion
from stolon.api.tensor import Tensor
from stolon.core.dtypes import BOX, Array
from stolon.core.errors import InputError
from stolon.core.ports import Port
from stolon.memory.arrays import copies, lease_of
from stolon.runtime.resources import Shared


def position_of(name: str, ports: Sequence[Port]) -> int:
    names = [port.name for port in ports]
    if name not in names:
        raise InputError(f"there is no output {name!r}{suggestion(name, names)}; the model gives {names}")
    return names.index(name)


class Destinations:
    def __init__(self, ports: Sequence[Port], out: Mapping[str, Any] | None, on_device: bool) -> None:
        if out is not None and not isinstance(out, Mapping):
            raise InputError(f"out is a dict from output names to buffers, not {type(out).__name__}")
        self._ports, self._out, self.on_device = ports, dict(out or {}), on_device
        self.tensors = [buffer for buffer in self._out.values() if isinstance(buffer, Tensor)]
        self._arrays: dict[int, Array] = {}
        for name, buffer in self._out.items():
            position = position_of(name, ports)
            port, array = ports[position], buffer._memory if isinstance(buffer, Tensor) else buffer
            if not isinstance(array, np.ndarray) or not array.flags.writeable or port.containers:
                raise InputError(f"out[{name!r}] must be a writable array or a Tensor, for a tensor output")
            if array.dtype != port.dtype:
                raise InputError(f"out[{name!r}] should be {port}, but is {array.dtype}")
            if any(np.shares_memory(array, other) for other in self._arrays.values()):
                raise InputError(f"out[{name!r}] overlaps another buffer")
            self._arrays[position] = array

    def direct(self, inputs: Sequence[Array]) -> dict[int, Array]:
        """The buffers that kernels can write. One that is also fed is filled afterwards, by a copy."""
        if any(feed.dtype == BOX for feed in inputs):  # a sequence may hold any of them
            return {}
        return {
            position: array
            for position, array in self._arrays.items()
            if array.flags.carray and not any(np.may_share_memory(array, feed) for feed in inputs)
        }

    def deliver(self, results: list[Any], shared: Shared) -> None:
        for position, array in self._arrays.items():
            if array.shape != results[position].shape:
                name, shape = self._ports[position].name, list(results[position].shape)
                raise InputError(f"out[{name!r}] should have the shape {shape}, but has {list(array.shape)}")
        for position, (port, result) in enumerate(zip(self._ports, results, strict=True)):
            if position in self._arrays:
                if not np.may_share_memory(result, self._arrays[position]):
                    np.copyto(self._arrays[position], result)
                results[position] = self._out[port.name]
            elif self.on_device and not port.containers and not result.dtype.hasobject:
                (pooled,) = (
                    [result] if lease_of(result) else copies(shared.pool, [result], f"output {port.name!r}")
                )
                results[position] = Tensor(pooled, shared.device)

"""Where a run's outputs go: into the caller's buffers, or into tensors on the device."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from stolon.backends.arrays import assign, copies, device_of, overlap
from stolon.backends.gpu.device import GpuArray
from stolon.core.dtypes import BOX, Array
from stolon.core.errors import InputError
from stolon.core.ports import Port
from stolon.memory.arrays import lease_of
from stolon.memory.pool import paged
from stolon.runtime.calls.feeds import suggestion
from stolon.runtime.calls.tensor import Tensor
from stolon.runtime.executor.resources import SharedResources

FEW = 8  # buffers. Comparing them in pairs then takes less time than finding their addresses


def position_of(name: str, ports: Sequence[Port]) -> int:
    names = [port.name for port in ports]
    if name not in names:
        raise InputError(f"there is no output {name!r}{suggestion(name, names)}; the model gives {names}")
    return names.index(name)


def positions_of(outputs: str | Sequence[str], ports: Sequence[Port]) -> list[int]:
    """In the graph's order."""
    return sorted({position_of(name, ports) for name in ([outputs] if isinstance(outputs, str) else outputs)})


class Destinations:
    def __init__(self, ports: Sequence[Port], out: Mapping[str, Any] | None, on_device: bool) -> None:
        if out is not None and not isinstance(out, Mapping):
            raise InputError(f"out is a dict from output names to buffers, not {type(out).__name__}")
        self._ports, self._out, self.on_device = ports, dict(out or {}), on_device
        self.tensors = [buffer for buffer in self._out.values() if isinstance(buffer, Tensor)]
        self._arrays: dict[int, Array] = {}
        positions = {port.name: position for position, port in reversed([*enumerate(ports)])}
        for name, buffer in self._out.items():
            position = positions[name] if name in positions else position_of(name, ports)
            port, array = ports[position], buffer._memory if isinstance(buffer, Tensor) else buffer
            is_writable = isinstance(array, GpuArray) or (
                isinstance(array, np.ndarray) and array.flags.writeable
            )
            if not is_writable or port.containers:
                raise InputError(f"out[{name!r}] must be a writable array or a Tensor, for a tensor output")
            if array.dtype != port.dtype:
                raise InputError(f"out[{name!r}] should be {port}, but is {array.dtype}")
            self._arrays[position] = array
        arrays = list(self._arrays.values())
        self._spans = _spans_of(arrays) if len(arrays) > FEW else None
        if not (self._spans and _are_apart(self._spans)):
            for index, name in enumerate(self._out):
                if any(_share_memory(arrays[index], other) for other in arrays[:index]):
                    raise InputError(f"out[{name!r}] overlaps another buffer")

    def direct(self, inputs: Sequence[Array]) -> dict[int, Array]:
        """The buffers that kernels can write. One that is also fed is filled afterwards, by a copy."""
        if any(feed.dtype == BOX for feed in inputs):  # a sequence may hold any of them
            return {}
        suspects = () if self._spans and _are_apart(self._spans + _spans_of(inputs)) else inputs
        return {
            position: array
            for position, array in self._arrays.items()
            if (isinstance(array, GpuArray) or array.flags.carray)
            and not any(overlap(array, feed) for feed in suspects)
        }

    def deliver(self, results: list[Any], shared: SharedResources) -> None:
        for position, array in self._arrays.items():
            if array.shape != results[position].shape:
                name, shape = self._ports[position].name, list(results[position].shape)
                raise InputError(f"out[{name!r}] should have the shape {shape}, but has {list(array.shape)}")
        for position, (port, result) in enumerate(zip(self._ports, results, strict=True)):
            if position in self._arrays:
                if not overlap(result, self._arrays[position]):
                    assign(self._arrays[position], result)
                results[position] = self._out[port.name]
            elif self.on_device and not port.containers and not result.dtype.hasobject:
                results[position] = Tensor(_pooled(result, f"output {port.name!r}", shared), shared.device)


def _pooled(result: Array, owner: str, shared: SharedResources) -> Array:
    if lease_of(result) and device_of(result) is shared.device:
        return result
    claim = shared.limit and shared.limit.budget.keep(paged(result.nbytes))
    pooled: Array = copies(shared.device, shared.pool_on(shared.device), [result], owner, claim=claim)[0]
    return pooled


def _spans_of(arrays: Sequence[Array]) -> list[tuple[int, int]]:
    filled = (array for array in arrays if array.size)
    return [(x.address, x.address + x.nbytes) if isinstance(x, GpuArray) else byte_bounds(x) for x in filled]


def _are_apart(spans: list[tuple[int, int]]) -> bool:
    return all(end <= start for (_, end), (start, _) in pairwise(sorted(spans)))


def _share_memory(a: Array, b: Array) -> bool:
    """Exactly, so that two strided arrays may interleave."""
    return overlap(a, b) and (isinstance(a, GpuArray) or np.shares_memory(a, b))

"""`IOBinding`."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from stolon.api.model import Model
from stolon.backends.cpu.device import Device
from stolon.backends.gpu.device import Gpu, GpuArray
from stolon.compat.ort.element_types import element_dtype
from stolon.compat.ort.values import OrtValue, checked_shape, device_at, moved, plain_feeds
from stolon.core.dtypes import Array
from stolon.core.errors import InputError
from stolon.core.memo import cached_property
from stolon.core.ports import Port
from stolon.memory.arrays import view
from stolon.program.program import CPU
from stolon.runtime.calls.destinations import Destinations, position_of
from stolon.runtime.calls.feeds import ports_for
from stolon.runtime.calls.tensor import Tensor
from stolon.runtime.executor.request import Stop


class _Session(Protocol):
    _sess: Model


class IOBinding:
    """Feeds and outputs that stay bound from run to run. Kernels read and write their memory itself."""

    def __init__(self, session: _Session) -> None:
        self._session = session
        self._inputs: dict[str, Any] = {}
        # In the order of binding. One that a run has yet to make has the device that it is wanted on.
        self._outputs: dict[str, tuple[OrtValue, Device | None]] = {}

    def __reduce__(self) -> tuple[Callable[..., "IOBinding"], tuple[_Session]]:
        """A copy has nothing bound, since an address may no longer be valid."""
        return type(self), (self._session,)

    @cached_property
    def _known(self) -> set[str]:
        signature = self._session._sess._signature
        return {port.name for port in (*signature.inputs, *signature.overridable)}

    @cached_property
    def _ports(self) -> dict[str, Port]:
        return {port.name: port for port in self._session._sess.outputs}

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        if name not in self._known:
            ports_for(self._session._sess._signature, [name])  # which says what the model takes
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, _checked(name, ortvalue)._content)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        self.bind_cpu_input(
            name, _memory_at(name, device_at(device_type, device_id), element_type, shape, buffer_ptr)
        )

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._bind_output(name, _checked(name, ortvalue), None if ortvalue.has_value() else device_at(CPU, 0))

    def bind_output(
        self,
        name: str,
        device_type: str = CPU,
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """With no `buffer_ptr` the next run makes the output, and later runs write into that."""
        home = device_at(device_type, device_id)
        if buffer_ptr is None:
            self._bind_output(name, OrtValue(None), home)
        elif shape is None:
            raise InputError(f"output {name!r} is bound to an address, so it needs a shape")
        else:
            self._bind_output(name, OrtValue(_memory_at(name, home, element_type, shape, buffer_ptr)), None)

    def get_outputs(self) -> list[OrtValue]:
        if not self._outputs:
            raise InputError("no output is bound")
        return [value for value, _ in self._outputs.values()]

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [np.array(x) if x.is_tensor() else x._content for x in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()

    def synchronize_inputs(self) -> None:
        """Waits for other libraries' work on the CUDA devices of the bound memory."""
        held = (*self._inputs.values(), *(value._content for value, _ in self._outputs.values()))
        for home in {x.device for x in held if isinstance(x, Tensor) and x.device.name.startswith("cuda")}:
            home.driver.synchronize()  # type: ignore[attr-defined]

    def synchronize_outputs(self) -> None:
        """A run returns only when its outputs are written."""

    def _bind_output(self, name: str, value: OrtValue, home: Device | None) -> None:
        if name not in self._ports:
            position_of(name, list(self._ports.values()))  # which says what the model gives
        self._outputs[name] = value, home

    def _run(self, stop: Stop) -> None:
        self.get_outputs()
        model = self._session._sess
        given = {name: value._content for name, (value, _) in self._outputs.items() if value.is_tensor()}
        wanted = {name: home for name, (value, home) in self._outputs.items() if not value.is_tensor()}
        on_device = any(isinstance(home, Gpu) for home in wanted.values())
        destinations = (
            Destinations(model._signature.outputs, given, on_device) if given or on_device else None
        )
        results = model._run_until(plain_feeds(self._inputs), None, stop, destinations)
        for name, home in wanted.items():
            content = moved(results[name], home) if home else results[name]
            self._outputs[name] = OrtValue(content, self._ports[name]), home


def _checked(name: str, value: OrtValue) -> OrtValue:
    if not isinstance(value, OrtValue):
        raise InputError(f"{name!r} should be bound to an OrtValue, not to a {type(value).__name__}")
    return value


def _memory_at(name: str, home: Device, element_type: Any, shape: Sequence[int], address: int) -> Any:
    """The caller keeps it alive."""
    dtype, sizes = element_dtype(element_type), checked_shape(shape)
    if not math.prod(sizes):  # PyTorch gives an empty tensor no address
        return np.empty(sizes, dtype)
    if not isinstance(address, int) or address <= 0:
        raise InputError(f"{name!r} cannot be bound to the address {address!r}")
    if isinstance(home, Gpu):
        return Tensor(GpuArray(home, None, address, dtype, sizes), home)
    return view(address, dtype, sizes)

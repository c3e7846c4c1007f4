"""Stolon's devices, as onnxruntime's execution providers."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

from stolon.backends.discovery import device
from stolon.core.errors import DeviceError, InputError
from stolon.loading.fallbacks import callers_level

Providers: TypeAlias = Sequence[str | tuple[str, Mapping[str, Any]]] | None
ProviderOptions: TypeAlias = Sequence[Mapping[str, Any]] | None

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
# Libraries pass this whole list as their preference. OpenCL may be a slow emulation, so it comes last.
_DEVICES = {CUDA: "cuda", CPU: "cpu", "OpenCLExecutionProvider": "opencl"}


class Provider(NamedTuple):
    name: str
    options: dict[str, str]

    @property
    def device(self) -> str:
        return "cpu" if self.name == CPU else f"{_DEVICES[self.name]}:{self.options.get('device_id', 0)}"


def get_available_providers() -> list[str]:
    return list(filter(_is_available, _DEVICES))


def get_device() -> str:
    return "GPU" if _is_available(CUDA) else "CPU"


def first_available(providers: Providers, provider_options: ProviderOptions) -> Provider:
    """As in onnxruntime, an absent one is passed over with a warning, and the CPU is the last resort."""
    asked = [(x, {}) if isinstance(x, str) else x for x in providers or ()]
    if isinstance(providers, str) or (asked and provider_options and len(provider_options) != len(asked)):
        raise InputError("providers is a list, and provider_options has one dict for each of them")
    for index, (name, own) in enumerate(asked):
        if _is_available(name):
            options = provider_options[index] if provider_options else own
            return Provider(name, {str(key): str(value) for key, value in options.items()})
        warnings.warn(f"the provider {name!r} is not available", stacklevel=callers_level())
    return Provider(CPU, {})


def _is_available(name: str) -> bool:
    with suppress(DeviceError):
        return name in _DEVICES and bool(device(_DEVICES[name]))
    return False

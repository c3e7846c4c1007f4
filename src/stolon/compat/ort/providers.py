"""Stolon's devices, as onnxruntime's execution providers."""

import subprocess
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple, TypeAlias

from stolon.backends.discovery import device
from stolon.core.errors import DeviceError, InputError
from stolon.loading.fallbacks import callers_level
from stolon.system import forks
from stolon.system.processes import Child

Providers: TypeAlias = Sequence[str | tuple[str, Mapping[str, Any]]] | None
ProviderOptions: TypeAlias = Sequence[Mapping[str, Any]] | None

CPU, CUDA, OPENCL = "CPUExecutionProvider", "CUDAExecutionProvider", "OpenCLExecutionProvider"
# Libraries pass this whole list as their preference. OpenCL may be a slow emulation, so it comes last.
_DEVICES = {CUDA: "cuda", CPU: "cpu", OPENCL: "opencl"}
_PACKAGES = {"cuda": "cuda", "opencl": "pyopencl"}


class Provider(NamedTuple):
    name: str
    options: dict[str, str]

    @property
    def device(self) -> str:
        return "cpu" if self.name == CPU else f"{_DEVICES[self.name]}:{self.options.get('device_id', 0)}"


def get_all_providers() -> list[str]:
    """With the CPU last, as in onnxruntime."""
    return [CUDA, OPENCL, CPU]


def get_available_providers() -> list[str]:
    return [name for name, kind in _DEVICES.items() if name == CPU or kind in _kinds_of_gpu()]


def get_device() -> str:
    return "GPU" if "cuda" in _kinds_of_gpu() else "CPU"


def first_available(providers: Providers, provider_options: ProviderOptions) -> Provider:
    """As in onnxruntime, an absent one is passed over with a warning, and the CPU is the last resort."""
    for name, options in _paired(providers, provider_options):
        with suppress(DeviceError):
            if name in _DEVICES and device(_DEVICES[name]):
                return Provider(name, {str(key): str(value) for key, value in options.items()})
        warnings.warn(f"the provider {name!r} is not available", stacklevel=callers_level())
    return Provider(CPU, {})


def _paired(providers: Providers, provider_options: ProviderOptions) -> list[tuple[str, Mapping[str, Any]]]:
    with suppress(TypeError, ValueError):
        given: Any = (
            zip(providers, provider_options, strict=True) if providers and provider_options else providers
        )
        pairs: list[Any] = [(x, {}) if isinstance(x, str) else x for x in given or ()]
        if not isinstance(providers, str) and all(
            isinstance(x, str) and isinstance(y, Mapping) for x, y in pairs
        ):
            return pairs
    raise InputError(
        "providers is a list of names or of pairs (name, dict), and provider_options a dict for each name"
    )


@cache
def _kinds_of_gpu() -> list[str]:
    """Another process looks, since a driver that has started here is of no use to a forked child."""
    if not (kinds := [kind for kind, package in _PACKAGES.items() if find_spec(package)]):
        return []
    with forks.excluded():
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        child = Child("stolon.compat.ort.probe", *kinds, environment={}, **streams)
    try:
        assert child.stdout
        with child.stdout as output:
            return output.read().decode(errors="replace").split()
    finally:
        child.kill()

"""Finding devices, and the options of `load` that name them."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib import import_module
from typing import TypeAlias

from stolon.backends.cpu.device import Device, cpu
from stolon.backends.gpu.abi import PRECISIONS
from stolon.backends.gpu.device import Gpu
from stolon.backends.gpu.driver import Driver
from stolon.backends.gpu.target import Placement
from stolon.core.errors import DeviceError, InputError
from stolon.program.program import CPU
from stolon.system import forks
from stolon.system.extras import pip_install

DeviceLike: TypeAlias = str | Device

GPU_KINDS = {"cuda": ("CUDA", "cuda-bindings"), "opencl": ("OpenCL", "pyopencl")}  # and their packages
_DISCOVERY = threading.Lock()  # or two threads might each make a device of their own


def devices() -> list[Device]:
    found = [cpu()]
    for kind in GPU_KINDS:
        with suppress(DeviceError):
            found += gpus(kind)
    return found


def gpus(kind: str) -> list[Gpu]:
    """Raises a `DeviceError` that says why, if there is none."""
    with forks.excluded(), _DISCOVERY:
        return _discover(kind)


@cache
def _discover(kind: str) -> list[Gpu]:
    return [Gpu(driver) for driver in drivers(kind)]


def drivers(kind: str) -> Sequence[Driver]:
    try:
        found: Sequence[Driver] = import_module(f"stolon.backends.{kind}.devices").find_devices()
    except ImportError as error:
        name, package = GPU_KINDS[kind]
        raise DeviceError(f"{name} needs {package} ({error}): {pip_install(f'stolon[{kind}]')}") from error
    return found


def device(name: DeviceLike = "cpu") -> Device:
    if isinstance(name, Device):
        return name
    if name == CPU:
        return cpu()
    kind, colon, number = name.partition(":") if isinstance(name, str) else ("", "", "")
    if kind not in GPU_KINDS or (colon and not number.isdecimal()):
        raise DeviceError(f"there is no device {name!r}; a name is 'cpu', 'opencl[:N]' or 'cuda[:N]'")
    if (index := int(number or 0)) >= len(found := gpus(kind)):
        raise DeviceError(f"there is no device {name!r}; there are only {', '.join(map(str, found))}")
    return found[index]


def placed(main: Device, overrides: Mapping[str, DeviceLike] | None, precision: str) -> Placement:
    """The options of `load` as the compiler takes them."""
    check_placing(overrides, precision)
    chosen = {glob: device(name) for glob, name in (overrides or {}).items()}
    targets = {x.name: x.driver.target for x in (main, *chosen.values()) if isinstance(x, Gpu)}
    return Placement(
        main.name,
        tuple((glob, x.name) for glob, x in chosen.items()),
        tuple(
            (name, replace(x, precision=precision if x.has_blas else "exact"))
            for name, x in sorted(targets.items())
        ),
    )


def check_placing(overrides: Mapping[str, DeviceLike] | None, precision: str) -> None:
    if precision not in PRECISIONS:
        raise InputError(f"precision must be 'exact', 'bf16' or 'tf32', not {precision!r}")
    has_globs = isinstance(overrides, Mapping) and all(isinstance(glob, str) for glob in overrides)
    if overrides is not None and not has_globs:
        raise InputError(f"placement is a dict from globs over node names to devices, not {overrides!r}")

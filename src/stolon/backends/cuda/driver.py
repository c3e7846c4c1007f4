"""Finds the CUDA devices."""

from stolon.backends.gpu.driver import Driver
from stolon.core.errors import DeviceError
from stolon.core.extras import pip_install


def drivers() -> list[Driver]:
    """In CUDA's order."""
    try:
        from stolon.backends.cuda.devices import find_devices
    except ImportError as error:
        raise DeviceError(f"CUDA needs cuda-bindings ({error}): {pip_install('stolon[cuda]')}") from error
    return list(find_devices())

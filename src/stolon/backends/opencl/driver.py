"""Finds the OpenCL devices."""

from stolon.backends.gpu.driver import Driver
from stolon.core.errors import DeviceError
from stolon.core.extras import pip_install


def drivers() -> list[Driver]:
    """Every device of every platform, GPUs first."""
    try:
        from stolon.backends.opencl.devices import find_devices
    except ImportError as error:
        raise DeviceError(f"OpenCL needs pyopencl ({error}): {pip_install('stolon[opencl]')}") from error
    return list(find_devices())

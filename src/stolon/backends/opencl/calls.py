"""What surrounds every call into OpenCL."""

import os
from types import TracebackType

import pyopencl as cl

from stolon.core.errors import DeviceError


class Calls:
    """Within `with`, a failure is a `DeviceError`. It may be entered by several threads at once."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._process = os.getpid()

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self._process

    def __enter__(self) -> None:
        if self.is_forked:  # the driver's threads stayed with the parent, so a call might never return
            raise DeviceError(
                f"{self._device} cannot be used in a process that was forked after OpenCL had started. "
                "Start processes with multiprocessing's 'spawn' method"
            )

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if isinstance(error, cl.Error):
            raise DeviceError(f"{self._device}: {error}") from error
        if isinstance(error, OSError):
            raise DeviceError(
                f"pyopencl cannot use its cache ({error}): point XDG_CACHE_HOME at a writable folder, "
                "or set PYOPENCL_NO_CACHE=1"
            ) from error

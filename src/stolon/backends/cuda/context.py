"""Calls into NVIDIA's driver, and a device's primary context, which other libraries in the process share."""

import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from cuda.bindings import driver as cu

from stolon.core.errors import DeviceError
from stolon.system.finalisers import finalise

SUCCESS = cu.CUresult.CUDA_SUCCESS


class CudaError(DeviceError):
    status: Any = None


def call(function: Callable[..., Any], *arguments: object) -> Any:
    """The result, or a list if there is none or several. The driver returns a status before them."""
    status, *results = function(*arguments)
    if status != SUCCESS:
        known, text = cu.cuGetErrorString(status)
        reason = f": {text.decode()}" if known == SUCCESS else ""
        error = CudaError(f"{function.__name__} failed with {status.name}{reason}")
        error.status = status
        raise error
    return results[0] if len(results) == 1 else results


class CudaContext:
    """Current within `with`, on any thread. Afterwards the thread has the context that it had before."""

    def __init__(self, name: str, device: Any) -> None:
        self._name = name
        self._device = device
        self._process = os.getpid()
        self._handle: Any = None
        self._releases: deque[Callable[[], object]] = deque()
        self._releasing = threading.Lock()

    def __enter__(self) -> None:
        if os.getpid() != self._process:
            raise DeviceError(
                f"{self._name} cannot be used in a process that was forked after CUDA had started. "
                "Start processes with multiprocessing's 'spawn' method"
            )
        if self._handle is None:  # a context takes time and memory, so a device that is only listed gets none
            self._handle = call(cu.cuDevicePrimaryCtxRetain, self._device)
        call(cu.cuCtxPushCurrent, self._handle)

    def __exit__(self, *_: object) -> None:
        call(cu.cuCtxPopCurrent)

    def release(self, destroy: Callable[[], object]) -> None:
        """Calls `destroy`, now or soon. Releases keep their order, and a finaliser may ask for one."""
        self._releases.append(destroy)
        self._release_pending()

    def release_with(self, owner: object, destroy: Callable[[], object]) -> None:
        finalise(owner, self.release, destroy, at_exit=False)

    def _release_pending(self) -> None:
        while self._releases and self._releasing.acquire(blocking=False):
            try:
                # It fails in a forked child, or once the context is lost, which any other call will report.
                with suppress(DeviceError, IndexError):
                    destroy = self._releases.popleft()
                    with self:
                        destroy()
            finally:
                self._releasing.release()

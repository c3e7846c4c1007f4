"""Calls into NVIDIA's driver, which returns a status before its results."""

from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cu

from stolon.core.errors import DeviceError

SUCCESS = cu.CUresult.CUDA_SUCCESS


class CudaError(DeviceError):
    status: Any = None


def call(function: Callable[..., Any], *arguments: object) -> Any:
    """The function's result, or a list if it has none or several."""
    status, *results = function(*arguments)
    if status != SUCCESS:
        known, text = cu.cuGetErrorString(status)
        reason = f": {text.decode()}" if known == SUCCESS else ""
        error = CudaError(f"{function.__name__} failed with {status.name}{reason}")
        error.status = status
        raise error
    return results[0] if len(results) == 1 else results

"""Stolon compiles ONNX models to native code and runs them."""

from stolon.api.devices import device, devices, profile
from stolon.api.model import Model
from stolon.api.runtime import Runtime, load
from stolon.api.summary import Summary
from stolon.api.tensor import Tensor, tensor
from stolon.core.errors import DeviceError, InputError, MemoryLimitError, ModelError, StolonError, Timeout

__all__ = [
    "DeviceError",
    "InputError",
    "MemoryLimitError",
    "Model",
    "ModelError",
    "Runtime",
    "StolonError",
    "Summary",
    "Tensor",
    "Timeout",
    "device",
    "devices",
    "load",
    "profile",
    "tensor",
]

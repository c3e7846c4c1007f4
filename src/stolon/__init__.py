"""Stolon compiles ONNX models to native code and runs them."""

from stolon.api.loading import load
from stolon.api.model import Model
from stolon.api.summary import Summary
from stolon.core.errors import DeviceError, InputError, ModelError, StolonError, Timeout

__all__ = ["DeviceError", "InputError", "Model", "ModelError", "StolonError", "Summary", "Timeout", "load"]

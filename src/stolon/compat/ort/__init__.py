"""The part of `onnxruntime` that libraries use, on Stolon."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType

from stolon.compat.ort.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from stolon.compat.ort.providers import get_available_providers, get_device
from stolon.compat.ort.session import InferenceSession, NodeArg
from stolon.core.errors import DeviceError, InputError, ModelError, StolonError
from stolon.core.ports import Metadata as ModelMetadata

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "get_available_providers",
    "get_device",
    "install",
    "set_default_logger_severity",
]

__version__ = "1.32.0"  # of the interface that this follows, since libraries compare it

# What libraries catch, by onnxruntime's names.
_ERRORS = {
    "Fail": StolonError,
    "RuntimeException": StolonError,
    "InvalidArgument": InputError,
    "InvalidGraph": ModelError,
    "InvalidProtobuf": ModelError,
    "NoSuchFile": ModelError,
    "NotImplemented": ModelError,
    "EPFail": DeviceError,
}


def disable_telemetry_events() -> None:
    """Stolon sends none."""


def set_default_logger_severity(severity: int) -> None:
    """Stolon keeps no log."""


def install() -> None:
    """Makes `import onnxruntime` give this module from now on. Call it before importing the library."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "onnxruntime"]:
        del sys.modules[name]
    sys.modules["onnxruntime"] = sys.modules[__name__]
    public = {name: globals()[name] for name in __all__}
    _add_module("onnxruntime.capi")
    for name in ("onnxruntime_inference_collection", "onnxruntime_pybind11_state", "_pybind_state"):
        vars(_add_module(f"onnxruntime.capi.{name}")).update(public | _ERRORS)


def _add_module(name: str) -> ModuleType:
    parent, _, child = name.rpartition(".")
    module = sys.modules[name] = module_from_spec(ModuleSpec(name, loader=None, is_package=True))
    setattr(sys.modules[parent], child, module)
    return module

"""The part of `onnxruntime` that libraries use, on Stolon."""

from stolon.compat.ort.binding import IOBinding
from stolon.compat.ort.installing import replace_onnxruntime
from stolon.compat.ort.node_args import NodeArg
from stolon.compat.ort.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from stolon.compat.ort.providers import get_all_providers, get_available_providers, get_device
from stolon.compat.ort.session import InferenceSession, set_seed
from stolon.compat.ort.values import OrtValue
from stolon.core.ports import Metadata as ModelMetadata

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "__version__",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "install",
    "preload_dlls",
    "set_default_logger_callback",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]

__version__ = "1.32.0"  # of the interface that this follows, since libraries compare it. `site/` has it too


def get_version_string() -> str:
    return __version__


def get_build_info() -> str:
    return f"Build Info: Stolon, with the interface of onnxruntime {__version__}"


def disable_telemetry_events() -> None:
    """Stolon sends none."""


def set_default_logger_severity(severity: int) -> None:
    """Stolon keeps no log."""


def set_default_logger_callback(callback: object, severity: int = 2) -> None:
    """Stolon keeps no log, so it is never called."""


enable_telemetry_events, set_default_logger_verbosity = disable_telemetry_events, set_default_logger_severity


def preload_dlls(
    cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None
) -> None:
    """Stolon finds NVIDIA's libraries by itself, when a session first needs them."""


def install() -> None:
    """Makes `import onnxruntime` give this module's names. Call it before importing the library."""
    replace_onnxruntime({name: globals()[name] for name in __all__})

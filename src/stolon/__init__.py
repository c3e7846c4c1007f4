"""Stolon compiles ONNX models to native code and runs them."""

import importlib
from typing import TYPE_CHECKING, Any

from stolon.api.load import load
from stolon.api.model import Model
from stolon.api.runtime import Runtime
from stolon.backends.discovery import device, devices
from stolon.core.errors import (
    DeviceError,
    InputError,
    MemoryLimitError,
    ModelError,
    StolonError,
    Timeout,
    WorkerError,
)
from stolon.runtime.calls.profiles import profile
from stolon.runtime.calls.summary import Summary
from stolon.runtime.calls.tensor import Tensor, tensor
from stolon.system import forks as _forks

if TYPE_CHECKING:
    from stolon.generate.generation import Reply
    from stolon.generate.language_model import LanguageModel
    from stolon.train.callbacks import Callback, Checkpoint
    from stolon.train.losses.named import CrossEntropy
    from stolon.train.model.adapters import LoRA
    from stolon.train.optimizers import SGD, Adam, AdamW
    from stolon.train.tensorboard import TensorBoard
    from stolon.train.trainer import Trainer

# Training needs `onnx` and generating needs `tokenizers`, which a warm start does without.
_LAZY = {
    **dict.fromkeys(("Callback", "Checkpoint"), "train.callbacks"),
    **dict.fromkeys(("SGD", "Adam", "AdamW"), "train.optimizers"),
    "CrossEntropy": "train.losses.named",
    "LoRA": "train.model.adapters",
    "TensorBoard": "train.tensorboard",
    "Trainer": "train.trainer",
    "LanguageModel": "generate.language_model",
    "Reply": "generate.generation",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("stolon")
    if name not in _LAZY:
        raise AttributeError(f"module 'stolon' has no attribute {name!r}")
    with _forks.excluded():
        return getattr(importlib.import_module(f"stolon.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return __all__


__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "Callback",
    "Checkpoint",
    "CrossEntropy",
    "DeviceError",
    "InputError",
    "LanguageModel",
    "LoRA",
    "MemoryLimitError",
    "Model",
    "ModelError",
    "Reply",
    "Runtime",
    "StolonError",
    "Summary",
    "Tensor",
    "TensorBoard",
    "Timeout",
    "Trainer",
    "WorkerError",
    "device",
    "devices",
    "load",
    "profile",
    "tensor",
]

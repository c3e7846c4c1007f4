"""`onnxruntime.backend`."""

from stolon.compat.backend import is_compatible, prepare, run_model, supports_device

__all__ = ["is_compatible", "prepare", "run", "supports_device"]

run = run_model

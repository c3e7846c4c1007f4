"""What `load(fallback=...)` means."""

import warnings
from collections.abc import Iterable
from inspect import stack
from pathlib import Path

from stolon.core.errors import ModelError


class FallbackPolicy:
    """Refuses the operators that need ONNX's reference evaluator, or warns once of each."""

    def __init__(self, allowed: bool) -> None:
        self._allowed = allowed
        self._reported: set[str] = set()

    def review(self, operators: Iterable[str]) -> None:
        new = sorted(set(operators) - self._reported)
        if not new:
            return
        need = f"the model needs ONNX's reference evaluator for {', '.join(new)}"
        if not self._allowed:
            raise ModelError(f"{need}, and fallback=False forbids that")
        self._reported.update(new)
        warnings.warn(f"{need}, which is slow", UserWarning, stacklevel=callers_level())


def callers_level() -> int:
    """A variant may be loaded by `load` or by a run, so the user's frame is at no fixed depth."""
    package = Path(__file__).parents[1]
    outside = (not Path(frame.filename).is_relative_to(package) for frame in stack(0))
    return next((level for level, found in enumerate(outside) if found), 1)

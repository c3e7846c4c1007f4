"""What `fit` calls between steps."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from stolon.core.errors import InputError
from stolon.train.checks import check_whole

if TYPE_CHECKING:
    from stolon.train.trainer import Trainer


class Callback:
    """Override any of these. Another object with some of them does too, and a function is an `on_steps`."""

    _writes_files: ClassVar[bool] = False  # and so is left to rank 0

    def on_start(self, trainer: "Trainer") -> None:
        """Before the first step, and after any checkpoint was restored."""

    def on_steps(self, trainer: "Trainer", losses: Sequence[float]) -> bool | None:
        """With the losses since the last call. Returning True ends the training."""

    def on_end(self, trainer: "Trainer") -> None:
        """After the last step, unless an error ended the training."""


HOOKS = ("on_start", "on_steps", "on_end")


def hooks_of(callbacks: Sequence[object], rank: int = 0) -> dict[str, list[Callable[..., Any]]]:
    hooks: dict[str, list[Callable[..., Any]]] = {name: [] for name in HOOKS}
    for callback in callbacks if isinstance(callbacks, list | tuple) else [callbacks]:
        found = {name: getattr(callback, name) for name in HOOKS if hasattr(callback, name)}
        if isinstance(callback, type) or not (found or callable(callback)):
            raise InputError(
                f"a callback is a function or an object with any of {', '.join(HOOKS)}, not {callback!r}"
            )
        if rank and isinstance(callback, Callback) and callback._writes_files:
            continue
        for name, hook in (found or {"on_steps": callback}).items():
            hooks[name].append(hook)
    return hooks


def is_true(result: Any) -> bool:
    """Python's, or an array's or tensor's only element. A count that a function happens to return is not."""
    if hasattr(result, "item") and math.prod(getattr(result, "shape", ())) == 1:
        result = result.item()
    return result is True


class Cadence:
    """Every so many steps. Callbacks may not come after each, so it looks for a multiple that was crossed."""

    def __init__(self, name: str, every: int) -> None:
        self.every, self._seen = check_whole(name, every, 1), 0

    def start(self, steps: int) -> None:
        self._seen = steps

    def is_due(self, steps: int) -> bool:
        before, self._seen = self._seen, steps
        return steps // self.every > before // self.every

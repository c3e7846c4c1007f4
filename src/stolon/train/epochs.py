"""The parts of `fit`: the order in which it reads its data, the hooks that it calls, and its progress bar."""

import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from enum import Enum, auto
from itertools import chain, islice
from typing import Any

from stolon.core.errors import InputError

HOOKS = ("on_start", "on_steps", "on_validation", "on_end")


class BatchMarker(Enum):
    """What takes the place of a batch."""

    SKIPPED = auto()  # on a resume. Were they dropped, all together would have to come within one timeout
    END_OF_EPOCH = auto()


def check_batches(batches: object, epochs: int, name: str = "batches") -> None:
    if not (isinstance(batches, Iterable) or hasattr(batches, "__getitem__")) or isinstance(batches, dict):
        raise InputError(f"{name} must be an iterable of feeds, not {type(batches).__name__}")
    if epochs > 1 and isinstance(batches, Iterator):
        raise InputError(
            f"{epochs} epochs need {name} that can be read again, such as a list or a DataLoader; "
            f"a {type(batches).__name__} is used up by the first"
        )


def skipping(batches: Iterator[Any], count: int, *, counts_ends: bool) -> Iterator[Any]:
    """Skipped batches are still drawn, so that a source which shuffles goes through the same orders."""
    counted = (x for x in batches if counts_ends or x is not BatchMarker.END_OF_EPOCH)
    return chain((BatchMarker.SKIPPED for _ in islice(counted, count)), batches)


def over_epochs(batches: Iterable[Any], epochs: int) -> Iterator[Any]:
    had_any = False
    for epoch in range(epochs):
        has_any = False
        for batch in batches:
            has_any = True
            yield batch
        if had_any and not has_any:
            raise InputError(f"the batches were used up: epoch {epoch + 1} has none")
        had_any = has_any
        yield BatchMarker.END_OF_EPOCH


def length_of(batches: object) -> float:
    """Infinite if it is not known."""
    try:
        return len(batches) if isinstance(batches, Sized) else math.inf
    except TypeError:  # a DataLoader over a stream
        return math.inf


def hooks_of(callbacks: Sequence[object], rank: int) -> dict[str, list[Callable[..., Any]]]:
    hooks: dict[str, list[Callable[..., Any]]] = {name: [] for name in HOOKS}
    for callback in callbacks if isinstance(callbacks, list | tuple) else [callbacks]:
        found = {name: getattr(callback, name) for name in HOOKS if hasattr(callback, name)}
        if isinstance(callback, type) or not (found or callable(callback)):
            raise InputError(
                f"a callback is a function or an object with any of {', '.join(HOOKS)}, not {callback!r}"
            )
        if rank and getattr(callback, "_writes_files", False):
            continue
        for name, hook in (found or {"on_steps": callback}).items():
            hooks[name].append(hook)
    return hooks


def is_true(result: Any) -> bool:
    """Python's, or an array's or tensor's only element. A count that a function happens to return is not."""
    if hasattr(result, "item") and math.prod(getattr(result, "shape", ())) == 1:
        result = result.item()
    return result is True


@contextmanager
def progress_bar(
    steps: float, done: int, shown: bool, ranks: int
) -> Iterator[Callable[[float | Mapping[str, float]], None]]:
    """Yields a function that takes each step's loss, and each validation's scores."""
    if not (shown and sys.stderr):
        yield lambda loss: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    total = steps if math.isfinite(steps) else None
    loss = TextColumn("loss {task.fields[loss]:.4g}{task.fields[scores]}")
    remaining = TimeRemainingColumn(elapsed_when_finished=True)
    bars = [BarColumn()] * (ranks == 1)  # MPICH's gforker closes a stream at the first byte that is not ASCII
    columns = TextColumn("step"), MofNCompleteColumn(), *bars, loss, remaining
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=4, redirect_stdout=False) as bar:
        task = bar.add_task("", total=total, completed=done, loss=float("nan"), scores="")

        def show(latest: float | Mapping[str, float]) -> None:
            if isinstance(latest, Mapping):
                bar.update(task, scores=f", validation {described(latest)}")
            else:
                bar.update(task, advance=1, loss=latest)

        yield show


def described(scores: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {figure:.4g}" for name, figure in scores.items())

"""Runs over a stream of batches."""

from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeVar

from stolon.core.errors import StolonError
from stolon.runtime.calls.data_queue import DataQueue, Prepare
from stolon.runtime.calls.tracebacks import drop_frames
from stolon.runtime.executor.resources import ModelResources

_Slot = TypeVar("_Slot")
_Result = TypeVar("_Result")


def queued(
    batches: Iterable[Any],
    prepare: Prepare[_Slot],
    run: Callable[[_Slot], _Result],
    resources: ModelResources,
    prefetch: int,
    timeout: float | None,
) -> Generator[_Result, None, None]:
    def run_next(queue: DataQueue[_Slot]) -> _Result | None:
        try:
            return None if (slot := queue.get(timeout)) is None else run(slot)
        except StolonError as error:
            if error is not queue.failure:
                resources.explain(error, {"queue": queue.history()})
                drop_frames(error)
            raise
        except KeyboardInterrupt as error:
            drop_frames(error)
            raise
        finally:
            slot = None  # or an error's traceback would keep it

    return DataQueue(batches, prepare, prefetch, resources.name).consume(run_next)

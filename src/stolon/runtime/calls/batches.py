"""Runs over a stream of batches."""

import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from stolon.core.errors import StolonError
from stolon.runtime.calls.data_queue import DataQueue, Prepare
from stolon.runtime.calls.feeds import Fed
from stolon.runtime.calls.runner import Runner, drop_frames
from stolon.runtime.executor.request import PLAIN, never
from stolon.runtime.executor.resources import ModelResources
from stolon.runtime.executor.variants import Variants

_Slot = TypeVar("_Slot")
_Result = TypeVar("_Result")


def run_batches(
    runner: Runner,
    variants: Callable[[], Variants],
    batches: Iterable[Mapping[str, Any]],
    prefetch: int,
    timeout: float | None,
) -> Iterator[dict[str, Any]]:
    resources, identity = runner.resources, object()

    def prepare(feeds: Mapping[str, Any]) -> tuple[int, Callable[[], Fed]]:
        arrays, overridden = fed = runner.feeder.check(feeds)
        claim = runner.make_room(variants(), fed, arrays, never, identity)
        return sum(array.nbytes for array in arrays), lambda: (
            runner.upload(variants(), dict(enumerate(arrays)), claim),
            overridden,
        )

    def run(fed: Fed) -> dict[str, Any]:
        # Only now, since a batch that was fetched ahead may never run.
        return runner.run(variants(), runner.feeder.count(fed), None, PLAIN, None)

    return queued(batches, prepare, run, resources, prefetch, timeout)


def queued(
    batches: Iterable[Any],
    prepare: Prepare[_Slot],
    run: Callable[[_Slot], _Result],
    resources: ModelResources,
    prefetch: int,
    timeout: float | None,
) -> Generator[_Result, None, None]:
    def run_next(queue: DataQueue[_Slot]) -> _Result | None:
        start, depth = time.monotonic_ns(), len(queue)
        try:
            if (slot := queue.get(timeout)) is None:
                return None
            if trace := resources.shared.host.trace:
                trace.span("wait", "wait for data", start, depth=depth, model=resources.name)
            return run(slot)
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

    return DataQueue(batches, prepare, prefetch).consume(run_next)

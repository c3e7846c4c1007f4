"""Runs over a stream of batches."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any

from stolon.api.feeds import Fed
from stolon.api.runner import Runner
from stolon.core.errors import StolonError
from stolon.runtime.data_queue import DataQueue
from stolon.runtime.request import PLAIN, never
from stolon.runtime.variants import Variants


def run_batches(
    runner: Runner,
    variants: Callable[[], Variants],
    batches: Iterable[Mapping[str, Any]],
    prefetch: int,
    timeout: float | None,
) -> Iterator[dict[str, Any]]:
    resources, identity = runner.resources, object()

    def prepare(feeds: Mapping[str, Any]) -> tuple[int, Callable[[], Fed]]:
        arrays, overridden = fed = runner.feeder.take(feeds)
        claim = runner.make_room(variants(), fed, arrays, never, identity)
        return sum(array.nbytes for array in arrays), lambda: (runner.upload(arrays, claim), overridden)

    def run_next(queue: DataQueue[Fed]) -> dict[str, Any] | None:
        start, depth = time.monotonic_ns(), len(queue)
        try:
            if (fed := queue.get(timeout)) is None:
                return None
            if trace := resources.shared.device.trace:
                trace.span("wait", "wait for data", start, depth=depth, model=resources.name)
            return runner.run(variants(), fed, None, PLAIN, None)
        except StolonError as error:
            if error is not queue.failure:
                resources.explain(error, {"queue": queue.history()})
            raise
        finally:
            fed = None  # or an error's traceback would keep the slot

    with closing(DataQueue(batches, prepare, prefetch)) as queue:
        while (results := run_next(queue)) is not None:
            yield results

"""The short way through a program that is one segment, as most are: make the results, and launch."""

from collections.abc import Callable, Sequence
from itertools import starmap
from operator import itemgetter

import numpy as np

from stolon.core.dims import evaluate_shapes
from stolon.core.dtypes import Array
from stolon.core.errors import StolonError
from stolon.core.guards import Bindings
from stolon.program.program import Operand
from stolon.runtime.executor.linked_segment import Arrays
from stolon.runtime.executor.request import Prepared, Request
from stolon.runtime.executor.segment_actor import SegmentActor


class Direct:
    """For one set of sizes. The segment creates all `outputs`. Whatever is unusual goes to `scheduled`."""

    def __init__(
        self,
        actor: SegmentActor,
        outputs: Sequence[Operand],
        bindings: Bindings,
        scheduled: Prepared,
        explain: Callable[[StolonError, list[str]], None],
    ) -> None:
        self._bindings, self._scheduled, self._explain = bindings, scheduled, explain
        self._segment, self._resources = actor.segment, actor.resources
        self._sized = actor.sized(bindings)
        created = (actor.outputs[slot] - len(outputs) for slot in actor.step.creates)  # counted from the end
        self._operands = _picker([*actor.step.reads, *created])
        shapes = evaluate_shapes([output.shape for output in outputs], bindings)
        self._types = [(shape, actor.slots[x.slot].dtype) for shape, x in zip(shapes, outputs, strict=True)]

    def run(self, inputs: Sequence[Array], request: Request) -> list[Array]:
        if request.on_device:
            return self._scheduled(inputs, request)
        try:
            results = self._given_or_new(request) if request.out else [*starmap(np.empty, self._types)]
        except (MemoryError, ValueError):  # the long way names the result that is too large
            return self._scheduled(inputs, request)
        arrays = self._operands([*inputs, *results])
        try:
            self._resources.memory.launch(self._segment, self._sized, arrays, self._bindings, request)
        except StolonError as error:
            self._explain(error, [f"{self._segment.name}: failed"])
            raise
        return results

    def _given_or_new(self, request: Request) -> list[Array]:
        return [
            given
            if isinstance(given := request.out.get(position), np.ndarray) and given.shape == shape
            else np.empty(shape, dtype)
            for position, (shape, dtype) in enumerate(self._types)
        ]


def _picker(positions: Sequence[int]) -> Callable[[Sequence[Array]], Arrays]:
    """`itemgetter` is quickest, but gives a tuple only for several positions."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return lambda arrays: tuple(arrays[position] for position in positions)

"""The arithmetic on whole buffers that follows a backward pass."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import count

import numpy as np

from stolon.core.dtypes import F64, Array
from stolon.core.ports import Port
from stolon.frontend.tracing import Traceable
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.loading.functions import CompiledFunction
from stolon.runtime.executor.resources import SharedResources
from stolon.train.optimizers import Optimizer, OptimizerState
from stolon.train.state import ACCUMULATED, GRADIENTS, ROW, SUMS, WEIGHTS

SCALARS = "the scalars"  # the gradients' scale, and then those that the optimizer asks for


class Updates:
    """Small functions that change `buffers` in place, so they fit wherever a backward pass does."""

    def __init__(
        self, groups: Iterable[tuple[Optimizer, slice]], buffers: Mapping[str, Array], shared: SharedResources
    ) -> None:
        """Each optimizer has a span of the buffers' elements."""
        self._gradients = buffers[GRADIENTS]
        self.groups = [GroupUpdate(optimizer, span, buffers, shared) for optimizer, span in groups]
        bound = partial(_bound, buffers, shared)
        self._sum_squares = bound("the norm", lambda g, _: [ops.reduce(g * g, "add", [1])], [GRADIENTS], SUMS)
        if ACCUMULATED in buffers:
            self.accumulate = bound("the sum", lambda g, total: [total + g], [GRADIENTS], ACCUMULATED)
            self.add_accumulated = bound("the sum", lambda total, g: [g + total], [ACCUMULATED], GRADIENTS)

    def norm(self) -> float:
        """Of the gradients. Not finite only if an element is not."""
        squared = float(np.asarray(self._sum_squares()[0]).sum(dtype=F64))
        if squared == math.inf:  # perhaps only a square overflowed
            return math.hypot(*(math.hypot(*row.tolist()) for row in np.asarray(self._gradients)))
        return math.sqrt(squared)


class GroupUpdate:
    def __init__(
        self, optimizer: Optimizer, span: slice, buffers: Mapping[str, Array], shared: SharedResources
    ) -> None:
        self._optimizer, (states, self._coefficients) = optimizer, optimizer.needs()
        self._scalars = np.zeros(1 + len(self._coefficients), buffers[GRADIENTS].dtype)
        shape = (span.stop - span.start) // ROW, ROW
        own = {name: buffers[name].reshape(-1)[span].reshape(shape) for name in (GRADIENTS, WEIGHTS, *states)}
        updated, arrays = partial(_updated, optimizer, states), own | {SCALARS: self._scalars}
        self.update = _bound(arrays, shared, "the update", updated, [SCALARS, GRADIENTS], WEIGHTS, *states)

    def prepare(self, updates: int, scale: float) -> None:
        """For the update that follows that many others, on gradients that are multiplied by `scale`."""
        rate = self._optimizer.learning_rate(updates)
        numbers = [x(updates, rate) if callable(x) else x for x in self._coefficients]
        self._scalars[:] = -scale if self._optimizer.maximize else scale, *numbers


def _bound(
    arrays: Mapping[str, Array],
    shared: SharedResources,
    name: str,
    function: Callable[..., list[Value]],
    reads: list[str],
    *writes: str,
) -> Callable[[], list[Array]]:
    given = {key: arrays[key] for key in (*reads, *writes)}
    ports = [
        Port(key, x.dtype, x.shape if key == SCALARS else ("rows", x.shape[1])) for key, x in given.items()
    ]
    compiled = CompiledFunction(Traceable(name, function, ports, writes), shared, given.keys() - {SCALARS})
    return compiled.bind(*given.values())


def _updated(
    optimizer: Optimizer, names: Sequence[str], scalars: Value, g: Value, w: Value, *old: Value
) -> list[Value]:
    each = (ops.narrow(scalars, 0, position, 1) for position in count())
    state = OptimizerState(dict(zip(names, old, strict=True)).__getitem__)
    return [optimizer.update(w, g * next(each), state, lambda _: next(each)), *map(state.__getitem__, names)]

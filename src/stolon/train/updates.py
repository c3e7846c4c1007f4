"""The arithmetic on whole buffers that follows a backward pass."""

import math
from collections.abc import Callable, Mapping, Sequence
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
from stolon.train.state import ACCUMULATED, GRADIENTS, SUMS, WEIGHTS

SCALARS = "the scalars"  # the gradients' scale, and then those that the optimizer asks for


class Updates:
    """Small functions that change `buffers` in place, so they fit wherever a backward pass does."""

    def __init__(self, optimizer: Optimizer, buffers: Mapping[str, Array], shared: SharedResources) -> None:
        self._optimizer, self._gradients = optimizer, buffers[GRADIENTS]
        states, self._coefficients = optimizer.needs()
        self._scalars = np.zeros(1 + len(self._coefficients), self._gradients.dtype)
        arrays = {**buffers, SCALARS: self._scalars}
        ports = {name: Port(name, x.dtype, ("rows", x.shape[1])) for name, x in buffers.items()}
        ports[SCALARS] = Port(SCALARS, self._scalars.dtype, self._scalars.shape)

        def bound(
            name: str, function: Callable[..., list[Value]], reads: list[str], *writes: str
        ) -> Callable[[], list[Array]]:
            traceable = Traceable(name, function, [ports[x] for x in (*reads, *writes)], writes)
            compiled = CompiledFunction(traceable, shared, resident=buffers)
            return compiled.bind(*(arrays[port.name] for port in traceable.inputs))

        self._sum_squares = bound("the norm", lambda g, _: [ops.reduce(g * g, "add", [1])], [GRADIENTS], SUMS)
        updated = partial(_updated, optimizer, states)
        self.update = bound("the update", updated, [SCALARS, GRADIENTS], WEIGHTS, *states)
        if ACCUMULATED in buffers:
            self.accumulate = bound("the sum", lambda g, total: [total + g], [GRADIENTS], ACCUMULATED)
            self.add_accumulated = bound("the sum", lambda total, g: [g + total], [ACCUMULATED], GRADIENTS)

    def norm(self) -> float:
        """Of the gradients. Not finite only if an element is not."""
        squared = float(np.asarray(self._sum_squares()[0]).sum(dtype=F64))
        if squared == math.inf:  # perhaps only a square overflowed
            return math.hypot(*(math.hypot(*row.tolist()) for row in np.asarray(self._gradients)))
        return math.sqrt(squared)

    def prepare(self, updates: int, scale: float) -> None:
        """For the update that follows that many others, on gradients that are multiplied by `scale`."""
        rate = self._optimizer.learning_rate(updates)
        numbers = [x(updates, rate) if callable(x) else x for x in self._coefficients]
        self._scalars[:] = -scale if self._optimizer.maximize else scale, *numbers


def _updated(
    optimizer: Optimizer, names: Sequence[str], scalars: Value, g: Value, w: Value, *old: Value
) -> list[Value]:
    each = (ops.narrow(scalars, 0, position, 1) for position in count())
    state = OptimizerState(dict(zip(names, old, strict=True)).__getitem__)
    return [optimizer.update(w, g * next(each), state, lambda _: next(each)), *map(state.__getitem__, names)]

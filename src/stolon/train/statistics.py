"""The running means and variances of BatchNormalization, which move as PyTorch's do."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise

import numpy as np

from stolon.backends.cpu.device import cpu
from stolon.core.dtypes import F64, I64, Array, DType
from stolon.core.ports import Port
from stolon.frontend.tracing import Traceable
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.loading.functions import CompiledFunction
from stolon.runtime.executor.resources import SharedResources
from stolon.train.model.modes import Norm
from stolon.train.state import STATISTICS


class RunningStatistics:
    """They lie on the host, outside any memory limit, so a step's last change cannot be refused.

    A batch's moments are rows of counts, means and variances, norm after norm.
    """

    def __init__(self, norms: Sequence[Norm], shapes: Mapping[str, tuple[int, ...]], dtype: DType) -> None:
        *firsts, total = accumulate(map(math.prod, shapes.values()), initial=0)
        places = {name: slice(*span) for name, span in zip(shapes, pairwise([*firsts, total]), strict=True)}
        self.state, self.size = np.zeros(total, dtype), sum(math.prod(shapes[norm.mean]) for norm in norms)
        self.arrays = {name: self.state[places[name]].reshape(shape) for name, shape in shapes.items()}
        self._moments, self._share = np.zeros((3, self.size), dtype), np.zeros((), dtype)
        if norms:
            arrays = {STATISTICS: self.state, "moments": self._moments, "share": self._share}
            inputs = [Port(name, dtype, array.shape) for name, array in arrays.items()]
            moved = partial(_moved, _calls(norms, places, total))
            traceable = Traceable("the running statistics", moved, inputs, [STATISTICS])
            self._move = CompiledFunction(traceable, SharedResources(cpu(), threads=1)).bind(*arrays.values())

    def update(self, moments: Array, share: float = 0) -> None:
        """Any `share` is in place of the norms' own."""
        self._moments[...], self._share[...] = moments, share
        self._move()


def _calls(norms: Sequence[Norm], places: Mapping[str, slice], total: int) -> list[Array]:
    """A table for the layers' first calls, and more if any is called again and so moves its statistics again.

    Its rows give each element its column of the moments, the least count that moves it, and its share.
    """
    tables: list[Array] = []
    start, calls = 0, Counter[str]()
    for norm in norms:
        size = places[norm.mean].stop - places[norm.mean].start
        for name, least in ((norm.mean, 1), (norm.variance, 2)):
            if calls[name] == len(tables):
                tables.append(np.tile([[0], [math.inf], [0]], total))
            rows = tables[calls[name]][:, places[name]]
            rows[0], rows[1], rows[2] = start + np.arange(size), least, 1 - norm.momentum
            calls[name] += 1
        start += size
    return tables


def _moved(calls: Sequence[Array], state: Value, moments: Value, share: Value) -> list[Value]:
    constant, rows = state.builder.constant, ops.split(moments, 0, [1] * 3)
    for columns, leasts, shares in calls:
        count, mean, variance = (ops.gather(ops.squeeze(row, 0), constant(columns, I64)) for row in rows)
        least, own_share = constant(leasts, state.dtype), constant(shares, state.dtype)
        seen = ops.where(least < 2, mean, variance * count / ops.maximum(count - 1, 1))
        moved = state + ops.where(share > 0, share, own_share) * (seen - state)
        state = ops.where(count >= least, moved, state)
    return [state]


def joined(moments: Array) -> Array:
    """The moments of several batches together, from a stack of each one's."""
    counts, means, variances = np.where(moments[:, :1] > 0, moments, 0).astype(F64).swapaxes(0, 1)
    shares = counts / np.maximum(count := counts.sum(axis=0), 1)
    mean = (shares * means).sum(axis=0)
    return np.stack([count, mean, (shares * (variances + (means - mean) ** 2)).sum(axis=0)])

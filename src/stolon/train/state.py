"""A trainer's memory: a few flat buffers that each hold one number for every weight."""

import math
from collections.abc import Sequence
from itertools import accumulate

from stolon.core.dtypes import Array
from stolon.core.ports import Port
from stolon.memory.arrays import Lease
from stolon.memory.planner import ALIGNMENT, aligned
from stolon.memory.pool import paged
from stolon.runtime.resources import Shared

ROW = 1024  # a buffer is a matrix of this width, so that threads can share a sum over it

WEIGHTS, GRADIENTS, ACCUMULATED = "weights", "gradients", "accumulated"


class Layout:
    """Where each parameter lies in a buffer. The gaps hold zeros, which no update changes."""

    def __init__(self, parameters: Sequence[Port]) -> None:
        self.dtype = parameters[0].dtype
        self.shapes = {x.name: tuple(n for n in x.shape or () if isinstance(n, int)) for x in parameters}
        sizes = (aligned(math.prod(x), ALIGNMENT // self.dtype.itemsize) for x in self.shapes.values())
        *self._starts, end = accumulate(sizes, initial=0)
        self.rows = -(-end // ROW)
        self.nbytes = paged(self.rows * ROW * self.dtype.itemsize)

    def parts(self, buffer: Array) -> dict[str, Array]:
        flat, places = buffer.reshape(-1), zip(self.shapes.items(), self._starts, strict=True)
        return {
            name: flat[start : start + math.prod(shape)].reshape(shape) for (name, shape), start in places
        }


def allocate(layout: Layout, names: Sequence[str], shared: Shared, claim: object) -> dict[str, Array]:
    """Buffers of zeros on the trainer's device."""
    buffers, pool = {}, shared.pool_on(shared.device)
    for name in names:
        lease = Lease(pool, pool.allocate(layout.nbytes, f"the trainer's {name}", persistent=True))
        lease.claim = claim
        buffers[name] = shared.device.array(lease, layout.dtype, (layout.rows, ROW))
        buffers[name].fill(0)
    return buffers

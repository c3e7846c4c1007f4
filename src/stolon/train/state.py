"""A trainer's state: a few flat buffers that each hold one number for every weight, and some counts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from stolon.core.dtypes import Array, DType
from stolon.core.ports import Port
from stolon.memory.arrays import Lease
from stolon.memory.planner import ALIGNMENT, aligned
from stolon.memory.pool import paged
from stolon.runtime.executor.resources import SharedResources

ROW = 1024  # a buffer is a matrix of this width, so that threads can share a sum over it

WEIGHTS, GRADIENTS, ACCUMULATED = "weights", "gradients", "accumulated"
SUMS = "sums of squares"  # of each row of the gradients, for their norm
STATISTICS = "statistics"  # the running ones, which lie beside the buffers
VERSION = 2  # of checkpoints


class ParameterLayout:
    """Where each parameter lies in a buffer. The gaps hold zeros, which no update changes.

    `groups` list their names from the buffer's start on. Each group has rows of its own.
    """

    def __init__(self, parameters: Sequence[Port], groups: Sequence[Sequence[str]]) -> None:
        self.dtype = parameters[0].dtype
        self.shapes = {x.name: tuple(n for n in x.shape or () if isinstance(n, int)) for x in parameters}
        by_name: dict[str, int] = {}
        self.rows, self.spans = 0, list[slice]()  # each group's elements
        for names in groups:
            sizes = (aligned(math.prod(self.shapes[x]), ALIGNMENT // self.dtype.itemsize) for x in names)
            *starts, end = accumulate(sizes, initial=self.rows * ROW)
            by_name |= zip(names, starts, strict=True)
            self.rows = -(-end // ROW)
            self.spans.append(slice(starts[0], self.rows * ROW))
        self.starts = np.array([by_name[name] for name in self.shapes])
        self.nbytes = paged(self.rows * ROW * self.dtype.itemsize)

    def parts(self, buffer: Array) -> dict[str, Array]:
        flat, places = buffer.reshape(-1), zip(self.shapes.items(), self.starts.tolist(), strict=True)
        return {
            name: flat[start : start + math.prod(shape)].reshape(shape) for (name, shape), start in places
        }


def zeros(name: str, shape: tuple[int, int], dtype: DType, shared: SharedResources, claim: object) -> Array:
    """On the trainer's device. They keep `claim` for as long as they live."""
    pool, nbytes = shared.pool_on(shared.device), paged(math.prod(shape) * dtype.itemsize)
    lease = Lease(pool, pool.allocate(nbytes, f"the trainer's {name}", persistent=True))
    lease.claim = claim
    buffer: Array = shared.device.array(lease, dtype, shape)
    buffer.fill(0)
    return buffer


@dataclass(frozen=True)
class Snapshot:
    """All that a run needs in order to go on.

    `arrays` are by buffer and then by initializer: the trainer's own memory, or copies of a GPU's.
    """

    model: str  # a digest of its files
    optimizer: str  # its class
    accumulate: int
    run: str  # drawn at random, and inherited on a resume
    arrays: dict[str, dict[str, Array]]
    steps: int
    updates: int
    pending: int  # steps whose gradients are accumulated, and not applied yet
    seed: int
    place: int  # the batches that `fit` has taken, over all its epochs
    places: str = ""  # with several ranks, the batches and ends of epochs that each has passed
    since: int = VERSION  # the version of the run's first checkpoints
    adapters: str = ""  # LoRA's rank and alpha

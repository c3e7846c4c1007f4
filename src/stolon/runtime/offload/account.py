"""The tensors of one run under a memory limit."""

import math
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from stolon.backends.cpu.device import Device
from stolon.core.dtypes import BOX, Array, DType
from stolon.memory.arrays import Lease, lease_of, root_of
from stolon.memory.pool import Block, paged
from stolon.runtime.executor.resources import SharedResources
from stolon.runtime.offload.budget import Budget
from stolon.runtime.offload.planning.plans import OffloadPlan

ARRAY_OVERHEAD = 1 << 10  # of Python's objects for one array, which is charged for them if it is small


class Account:
    """Charges each array to the pool for as long as it lives, or until the run hands it to the caller.

    `room` is what the run has claimed for its `plan`. `fed` are the caller's own arrays.
    """

    def __init__(self, shared: SharedResources, room: int, plan: OffloadPlan, fed: Sequence[Array]) -> None:
        self._shared, self._room, self.plan = shared, room, plan
        self._budget: Budget = shared.limit.budget
        self._fed = {id(root_of(array)) for given in fed for array in _within(given)}
        self._held: dict[int, weakref.finalize[..., Array]] = {}
        self._leases: weakref.WeakSet[Lease] = weakref.WeakSet()
        self.used = 0

    @property
    def left(self) -> int:
        return self._room - self.used

    def require(self, nbytes: int, owner: object) -> None:
        if nbytes > self.left:
            needed = 2 * self.used + nbytes  # what has grown so far, as in a loop, may well go on growing
            raise self._budget.refusal(f"the run as far as {owner}", needed)

    def empty(self, shape: Sequence[int], dtype: DType, owner: object, home: Device | None) -> Any:
        """In NumPy's own memory, unless it is given a `home` in whose pool to lie."""
        nbytes = math.prod(shape) * dtype.itemsize
        if home and not dtype.hasobject:
            self.require(nbytes := paged(nbytes), owner)
            pool = self._shared.pool_on(home)
            lease = Lease(pool, pool.allocate(nbytes, owner))
            self._leases.add(lease)
            return self._track(home.array(lease, dtype, shape), nbytes)
        self.require(nbytes := _on_heap(nbytes), owner)
        return self._track(np.empty(shape, dtype), nbytes, self._shared.pool.charge(nbytes, owner))

    def adopt(self, result: Array, owner: object) -> Array:
        """Charge what NumPy has made. A part of an array is copied, or it would keep the whole alive."""
        if result.dtype != BOX and root_of(result).nbytes > result.nbytes:
            result = result.copy()
        self.hold(result, owner)
        return result

    def hold(self, array: Array, owner: object) -> None:
        """Charge the memory under an array, unless it is the caller's or is charged already."""
        for root in map(root_of, _within(array)):
            if id(root) not in self._held and id(root) not in self._fed:
                self.require(nbytes := _on_heap(root.nbytes), owner)
                self._track(root, nbytes, self._shared.pool.charge(nbytes, owner))

    def close(self, results: Sequence[Array]) -> None:
        """Results in the pool stay within the limit, and the others are now the caller's."""
        for lease in filter(None, map(lease_of, results)):
            if lease in self._leases:  # or it is a tensor that was given as `out`
                lease.claim = self._budget.keep(lease.block.size)
        for settle in self._held.copy().values():
            settle()

    def _track(self, array: Array, nbytes: int, charge: Block | None = None) -> Array:
        root = root_of(array)
        self._held[id(root)] = weakref.finalize(root, self._settle, id(root), nbytes, charge)
        self.used += nbytes
        return array

    def _settle(self, key: int, nbytes: int, _ends_with_this: Block | None) -> None:
        del self._held[key]
        self.used -= nbytes


def _on_heap(nbytes: int) -> int:
    """Small arrays share pages. It matters to a loop, which may keep thousands."""
    return min(paged(nbytes), nbytes + ARRAY_OVERHEAD)


def _within(array: Array) -> Iterator[Array]:
    content = array["content"][()] if array.dtype == BOX else [array]
    return (item for item in content if isinstance(item, np.ndarray))

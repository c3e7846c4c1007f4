"""The tensors of one run under a memory limit."""

import math
import weakref
from collections.abc import Iterator, Sequence

import numpy as np

from stolon.core.dtypes import BOX, Array, DType
from stolon.memory.arrays import Lease, lease_of, root_of
from stolon.memory.budget import Budget
from stolon.memory.pool import Block, Pool, paged


class Account:
    """Charges each array to the pool for as long as it lives, or until the run hands it to the caller.

    `room` is what the run has claimed. `fed` are the caller's own arrays.
    """

    def __init__(self, budget: Budget, pool: Pool, room: int, fed: Sequence[Array]) -> None:
        self.budget, self._pool, self._room = budget, pool, room
        self._fed = {id(root_of(array)) for given in fed for array in _within(given)}
        self._held: dict[int, tuple[int, weakref.finalize[..., Array]]] = {}

    @property
    def left(self) -> int:
        return self._room - self.used

    @property
    def used(self) -> int:
        return sum(nbytes for nbytes, _ in self._held.copy().values())

    def require(self, nbytes: int, owner: object) -> None:
        if nbytes > self.left:
            raise self.budget.refusal(f"the run as far as {owner}", self.used + nbytes)

    def empty(self, shape: Sequence[int], dtype: DType, owner: object, *, pooled: bool = False) -> Array:
        nbytes = paged(math.prod(shape) * dtype.itemsize)
        self.require(nbytes, owner)
        if pooled and not dtype.hasobject:
            return self._track(
                Lease(self._pool, self._pool.allocate(nbytes, owner)).array(dtype, shape), nbytes
            )
        charge = self._pool.charge(nbytes, owner)
        return self._track(np.empty(shape, dtype), nbytes, charge)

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
                self.require(nbytes := paged(root.nbytes), owner)
                self._track(root, nbytes, self._pool.charge(nbytes, owner))

    def close(self, results: Sequence[Array]) -> None:
        """Results in the pool stay within the limit, and the others are now the caller's."""
        for lease in filter(None, map(lease_of, results)):
            lease.claim = lease.claim or self.budget.keep(lease.block.size)
        for _, settle in self._held.copy().values():
            settle()

    def _track(self, array: Array, nbytes: int, charge: Block | None = None) -> Array:
        root = root_of(array)
        self._held[id(root)] = nbytes, weakref.finalize(root, self._settle, id(root), charge)
        return array

    def _settle(self, key: int, charge: Block | None) -> None:
        del self._held[key]
        if charge is not None:
            self._pool.free_after(charge)


def _within(array: Array) -> Iterator[Array]:
    content = array["content"][()] if array.dtype == BOX else [array]
    return (item for item in content if isinstance(item, np.ndarray))

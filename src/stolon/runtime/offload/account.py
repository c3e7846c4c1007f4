"""The tensors of one run under a memory limit."""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from stolon.backends.cpu.device import Device
from stolon.core.boxes import object_bytes, unbox
from stolon.core.dtypes import BOX, Array, DType
from stolon.memory.arrays import Lease, lease_of, root_of
from stolon.memory.pool import Block, paged
from stolon.runtime.executor.resources import SharedResources
from stolon.runtime.offload.budget import Budget
from stolon.runtime.offload.planning.plans import OffloadPlan
from stolon.system.finalisers import finalise

ARRAY_OVERHEAD = 1 << 10  # of Python's objects for one array, which is charged for them if it is small


class Account:
    """Charges each array to the pool for as long as it lives, or until the run hands it to the caller.

    `room` is what the run has claimed for its `plan`. `fed` are the caller's own arrays. `worst_case()` is a
    room that is enough for any data, or 0.
    """

    def __init__(
        self,
        shared: SharedResources,
        room: int,
        plan: OffloadPlan,
        fed: Sequence[Array],
        worst_case: Callable[[], int],
    ) -> None:
        self._shared, self._room, self.plan, self._worst_case = shared, room, plan, worst_case
        self._budget: Budget = shared.limit.budget
        self._fed = {id(root_of(array)) for given in fed for array in _within(given)}
        self._held: dict[int, Callable[[], None]] = {}
        self._leases: weakref.WeakSet[Lease] = weakref.WeakSet()
        self.used = 0

    @property
    def left(self) -> int:
        return self._room - self.used

    def require(self, nbytes: int, owner: object) -> None:
        if nbytes > self.left:
            needed, worst = self.used + nbytes, self._worst_case()
            enough = worst if worst >= needed else 2 * needed  # what has grown so far may well go on growing
            raise self._budget.refusal(f"the run as far as {owner}", needed, enough)

    def reserve(self, nbytes: int, owner: object) -> Block:
        """Later calls of `require` do not count it, unless it is tracked."""
        self.require(nbytes, owner)
        return self._shared.pool.charge(nbytes, owner)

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
        if root_of(result).nbytes > result.nbytes or not (result.flags.c_contiguous and result.flags.aligned):
            reserved = self.reserve(result.nbytes + self._uncharged(result), owner)
            result = result.copy()
            del reserved
        self.hold(result, owner)
        return result

    def hold(self, array: Array, owner: object) -> None:
        """Charge the memory under an array, unless it is the caller's or is charged already."""
        if nbytes := self._uncharged(array):
            self._track(array, nbytes, self.reserve(nbytes, owner))

    def reserve_copies(self, results: Sequence[Array]) -> None:
        """The caller gets copies of a sequence's items."""
        boxes = [result for result in results if result.dtype == BOX]
        if nbytes := sum(object_bytes(unbox(x)) + sum(item.nbytes for item in _within(x)) for x in boxes):
            self.reserve(nbytes, "the copy of a sequence")

    def close(self, results: Sequence[Array]) -> None:
        """Results in the pool stay within the limit, and the others are now the caller's."""
        for lease in filter(None, map(lease_of, results)):
            if lease in self._leases:  # or it is a tensor that was given as `out`
                lease.claim = self._budget.keep(lease.block.size)
        for settle in self._held.copy().values():
            settle()

    def _uncharged(self, array: Array) -> int:
        """A sequence's arrays were charged when they were made, so appending need not look at them all."""
        if id(root := root_of(array)) in self._held or id(root) in self._fed:
            return 0
        return _on_heap(root.nbytes + (object_bytes(unbox(array)) if array.dtype == BOX else 0))

    def _track(self, array: Array, nbytes: int, charge: Block | None = None) -> Array:
        root = root_of(array)
        self._held[id(root)] = finalise(root, self._settle, id(root), nbytes, charge)
        self.used += nbytes
        return array

    def _settle(self, key: int, nbytes: int, _ends_with_this: Block | None) -> None:
        del self._held[key]
        self.used -= nbytes


def _on_heap(nbytes: int) -> int:
    """Small arrays share pages. It matters to a loop, which may keep thousands."""
    return min(paged(nbytes), nbytes + ARRAY_OVERHEAD)


def _within(array: Array) -> Iterator[Array]:
    content = unbox(array) if array.dtype == BOX else [array]
    return (item for item in content if isinstance(item, np.ndarray))

"""NumPy arrays over a pool's blocks."""

import copy
import math
from collections.abc import Sequence

import numpy as np

from stolon.core.dtypes import Array, DType
from stolon.memory.pool import Block, Pending, Pool


class Lease:
    """Holds a block for as long as any array over it lives, and then until `last_use` has passed."""

    def __init__(self, pool: Pool, block: Block) -> None:
        self.pool, self.block = pool, block
        self.last_use: Pending | None = None
        self.claim: object = None  # on a memory limit, which lasts as long as the block

    def array(self, dtype: DType, shape: Sequence[int]) -> Array:
        return view(self.block.address, dtype, shape, self)

    def __del__(self) -> None:
        self.pool.free_after(self.block, self.last_use)
        if self.claim is not None and self.last_use is not None:
            _hold_until(self.last_use, [self.claim])


def _hold_until(pending: Pending, things: list[object]) -> None:
    def let_go() -> None:
        if pending.query():
            things.clear()

    pending.when_passed(let_go)


class _Memory:
    def __init__(self, address: int, nbytes: int, owner: object) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (nbytes,),
            "data": (address, False),
        }


def view(address: int, dtype: DType, shape: Sequence[int], owner: object = None) -> Array:
    """An array at an address, which keeps `owner` alive."""
    memory = _Memory(address, math.prod(shape) * dtype.itemsize, owner)
    return np.asarray(memory).view(dtype).reshape(shape)


def root_of(array: Array) -> Array:
    """The array that this one is a view of, or itself."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def lease_of(array: Array) -> Lease | None:
    base = root_of(array).base
    return base.owner if isinstance(base, _Memory) and isinstance(base.owner, Lease) else None


def copies(
    pool: Pool, arrays: Sequence[Array], owner: object, *, persistent: bool = False, claim: object = None
) -> list[Array]:
    """The arrays in the pool, one after another. Those of Python objects are copied outside it."""
    blocks = pool.allocate_together([array.nbytes for array in arrays], owner, persistent=persistent)
    leases = [Lease(pool, block) for block in blocks]
    results = []
    for array, lease in zip(arrays, leases, strict=True):
        lease.claim = claim
        if array.dtype.hasobject:
            results.append(copy.deepcopy(array))  # with the arrays of a sequence
        else:
            results.append(lease.array(array.dtype, array.shape))
            np.copyto(results[-1], array)
    return results

"""NumPy arrays over a pool's blocks."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from stolon.core.dtypes import Array, DType
from stolon.memory.pool import Block, Pool


class Lease:
    """Holds a block for as long as any array over it lives."""

    def __init__(self, pool: Pool, block: Block) -> None:
        self.pool, self.block = pool, block
        self.claim: object = None  # on a memory limit, which lasts as long as the block

    def array(self, dtype: DType, shape: Sequence[int]) -> Array:
        return view(self.block.address, dtype, shape, self)


class RawMemory:
    """Bytes at an address, as NumPy takes them. An array over them keeps `owner` alive."""

    def __init__(self, address: int, nbytes: int, owner: object, *, read_only: bool = False) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (nbytes,),
            "data": (address, read_only),
        }


def view(address: int, dtype: DType, shape: Sequence[int], owner: object = None) -> Array:
    return np.asarray(RawMemory(address, math.prod(shape) * dtype.itemsize, owner)).view(dtype).reshape(shape)


def root_of(array: Any) -> Any:
    """The array that this one is a view of, or itself. A GPU's arrays have a `base` too."""
    while isinstance(array.base, np.ndarray | type(array)):
        array = array.base
    return array


def lease_of(array: Any) -> Lease | None:
    base = root_of(array).base
    owner = base.owner if isinstance(base, RawMemory) else base
    return owner if isinstance(owner, Lease) else None

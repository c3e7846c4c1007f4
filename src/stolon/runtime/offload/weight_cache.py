"""Weights in memory under a limit. They stay between runs until something needs their room."""

import threading
import weakref
from collections.abc import Collection

from stolon.backends.cpu.device import Device
from stolon.core.dtypes import U8, Array
from stolon.memory.arrays import root_of
from stolon.memory.pool import Pool
from stolon.runtime.offload.planning.streaming import WeightGroup
from stolon.system import forks


class WeightCache:
    """They are read and not mapped: a mapping makes far more resident than is touched."""

    def __init__(self, device: Device, pool: Pool) -> None:
        self._device, self._pool = device, pool
        self._alive: weakref.WeakValueDictionary[str, Array] = weakref.WeakValueDictionary()
        self._kept: dict[str, Array] = {}  # the least recently used first
        self.after_fork()
        forks.watch(self)

    def after_fork(self) -> None:
        self._loading = threading.Lock()

    def take(self, shelves: Collection[WeightGroup]) -> list[Array]:
        """Each stays for as long as its array is referred to."""
        with self._loading:
            found = [self._alive.get(shelf.key) for shelf in shelves]  # so that loading others spares these
            arrays = [self._load(x) if old is None else old for x, old in zip(shelves, found, strict=True)]
            for shelf, array in zip(shelves, arrays, strict=True):
                self._kept.pop(shelf.key, None)
                self._kept[shelf.key] = array
        return arrays

    def drop_oldest(self) -> bool:
        """False if there is none."""
        keys = list(self._kept)
        if keys:
            self._kept.pop(keys[0], None)
        return bool(keys)

    def drop(self, keys: Collection[str]) -> None:
        for key in keys:
            self._kept.pop(key, None)

    def _load(self, shelf: WeightGroup) -> Array:
        array: Array = root_of(self._device.empty(self._pool, [shelf.nbytes], U8, "weights", persistent=True))
        for place, offset in zip(shelf.places, shelf.offsets, strict=False):
            self._device.read(place, array[offset:])
        self._alive[shelf.key] = array
        return array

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

    def load(self, groups: Collection[WeightGroup]) -> list[Array]:
        """Each stays for as long as its array is referred to."""
        with self._loading:
            found = [self._alive.get(group.key) for group in groups]  # so that loading others spares these
            arrays = [self._read(x) if old is None else old for x, old in zip(groups, found, strict=True)]
            for group, array in zip(groups, arrays, strict=True):
                self._kept.pop(group.key, None)
                self._kept[group.key] = array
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

    def _read(self, group: WeightGroup) -> Array:
        array: Array = root_of(self._device.empty(self._pool, [group.nbytes], U8, "weights", persistent=True))
        for place, offset in zip(group.places, group.offsets, strict=False):
            self._device.read(place, array[offset:])
        self._alive[group.key] = array
        return array

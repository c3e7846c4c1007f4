"""A bounded memo. `lru_cache` on a method is a cycle, which would keep a closed model's memory."""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class Memo(Generic[_Key, _Value]):
    """Once full, it forgets its oldest value for each new one. Threads that race may each make a value."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._kept: OrderedDict[_Key, _Value] = OrderedDict()
        self.find, self.clear = self._kept.get, self._kept.clear  # every run looks, and pays no Python call

    def get(self, key: _Key, make: Callable[[], _Value]) -> _Value:
        try:
            return self._kept[key]
        except KeyError:
            pass  # or `make` would raise with this as its context
        return self.keep(key, make())

    def keep(self, key: _Key, value: _Value) -> _Value:
        self._kept[key] = value
        if len(self._kept) > self._capacity:
            with suppress(KeyError):  # another thread has just emptied it
                self._kept.popitem(last=False)
        return value

"""Remembering results, in ways that the standard library's would not be safe for."""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property as _locking_property
from typing import TYPE_CHECKING, Any, Generic, TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class Memo(Generic[_Key, _Value]):
    """Once full, it forgets its oldest value for each new one. Threads that race may each make a value.

    `lru_cache` on a method is a cycle, which would keep a closed model's memory. The tables of cachetools
    need a lock between threads, and would add 3 ms to a warm start and 130 ns to each of a run's look-ups.
    """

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


class cached_property(_locking_property[_Value]):
    """Python 3.11's takes one lock for all instances, which a forked child may find held for good."""

    if not TYPE_CHECKING:  # which keeps the standard one's overloads

        def __get__(self, instance: Any, owner: type | None = None) -> Any:
            return self if instance is None else vars(instance).setdefault(self.attrname, self.func(instance))

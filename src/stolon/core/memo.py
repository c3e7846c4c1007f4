"""A bounded memo. `lru_cache` on a method is a cycle, which would keep a closed model's memory."""

from collections.abc import Callable
from typing import Generic, TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class Memo(Generic[_Key, _Value]):
    """Forgets everything when it is full. Threads that race may each make a value."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._kept: dict[_Key, _Value] = {}

    def get(self, key: _Key, make: Callable[[], _Value]) -> _Value:
        try:
            return self._kept[key]
        except KeyError:
            pass  # or `make` would raise with this as its context
        value = make()
        if len(self._kept) >= self._capacity:
            self._kept.clear()
        self._kept[key] = value
        return value

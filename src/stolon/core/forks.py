"""A forked child has its parent's locks, perhaps held, and none of its threads."""

import os
import weakref
from typing import Protocol


class Forkable(Protocol):
    def after_fork(self) -> None: ...


_WATCHED: "weakref.WeakSet[Forkable]" = weakref.WeakSet()


def watch(thing: Forkable) -> None:
    """Have `thing.after_fork()` called in every child, for as long as it lives."""
    _WATCHED.add(thing)


def _reset_all() -> None:
    for thing in list(_WATCHED):
        thing.after_fork()


os.register_at_fork(after_in_child=_reset_all)

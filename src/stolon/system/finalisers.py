"""Tidying up after an object that nobody has closed."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from stolon.system.interrupts import deferred

_Result = TypeVar("_Result")


def finalise(
    owner: object, tidy: Callable[..., _Result], *arguments: object, at_exit: bool = True
) -> Callable[[], _Result | None]:
    """As `weakref.finalize`. Ctrl-C can end a finaliser before its first line, so a second one stands by.

    The result tidies up at once, unless that has been done.
    """
    work = [partial(tidy, *arguments)]
    first, second = weakref.finalize(owner, _once, work), weakref.finalize(owner, _once, work)
    first.atexit = second.atexit = at_exit

    def now() -> _Result | None:
        result = first()
        second()
        return result

    return now


@deferred()
def _once(work: list[partial[_Result]]) -> _Result | None:
    return work.pop()() if work else None

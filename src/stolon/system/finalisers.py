"""Tidying up after an object that nobody has closed."""

import weakref
from collections.abc import Callable
from functools import partial

from stolon.system.interrupts import deferred


def finalise(owner: object, tidy: Callable[..., object], *arguments: object, at_exit: bool = True) -> None:
    """As `weakref.finalize`. Ctrl-C can end a finaliser before its first line, so a second one stands by."""
    work = [partial(tidy, *arguments)]
    for _ in range(2):
        weakref.finalize(owner, _once, work).atexit = at_exit


@deferred()
def _once(work: list[partial[object]]) -> None:
    if work:
        work.pop()()

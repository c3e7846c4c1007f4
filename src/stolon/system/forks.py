"""A forked child has its parent's locks, perhaps held, and none of its threads.

Stolon's own locks are made anew in the child. Those of others cannot be, so a fork waits for the work that
takes them: imports, and whatever loads or compiles a model.
"""

import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Protocol

from stolon.system.interrupts import POLL_SECONDS, allowed, deferred


class Forkable(Protocol):
    def after_fork(self) -> None: ...


_WATCHED: "weakref.WeakSet[Forkable]" = weakref.WeakSet()
_WORKING: list[int] = []  # a thread, for each section that it is in
_FORKING: set[int] = set()


def watch(thing: Forkable) -> None:
    """Have `thing.after_fork()` called in every child, for as long as it lives."""
    _WATCHED.add(thing)


def abandon(thing: object) -> None:
    """In a child, never free something whose destructor would act on what the parent still uses."""
    import ctypes

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


@contextmanager
def excluded(stop: Callable[[], None] = lambda: None) -> Iterator[None]:
    """A deferred section that another thread's fork waits for. `stop` may end a wait for such a fork.

    Each side announces itself before it looks for the other, so no lock is needed. Forks go first, or steady
    work would starve them.
    """
    with deferred():
        _WORKING.append(thread := threading.get_ident())
        try:
            if _FORKING and _WORKING.count(thread) == 1:
                give_way(stop)
            yield
        finally:
            _WORKING.remove(thread)


def give_way(stop: Callable[[], None]) -> None:
    """To forks, Ctrl-C and `stop`, for a deferred section that is only waiting."""
    thread = threading.get_ident()
    while True:
        with allowed():
            stop()
        if not (_FORKING - {thread} and (sections := _WORKING.count(thread))):
            return
        for _ in range(sections):
            _WORKING.remove(thread)
        time.sleep(POLL_SECONDS)
        _WORKING.extend([thread] * sections)


@cache
def wait_ahead_of(*modules: str) -> None:
    """For modules that the work needs, and whose own hooks shut it out. The latest hook runs first."""
    if sys.platform != "win32":
        for module in modules:
            import_module(module)
        os.register_at_fork(before=_await_work)


@deferred()
def _await_work() -> None:
    if (thread := threading.get_ident()) not in _WORKING:  # or two such threads would wait for each other
        _FORKING.add(thread)
        while _WORKING:
            time.sleep(POLL_SECONDS / 16)  # out of step with those that give way


def _resume_work() -> None:
    _FORKING.discard(threading.get_ident())


@deferred()
def _reset_all() -> None:
    _FORKING.clear()
    _WORKING[:] = [thread for thread in _WORKING if thread == threading.get_ident()]
    for thing in list(_WATCHED):
        thing.after_fork()


if sys.platform != "win32":  # which has no fork
    wait_ahead_of("logging", "concurrent.futures.thread")
    os.register_at_fork(after_in_parent=_resume_work, after_in_child=_reset_all)
    os.register_at_fork(after_in_parent=_resume_work)  # in case Ctrl-C ends the first

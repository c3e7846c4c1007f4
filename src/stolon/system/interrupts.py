"""Puts Ctrl-C off while shared state changes.

Python raises KeyboardInterrupt between almost any two steps of the main thread, even on the way into a
`finally` or out of a `with`, so no ordinary code can guard against it. Other threads are never interrupted,
and nothing here affects them.

`allowed` and `deliver` undo only the innermost `deferred`. So a section stays whole whatever it calls.
"""

import os
import sys
import threading
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from types import FrameType
from typing import Any, ParamSpec, TypeVar

POLL_SECONDS = 0.02  # the longest that a wait goes without a look at Ctrl-C, forks and its timeout

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_signal = import_module("_signal")  # `signal` tries to make each handler an enum, at ten times the cost

# An import that is cut short may never work again, and llvmlite would be left holding its lock.
_DELICATE = ("importlib._bootstrap", "_frozen_importlib", "llvmlite.binding", __name__)


class _Gate:
    """Stands in for the program's own handler of SIGINT, until the outermost section ends."""

    def __init__(self, handler: Any) -> None:
        self.handler, self.is_pending = handler, False
        # For each open section, how many deferrals are in force, and the frame that last lifted one.
        self.sections: list[tuple[int, FrameType | None]] = [(0, None)]

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.is_pending = True
        if not _is_delicate(frame, self.sections[-1][1]):
            self.deliver(frame)

    def deliver(self, frame: FrameType | None = None, beyond: int = 0) -> None:
        if self.is_pending and self.sections[-1][0] <= beyond:
            self.is_pending = False
            self.handler(_signal.SIGINT, frame)

    def remove(self) -> None:
        if _signal.getsignal(_signal.SIGINT) is self:
            _signal.signal(_signal.SIGINT, self.handler)


class _ThisThread(threading.local):
    gate: _Gate | None = None


_this_thread = _ThisThread()


class _Section:
    def __exit__(self, *_: object) -> None:
        if gate := _this_thread.gate:
            gate.sections.pop()
            if len(gate.sections) == 1:
                _this_thread.gate = None
                gate.remove()
            gate.deliver()


class deferred(_Section):
    """A `with` block or a decorated function that Ctrl-C cannot cut short. It is raised at the end."""

    def __enter__(self) -> None:
        if (gate := _this_thread.gate) is None:
            if not callable(handler := _signal.getsignal(_signal.SIGINT)):  # then Ctrl-C raises nothing
                return
            try:
                _signal.signal(_signal.SIGINT, gate := _Gate(handler))
            except ValueError:  # this is not the main thread
                return
            _this_thread.gate = gate
        gate.sections.append((gate.sections[-1][0] + 1, None))

    def __call__(self, function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        @wraps(function)
        def whole(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
            with self:
                return function(*arguments, **keywords)

        return whole


class allowed(_Section):
    """A wait, or long work that may be dropped at any point, inside a deferred section."""

    def __enter__(self) -> None:
        if gate := _this_thread.gate:
            gate.sections.append((max(gate.sections[-1][0] - 1, 0), sys._getframe(1)))
            try:
                gate.deliver()
            except BaseException:
                gate.sections.pop()
                raise


def deliver() -> None:
    """A point at which a deferred section may stop: it raises a Ctrl-C that was put off."""
    if gate := _this_thread.gate:
        gate.deliver(beyond=1)


def _is_delicate(frame: FrameType | None, outermost: FrameType | None) -> bool:
    while frame is not None and frame is not outermost:
        if str(frame.f_globals.get("__name__")).startswith(_DELICATE):
            return True
        frame = frame.f_back
    return False


def _forget_another_threads_sections() -> None:
    gate = _signal.getsignal(_signal.SIGINT)
    if isinstance(gate, _Gate) and gate is not _this_thread.gate:  # nobody is left to end them
        gate.remove()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_another_threads_sections)

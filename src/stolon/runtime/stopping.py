"""Ending a run early."""

import time
from collections.abc import Callable
from typing import TypeAlias

from stolon.core.errors import Timeout

# Polled between kernels, host calls and a loop's iterations. It ends the run by raising.
Stop: TypeAlias = Callable[[], None]


def never() -> None:
    pass


def after(seconds: float) -> Stop:
    deadline = time.monotonic() + seconds

    def stop() -> None:
        if time.monotonic() > deadline:
            raise Timeout("the run took longer than its timeout")

    return stop

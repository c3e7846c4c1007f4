"""What a caller asks of one run, beyond its feeds."""

import time
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

from stolon.core.dtypes import Array
from stolon.core.errors import InputError, Timeout

NEVER_GIVES_WAY = 2**62  # a priority

# Polled between kernels, host calls and a loop's iterations. It ends the run by raising.
Stop: TypeAlias = Callable[[], None]


def never() -> None:
    pass


def check_timeout(seconds: object) -> None:
    if seconds is not None and not (isinstance(seconds, Real) and float(seconds) >= 0):
        raise InputError(f"a timeout is None or a number of seconds from 0 up, not {seconds!r}")


class Deadline:
    """The `Stop` of a timeout."""

    def __init__(self, seconds: float) -> None:
        check_timeout(seconds)
        self._seconds, self.at = seconds, time.perf_counter() + seconds

    def __call__(self) -> None:
        if time.perf_counter() > self.at:
            raise Timeout(f"the run took longer than its timeout of {self._seconds:g} s")


class Request(NamedTuple):
    stop: Stop = never
    priority: int = 0
    out: Mapping[int, Array] = {}  # where outputs should go, by position; kernels write there if they can
    on_device: bool = False  # outputs should lie in the pool
    queued: bool = False  # it is on a stream, and so must not wait for what is behind it
    grant: Any = None  # what the memory policy has set aside for the run, if it admitted it
    # Called between kernels with the positions of those of `out` that the run has newly done with, if any.
    # It is for a model's `supplied` outputs, and need not hear of them all.
    on_finished: Callable[[Sequence[int]], None] | None = None


PLAIN = Request()

# Runs a program on inputs of the shapes that it was prepared for.
Prepared: TypeAlias = Callable[[Sequence[Array], Request], list[Array]]

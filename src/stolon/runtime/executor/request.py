"""What a caller asks of one run, beyond its feeds."""

import time
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from stolon.core.dtypes import Array
from stolon.core.errors import InputError, Timeout

if TYPE_CHECKING:
    from stolon.runtime.offload.account import Account
    from stolon.runtime.offload.planning.segments import SegmentPlan, SegmentPlanner

NEVER_GIVES_WAY = 2**62  # a priority

# Polled between kernels, host calls and a loop's iterations. It ends the run by raising.
Stop: TypeAlias = Callable[[], None]


def never() -> None:
    pass


def check_timeout(seconds: object) -> None:
    if seconds is not None and not (isinstance(seconds, Real) and float(seconds) >= 0):
        raise InputError(f"a timeout is None or a number of seconds from 0 up, not {seconds!r}")


def after(seconds: float | None) -> Stop:
    if seconds is None:
        return never
    check_timeout(seconds)
    deadline = time.monotonic() + seconds

    def stop() -> None:
        if time.monotonic() > deadline:
            raise Timeout(f"the run took longer than its timeout of {seconds:g} s")

    return stop


class MemoryGrant(NamedTuple):
    """A run's part of a memory limit."""

    account: "Account"
    plans: "Mapping[SegmentPlanner, SegmentPlan]"  # for the segments that were planned ahead
    share: float  # of the weights that the others may keep in memory


class Request(NamedTuple):
    stop: Stop = never
    priority: int = 0
    out: Mapping[int, Array] = {}  # where outputs should go, by position; kernels write there if they can
    on_device: bool = False  # outputs should lie in the pool
    queued: bool = False  # it is on a stream, and so must not wait for what is behind it
    grant: MemoryGrant | None = None
    # Called between kernels with the positions of those of `out` that the run has newly done with, if any.
    # It is for a model's `supplied` outputs, and need not hear of them all.
    on_finished: Callable[[Sequence[int]], None] | None = None


PLAIN = Request()

"""Native threads, which run no Python. Functions, mutexes and conditions are given by their addresses."""

import sys
import time
from ctypes import c_void_p

from stolon.system.calls import HOST_CALLS
from stolon.system.native import threads as native

start, join, init_condition = native.start, native.join, native.init_condition
yield_core = native.LIBRARY[HOST_CALLS.yield_core]


def wake_all(condition: int, mutex: int) -> None:
    """A thread that holds the mutex on its way to sleep is woken too."""
    getattr(native.LIBRARY, HOST_CALLS.lock)(c_void_p(mutex))
    getattr(native.LIBRARY, HOST_CALLS.wake_all)(c_void_p(condition))
    getattr(native.LIBRARY, HOST_CALLS.unlock)(c_void_p(mutex))


def cpu_time_ns(thread: int) -> int:
    """Of a thread that lives, by its `threading.get_ident`. Where that is unknown, it seems always to run."""
    if sys.platform == "linux":
        return time.clock_gettime_ns(time.pthread_getcpuclockid(thread))
    return time.perf_counter_ns()

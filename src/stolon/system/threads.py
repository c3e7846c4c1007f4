"""Native threads, which run no Python. Functions, mutexes and conditions are given by their addresses."""

import os
import time
from ctypes import PYFUNCTYPE, byref, c_int, c_void_p

from stolon.system.libc import LIBC

yield_core = os.sched_yield

# It keeps the GIL, so that no fork falls within it. glibc frees the thread-local storage of a stack that it
# reuses outside its locks, and a child would free that again.
_create = PYFUNCTYPE(c_int, *[c_void_p] * 4)(("pthread_create", LIBC))


def start(function: int, argument: int) -> int:
    thread = c_void_p()
    if code := _create(byref(thread), None, function, argument):
        raise OSError(code, os.strerror(code))
    return thread.value or 0


def join(thread: int) -> None:
    LIBC.pthread_join(c_void_p(thread), None)


def init_condition(condition: int, mutex: int) -> None:
    LIBC.pthread_mutex_init(c_void_p(mutex), None)
    LIBC.pthread_cond_init(c_void_p(condition), None)


def wake_all(condition: int, mutex: int) -> None:
    """A thread that holds the mutex on its way to sleep is woken too."""
    LIBC.pthread_mutex_lock(c_void_p(mutex))
    LIBC.pthread_cond_broadcast(c_void_p(condition))
    LIBC.pthread_mutex_unlock(c_void_p(mutex))


def cpu_time_ns(thread: int) -> int:
    """Of a thread that lives, by its `threading.get_ident`. Where that is unknown, it seems always to run."""
    if not hasattr(time, "pthread_getcpuclockid"):
        return time.monotonic_ns()
    return time.clock_gettime_ns(time.pthread_getcpuclockid(thread))

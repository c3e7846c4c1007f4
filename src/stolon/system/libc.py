"""The C library, and the functions in it that generated code calls by name."""

import ctypes
import os
import time

LIBC = ctypes.CDLL(None, use_errno=True)

LOCK = "pthread_mutex_lock"  # (mutex)
UNLOCK = "pthread_mutex_unlock"  # (mutex)
SLEEP = "pthread_cond_wait"  # (condition, mutex)
WAKE_ALL = "pthread_cond_broadcast"  # (condition)
YIELD_CORE = "sched_yield"  # ()
READ_CLOCK = "clock_gettime"  # (clock, address for the seconds and the nanoseconds)
READ_AT = "pread"  # (descriptor, address, size, offset) -> the bytes moved
WRITE_AT = "pwrite"  # the same
ADVISE = "posix_fadvise"  # (descriptor, offset, size, advice)

MONOTONIC_CLOCK = time.CLOCK_MONOTONIC
WILL_NEED: int | None = getattr(os, "POSIX_FADV_WILLNEED", None)  # None if the system takes no advice

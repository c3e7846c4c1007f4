"""POSIX threads."""

import os
from ctypes import PYFUNCTYPE, byref, c_int, c_void_p

from stolon.system.posix.libc import LIBC

LIBRARY = LIBC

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

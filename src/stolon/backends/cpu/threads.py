"""The worker threads. They are native: Python only starts and stops them."""

import ctypes
import os
import threading

import numpy as np

from stolon.backends.cpu.abi import LINE, TRANSFER_KERNELS, PoolField
from stolon.backends.cpu.code import LinkedCode
from stolon.core.dtypes import Array
from stolon.core.errors import DeviceError
from stolon.system import forks
from stolon.system.cores import cpu_quota
from stolon.system.finalisers import finalise
from stolon.system.interrupts import deferred

_LIBC = ctypes.CDLL(None)
_WORD = ctypes.c_int64
_RUN = ctypes.CFUNCTYPE(_WORD, _WORD, _WORD, ctypes.py_object, _WORD, _WORD)


class ThreadPool:
    """`threads` counts the caller's own. `run` is the driver's entry point, and releases the GIL."""

    def __init__(self, threads: int, driver: bytes, priority_gate: int) -> None:
        self.threads, self._priority_gate = threads, priority_gate
        self._code = LinkedCode([driver], ["run", "work", *TRANSFER_KERNELS])
        self.kernels = {name: self._code[name] for name in TRANSFER_KERNELS}
        self.run = _RUN(self._code["run"])
        spacious = np.zeros(PoolField.QUEUES + (threads + 1) * LINE, np.int64)
        self._words = spacious[-spacious.ctypes.data // 8 % LINE :]
        self.address = self._words.ctypes.data
        self._workers: list[ctypes.c_void_p] = []
        self.started, self._starting = False, threading.Lock()
        self.after_fork()
        finalise(self, _stop, self._words, self._workers, self._code)
        forks.watch(self)

    @deferred()
    def start(self) -> None:
        with self._starting:
            while not self.started and len(self._workers) < self.threads - 1:
                worker, queue = ctypes.c_void_p(), PoolField.QUEUES + (len(self._workers) + 1) * LINE
                self._words[queue + 1] = self.address
                work = ctypes.c_void_p(self._code["work"])
                if error := _LIBC.pthread_create(ctypes.byref(worker), None, work, _at(self._words, queue)):
                    raise DeviceError(f"cannot start {self.threads} threads: {os.strerror(error)}")
                self._workers.append(worker)
            self.started = True

    def after_fork(self) -> None:
        """A child starts workers of its own when it first needs them."""
        self.started, self._starting = False, threading.Lock()
        self._workers.clear()
        self._words[:] = 0
        self._words[PoolField.THREADS], self._words[PoolField.TOP_PRIORITY] = (
            self.threads,
            self._priority_gate,
        )
        _LIBC.pthread_mutex_init(_at(self._words, PoolField.MUTEX), None)
        _LIBC.pthread_cond_init(_at(self._words, PoolField.WAKE), None)


def available_cores() -> int:
    """The cores that this process may use, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(min(cores, cpu_quota())))


def _at(words: Array, offset: int) -> ctypes.c_void_p:
    return ctypes.c_void_p(words.ctypes.data + 8 * offset)


def _stop(words: Array, workers: list[ctypes.c_void_p], _keep_alive: LinkedCode) -> None:
    _LIBC.pthread_mutex_lock(_at(words, PoolField.MUTEX))
    words[PoolField.STOP] = 1
    words[PoolField.EPOCH] = -1
    _LIBC.pthread_cond_broadcast(_at(words, PoolField.WAKE))
    _LIBC.pthread_mutex_unlock(_at(words, PoolField.MUTEX))
    while workers:
        _LIBC.pthread_join(workers.pop(), None)

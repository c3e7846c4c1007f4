"""The worker threads. They are native: Python only starts and stops them."""

import ctypes
import threading

import numpy as np

from stolon.backends.cpu.abi import LINE, TRANSFER_KERNELS, PoolField
from stolon.backends.cpu.code import LinkedCode
from stolon.core.dtypes import Array
from stolon.core.errors import DeviceError
from stolon.system import forks
from stolon.system import threads as native
from stolon.system.finalisers import finalise
from stolon.system.interrupts import deferred

_WORD = ctypes.c_void_p  # takes any integer, and a call is a third quicker than with `c_int64`
_RUN = ctypes.CFUNCTYPE(ctypes.c_int64, _WORD, _WORD, ctypes.py_object, _WORD, _WORD)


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
        self._workers: list[int] = []
        self.started, self._starting = False, threading.Lock()
        self.after_fork()
        finalise(self, _stop, self._words, self._workers, self._code)
        forks.watch(self)

    @deferred()
    def start(self) -> None:
        with self._starting:
            while not self.started and len(self._workers) < self.threads - 1:
                queue = PoolField.QUEUES + (len(self._workers) + 1) * LINE
                self._words[queue + 1] = self.address
                try:
                    self._workers.append(native.start(self._code["work"], _at(self._words, queue)))
                except OSError as error:
                    raise DeviceError(f"cannot start {self.threads} threads: {error.strerror}") from error
            self.started = True

    def after_fork(self) -> None:
        """A child starts workers of its own when it first needs them."""
        self.started, self._starting = False, threading.Lock()
        self._workers.clear()
        self._words[:] = 0
        self._words[PoolField.THREADS] = self.threads
        self._words[PoolField.TOP_PRIORITY] = self._priority_gate
        native.init_condition(_at(self._words, PoolField.WAKE), _at(self._words, PoolField.MUTEX))


def _at(words: Array, offset: int) -> int:
    return words.ctypes.data + 8 * offset


def _stop(words: Array, workers: list[int], _keep_alive: LinkedCode) -> None:
    words[PoolField.STOP] = 1
    words[PoolField.EPOCH] = -1
    native.wake_all(_at(words, PoolField.WAKE), _at(words, PoolField.MUTEX))
    while workers:
        native.join(workers.pop())

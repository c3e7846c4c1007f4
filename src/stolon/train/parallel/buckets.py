"""Sums the ranks' gradients, a bucket at a time, while the backward pass goes on."""

import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from stolon.backends.cpu.device import cpu
from stolon.core.dtypes import Array
from stolon.train.parallel.ranks import Ranks
from stolon.train.state import ParameterLayout

BUCKET_BYTES = 2 << 20
MOST_OPEN = 4  # MPI takes memory for each
QUIET_POLLS = 16  # a sum takes several rounds, and each needs a call into MPI


class Reduction:
    """Of one step. Buckets are equal cuts of the flat buffer, and start in its order on every rank."""

    def __init__(self, ranks: Ranks, layout: ParameterLayout, gradients: Array) -> None:
        self._ranks, self._flat, self._starts = ranks, gradients.reshape(-1), layout.starts
        self._size = BUCKET_BYTES // gradients.itemsize
        self._unfinished = np.ones(len(self._starts), bool)
        self._next = 0  # the first element of the next bucket
        self._open: deque[tuple[Any, int, int]] = deque()  # request, bucket, and when it started
        self._lock = threading.Lock()  # segments may run side by side

    def advance(self, outputs: Sequence[int]) -> None:
        """These of the program's outputs are final. It waits for no other rank."""
        with self._lock:
            self._unfinished[[output - 1 for output in outputs if 0 < output <= len(self._starts)]] = False
            ready = self._starts[self._unfinished].min(initial=len(self._flat))
            self._start_before(ready)
            quiet = 0
            while self._open and quiet < QUIET_POLLS:
                quiet += 1
                if self._ranks.is_done(self._open[0][0]):
                    self._retire()
                    self._start_before(ready)
                    quiet = 0

    def finish(self) -> None:
        self._start_before(len(self._flat))
        while self._open:
            self._ranks.wait(self._open[0][0])
            self._retire()
            self._start_before(len(self._flat))

    def _start_before(self, ready: int) -> None:
        while len(self._open) < MOST_OPEN and self._next < len(self._flat):
            if (end := min(self._next + self._size, len(self._flat))) > ready:
                return
            request = self._ranks.start_sum(self._flat[self._next : end])
            self._open.append((request, self._next // self._size, time.perf_counter_ns()))
            self._next = end

    def _retire(self) -> None:
        _, bucket, start = self._open.popleft()
        if trace := cpu().trace:
            trace.span_beside(bucket % MOST_OPEN, "reduce", "all-reduce", start, bucket=bucket)

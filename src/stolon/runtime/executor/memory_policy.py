"""Where runs get their memory. The executable and its actors ask their model's policy for all of it.

There are three: the pool's, which is the default; the caller's own workspace; and `offload`'s, under a limit.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stolon.backends.arrays import AnyArray
from stolon.backends.cpu.device import Device, cpu
from stolon.backends.layout import Sized
from stolon.cache.packs import Place
from stolon.core.dtypes import Array, DType
from stolon.core.errors import MemoryLimitError
from stolon.core.guards import Bindings
from stolon.memory.pool import Pool
from stolon.runtime.executor.linked_segment import Arrays, LinkedSegment
from stolon.runtime.executor.request import NEVER_GIVES_WAY, Prepared, Request, Stop, never
from stolon.system import forks
from stolon.system.interrupts import allowed, deferred
from stolon.system.waits import holding


class MemoryPolicy:
    """The default: a run starts at once, takes what it needs, and finds its weights in place."""

    keeps_weights = True  # on their devices, from the time that a program is linked
    runs_regions = True  # whose workspace grows as the run goes on
    shares_blocks = True  # results that stay in the pool may be cut from their workspace's block

    def __init__(self, pool_on: Callable[[Device], Pool]) -> None:
        self._pool_on, self._host = pool_on, cpu()

    def link(self, executable: Any) -> None:
        """Hears of each new `Executable`."""

    def admission(self, executable: Any, bindings: Bindings) -> Prepared | None:
        """If runs on these sizes have to be admitted, a function that does so and runs them."""
        return None

    def admit_batch(
        self,
        choose: Callable[[], Any],
        inputs: Sequence[Array],
        arrays: Sequence[Array],
        queue: object,
        stop: Stop,
    ) -> object:
        """Waits until the arrays may be uploaded, for a stream or a `queue`. The copies keep the result.

        `choose()` gives the `Executable` that will run on `inputs`, of which they are some, and its bindings.
        """
        return None

    def empty(
        self,
        device: Device,
        shape: Sequence[int],
        dtype: DType,
        owner: object,
        request: Request,
        is_output: bool = False,
    ) -> AnyArray:
        """For a tensor between steps, or an output: NumPy's own memory on the CPU, the pool's on a GPU."""
        if device is self._host:
            return np.empty(shape, dtype)
        return device.empty(self._pool_on(device), shape, dtype, owner)

    def reserve(self, nbytes: Callable[[], int], owner: object, request: Request) -> object:
        """Sets aside what NumPy is about to allocate, for as long as the result lives."""
        return None

    def adopt(self, result: Array, owner: object, request: Request) -> Array:
        """The tensor to keep for an array that NumPy has made."""
        return np.require(result, requirements=("C", "A"))

    def weight(self, mapped: Array, place: Place, request: Request, is_output: bool = False) -> Array:
        """A weight for NumPy to read."""
        return mapped

    def launch(
        self, segment: LinkedSegment, sized: Sized, arrays: Arrays, bindings: Bindings, request: Request
    ) -> None:
        """Drives a segment in a workspace, which is held only meanwhile.

        Each run in flight has its own, and models that run one after another reuse the same.
        """
        workspace = (pool := segment.pool).borrow(sized.workspace_bytes, segment.name)
        try:
            segment.drive(segment.table, sized, workspace.address, arrays, bindings, request)
        finally:
            pool.leave_spare(workspace)
        if self._host.trace:
            pool.stats()  # counts the workspace as free, as the trace should show it


class BoundPolicy(MemoryPolicy):
    """The workspace is the caller's buffer, which runs take in turns."""

    runs_regions = shares_blocks = False

    def __init__(self, pool_on: Callable[[Device], Pool], buffer: Array) -> None:
        super().__init__(pool_on)
        self.after_fork()
        forks.watch(self)
        self.move_to(buffer)

    def after_fork(self) -> None:
        self._turn = threading.Lock()

    @deferred()
    def move_to(self, buffer: Array) -> None:
        """Takes a turn too, since the new buffer may be the old one."""
        with holding(self._turn, never):
            self.buffer, self._address = buffer, buffer.ctypes.data

    @deferred()
    def launch(
        self, segment: LinkedSegment, sized: Sized, arrays: Arrays, bindings: Bindings, request: Request
    ) -> None:
        # To pause with the buffer would keep the more urgent run waiting for ever.
        request = request._replace(priority=NEVER_GIVES_WAY)
        with holding(self._turn, request.stop), allowed():
            if (nbytes := sized.workspace_bytes) > (size := self.buffer.nbytes):
                problem = f"a workspace of {nbytes:,} bytes is needed, and the bound one has {size:,}"
                raise MemoryLimitError(f"{segment.name}: {problem}; bind a larger one", nbytes)
            segment.drive(segment.table, sized, self._address, arrays, bindings, request)

"""The memory that a segment works in. It is held only while the segment's kernels run."""

import threading
from collections.abc import Callable

from stolon.core.dtypes import Array
from stolon.core.errors import MemoryLimitError
from stolon.memory.pool import Block, Pool
from stolon.runtime.executor.request import Stop, never
from stolon.system import forks
from stolon.system.interrupts import allowed, deferred
from stolon.system.waits import holding


class PooledWorkspaces:
    """Each run in flight has its own, and models that run one after another reuse the same."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self.give_back = pool.leave_spare

    def borrow(self, nbytes: int, owner: object) -> Block:
        if (spare := self._pool.take_spare()) is not None:
            if spare.size >= nbytes:
                return spare
            self._pool.free(spare)
        return self._pool.allocate(nbytes, owner)


class BoundWorkspace:
    """The caller's buffer, which runs take in turns."""

    def __init__(self, buffer: Array) -> None:
        self.after_fork()
        forks.watch(self)
        self.move_to(buffer)

    def after_fork(self) -> None:
        self._turn = threading.Lock()

    @deferred()
    def move_to(self, buffer: Array) -> None:
        """Takes a turn too, since the new buffer may be the old one."""
        with holding(self._turn, never):
            self._buffer, self._block = buffer, Block(buffer.ctypes.data, buffer.nbytes, 0)

    @deferred()
    def lend(self, nbytes: int, owner: object, stop: Stop, work: Callable[[int], None]) -> None:
        """Waits for a turn, and calls `work` with the address."""
        with holding(self._turn, stop), allowed():
            if nbytes > (size := self._block.size):
                problem = f"a workspace of {nbytes:,} bytes is needed, and the bound one has {size:,}"
                raise MemoryLimitError(f"{owner}: {problem}; bind a larger one", nbytes)
            work(self._block.address)

"""The memory that a segment works in. It is held only while the segment's kernels run."""

import threading

from stolon.core import forks
from stolon.core.dtypes import Array
from stolon.core.errors import MemoryLimitError
from stolon.core.limits import POLL_SECONDS
from stolon.memory.pool import Block, Pool
from stolon.runtime.request import Stop


class PooledWorkspaces:
    """Each run in flight has its own, and models that run one after another reuse the same."""

    exclusive = False

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self.give_back = pool.leave_spare

    def take(self, nbytes: int, owner: object, stop: Stop) -> Block:
        if (spare := self._pool.take_spare()) is not None:
            if spare.size >= nbytes:
                return spare
            self._pool.free(spare)
        return self._pool.allocate(nbytes, owner)


class BoundWorkspace:
    """The caller's buffer, which runs take in turns."""

    exclusive = True

    def __init__(self, buffer: Array) -> None:
        self.after_fork()
        forks.watch(self)
        self.move_to(buffer)

    def after_fork(self) -> None:
        self._turn = threading.Lock()

    def move_to(self, buffer: Array) -> None:
        """Takes a turn too, since the new buffer may be the old one."""
        with self._turn:
            self._buffer, self._block = buffer, Block(buffer.ctypes.data, buffer.nbytes, 0)

    def take(self, nbytes: int, owner: object, stop: Stop) -> Block:
        while not self._turn.acquire(timeout=POLL_SECONDS):
            stop()
        if nbytes > (size := self._block.size):
            self._turn.release()
            problem = f"{owner}: a workspace of {nbytes:,} bytes is needed, and the bound one has {size:,}"
            raise MemoryLimitError(f"{problem}; bind a larger one", nbytes)
        return self._block

    def give_back(self, block: Block) -> None:
        self._turn.release()

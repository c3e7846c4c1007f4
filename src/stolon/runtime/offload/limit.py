"""What the models of a runtime share in order to keep a memory limit."""

import errno
import weakref
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from stolon.backends.cpu.device import Device, cpu
from stolon.core.errors import DeviceError, MemoryLimitError
from stolon.core.sizes import format_size
from stolon.memory.pool import Pool, paged
from stolon.runtime.offload.budget import Budget, Use
from stolon.runtime.offload.weight_cache import WeightCache
from stolon.system import file_io, forks, nameless


class Limit:
    """One budget covers all devices together, so no run holds room on one while it waits for another."""

    def __init__(self, nbytes: int, pool: Pool, swap_folder: Path) -> None:
        self.budget, self._pool, self._swap_folder = Budget(nbytes), pool, swap_folder
        self.weight_caches: dict[Device, WeightCache] = {}
        self.cover(cpu(), pool)
        forks.watch(self)

    def cover(self, device: Device, pool: Pool) -> None:
        self.weight_caches[device] = WeightCache(device, pool)
        _cap(pool, self.budget.limit, self.weight_caches[device])

    def drop_weights(self, keys: Collection[str]) -> None:
        for cache in list(self.weight_caches.values()):
            cache.drop(keys)

    def after_fork(self) -> None:
        """What the parent's runs had in the pool is never freed here. Its pages are the parent's."""
        if not self.budget.restart():
            return
        self._pool.after_fork()  # its own turn may come later
        while self.weight_caches[cpu()].drop_oldest():
            pass
        _cap(self._pool, self._pool.stats().used + self.budget.room(Use.KEPT), self.weight_caches[cpu()])

    def charge_file(self, nbytes: int) -> object:
        """Counts a file of weights that lies in memory, for as long as the result lives."""
        nbytes, room = paged(nbytes), self.budget.room(Use.KEPT, Use.SUBMITTED)
        if nbytes > room:
            raise MemoryLimitError(
                "no folder on a disk can be written, so the model's weights would stay in memory, and they "
                f"take more than the {format_size(room)} that the memory_limit leaves. Set STOLON_CACHE_DIR "
                "to a writable folder, fill the cache beforehand with `stolon compile`, or raise the limit",
                self.budget.limit - room + 2 * nbytes,  # more may follow, and a run needs room as well
            )
        return self.keep(nbytes, "weights that no disk can take")

    def keep(self, nbytes: int, owner: str) -> object:
        """Counts memory that lies outside the pool, for as long as the result lives."""
        return self.budget.keep(nbytes), self._pool.charge(nbytes, owner)

    @contextmanager
    def swap_file(self, nbytes: int) -> Iterator[int]:
        """A descriptor. The file has no name, so nothing is left of it however the process ends."""
        if not nbytes:
            yield -1
            return
        folder = self._swap_folder
        with ExitStack() as stack:
            try:
                if (file := nameless.on_disk(folder)) is None:  # to swap to memory would save nothing
                    raise OSError(errno.EROFS, "neither it nor any other folder on a disk can be written")
                file_io.reserve(stack.enter_context(file).fileno(), nbytes)
            except OSError as error:
                raise DeviceError(
                    f"cannot swap {format_size(nbytes)} to {folder}: {error.strerror}. Free some space, "
                    "set STOLON_CACHE_DIR to another folder, or raise memory_limit"
                ) from error
            yield file.fileno()


def _cap(pool: Pool, nbytes: int, cache: WeightCache) -> None:
    drop_oldest = weakref.WeakMethod(cache.drop_oldest)
    pool.limit_to(nbytes, lambda: bool((drop := drop_oldest()) and drop()))

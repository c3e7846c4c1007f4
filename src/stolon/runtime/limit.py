"""What the models of a runtime share in order to keep a memory limit."""

import os
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from stolon.core.errors import DeviceError
from stolon.core.sizes import format_size
from stolon.memory.budget import Budget
from stolon.memory.pool import Pool
from stolon.runtime.shelves import Shelves


class Limit:
    def __init__(self, nbytes: int, pool: Pool, swap_folder: Path) -> None:
        self.budget, self.shelves, self._swap_folder = Budget(nbytes), Shelves(pool), swap_folder
        drop_oldest = weakref.WeakMethod(self.shelves.drop_oldest)
        pool.limit_to(nbytes, lambda: bool((drop := drop_oldest()) and drop()))

    @contextmanager
    def swap_file(self, nbytes: int) -> Iterator[int]:
        """A descriptor. The file has no name, so nothing is left of it however the process ends."""
        if not nbytes:
            yield -1
            return
        import tempfile  # slow to import

        # The system's own temporary folder is often memory.
        folder = self._swap_folder if os.access(self._swap_folder, os.W_OK) else tempfile.gettempdir()
        with ExitStack() as stack:
            try:
                file = stack.enter_context(tempfile.TemporaryFile(dir=folder))
                os.posix_fallocate(file.fileno(), 0, nbytes)
            except OSError as error:
                raise DeviceError(
                    f"cannot swap {format_size(nbytes)} to {folder}: {error.strerror}. Free some space, "
                    "set STOLON_CACHE_DIR to another folder, or raise memory_limit"
                ) from error
            yield file.fileno()

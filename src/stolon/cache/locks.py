"""The cache's locks. A shared one means "in use", and a file is evicted only under an exclusive one."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import FileIO
from pathlib import Path

from stolon.cache.folder import DamagedError, Folder
from stolon.system import file_access, forks
from stolon.system.file_access import close_locked, open_locked, others_can_write
from stolon.system.interrupts import POLL_SECONDS


def use(path: Path) -> FileIO:
    """Open a file to read, keeping it from eviction while it stays open."""
    file = open_locked(path, "r", shared=True)
    if others_can_write(file.fileno()):
        file.close()
        raise DamagedError(path)
    return file


def remove(path: Path) -> None:
    """Remove a file where that is allowed, in use or not."""
    with suppress(OSError):
        file_access.remove(path)


def remove_if_idle(path: Path) -> int:
    """Remove a file unless it is in use, and return the bytes freed."""
    mode = "r+" if os.access(path, os.W_OK) else "r"  # NFS gives exclusive locks only to writers.
    try:
        with open_locked(path, mode):
            size = path.stat().st_size
            file_access.remove(path)
    except OSError:
        return 0
    return size


@contextmanager
def exclusively(folder: Folder, name: str, stop: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Hold a named lock, which is not re-entrant. Where nothing can be written, nothing is held.

    `stop` may end the wait, by raising.
    """
    path = folder.file(name, "lock")
    with ExitStack() as held:
        while _is_taken(folder, path, held):
            time.sleep(POLL_SECONDS)
            forks.give_way(stop)
        yield


def _is_taken(folder: Folder, path: Path, held: ExitStack) -> bool:
    """By another. If it is not, it is now `held`."""
    try:
        folder.create()
        held.callback(close_locked, open_locked(path, "a"))
        held.callback(remove, path)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False

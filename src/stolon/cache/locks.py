"""File locks. A shared lock means "in use", and a file is evicted only under an exclusive one.

These are `flock`s, which belong to an open file and not to a process. So they order threads too,
and the kernel releases them when their holder dies. They lie on the data files themselves, which
`filelock` cannot do with shared locks; and its import would slow every warm start.
"""

import fcntl
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import FileIO
from pathlib import Path

from stolon.cache.folder import DamagedError, Folder, others_can_write
from stolon.core.limits import POLL_SECONDS
from stolon.system import forks


def open_locked(path: Path, mode: str, lock: int) -> FileIO:
    """Open and lock the file that `path` names once the lock is held. A new file is private."""
    while True:
        with ExitStack() as on_failure:
            file = FileIO(path, mode, opener=lambda name, flags: os.open(name, flags, 0o600))
            on_failure.enter_context(file)
            fcntl.flock(file, lock)
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    on_failure.pop_all()
                    return file


def use(path: Path) -> FileIO:
    """Open a file to read, keeping it from eviction while it stays open."""
    file = open_locked(path, "r", fcntl.LOCK_SH | fcntl.LOCK_NB)
    if others_can_write(file.fileno()):
        file.close()
        raise DamagedError(path)
    return file


def release(file: FileIO) -> None:
    """Unlock and close. Closing alone would leave the lock with a mapping or a forked child."""
    with file, suppress(OSError):
        fcntl.flock(file, fcntl.LOCK_UN)


def remove(path: Path) -> None:
    """Remove a file where that is allowed, in use or not."""
    with suppress(OSError):
        path.unlink()


def remove_if_idle(path: Path) -> int:
    """Remove a file unless it is in use, and return the bytes freed."""
    mode = "r+" if os.access(path, os.W_OK) else "r"  # NFS gives exclusive locks only to writers.
    try:
        with open_locked(path, mode, fcntl.LOCK_EX | fcntl.LOCK_NB):
            size = path.stat().st_size
            path.unlink()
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
        held.callback(release, open_locked(path, "a", fcntl.LOCK_EX | fcntl.LOCK_NB))
        held.callback(remove, path)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False

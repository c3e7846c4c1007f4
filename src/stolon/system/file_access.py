"""Who else can get at a file: its locks, its name, and its ownership.

A lock belongs to an open file and not to a process. So locks order threads too, and the kernel releases them
when their holder dies. `filelock` cannot put a shared lock on a data file, and its import would add 16 ms to
a warm start of 300.
"""

import os
from contextlib import ExitStack, suppress
from io import FileIO
from pathlib import Path

from stolon.system.native import files as native

# What `open_file` has open can be removed and replaced, on Windows too.
open_file, remove, replace = native.open_file, native.remove, native.replace
others_can_write = native.others_can_write


def open_locked(path: Path, mode: str, *, shared: bool = False, wait: bool = False) -> FileIO:
    """Open and lock the file that `path` names once the lock is held.

    Another's lock raises `BlockingIOError`, unless this is to `wait`.
    """
    while True:
        with ExitStack() as on_failure:
            file = on_failure.enter_context(open_file(path, mode))
            native.lock(file.fileno(), shared, wait)
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    on_failure.pop_all()
                    return file


def close_locked(file: FileIO) -> None:
    """Unlock and close. Closing alone would leave the lock with a mapping or a forked child."""
    with file, suppress(OSError):
        native.unlock(file.fileno())

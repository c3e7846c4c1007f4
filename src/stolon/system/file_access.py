"""Who else can get at a file: its locks, and its ownership.

A lock belongs to an open file and not to a process. So locks order threads too, and the kernel releases them
when their holder dies. `filelock` cannot put a shared lock on a data file, and its import would add 16 ms to
a warm start of 300.
"""

import fcntl
import os
import stat
from contextlib import ExitStack, suppress
from io import FileIO
from pathlib import Path


def open_locked(path: Path, mode: str, *, shared: bool = False, wait: bool = False) -> FileIO:
    """Open and lock the file that `path` names once the lock is held. A new file is private.

    Another's lock raises `BlockingIOError`, unless this is to `wait`.
    """
    while True:
        with ExitStack() as on_failure:
            file = FileIO(path, mode, opener=lambda name, flags: os.open(name, flags, 0o600))
            on_failure.enter_context(file)
            fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    on_failure.pop_all()
                    return file


def close_locked(file: FileIO) -> None:
    """Unlock and close. Closing alone would leave the lock with a mapping or a forked child."""
    with file, suppress(OSError):
        fcntl.flock(file, fcntl.LOCK_UN)


def others_can_write(file: Path | int) -> bool:
    """Whether anyone but this user and root can change a file, given by its path or descriptor."""
    status = os.fstat(file) if isinstance(file, int) else file.stat()
    exposed = (
        status.st_uid not in (0, os.geteuid())
        or status.st_mode & stat.S_IWOTH
        or (status.st_mode & stat.S_IWGRP and not _has_private_group(status))
    )
    return bool(exposed) and not os.statvfs(file).f_flag & os.ST_RDONLY


def _has_private_group(status: os.stat_result) -> bool:
    # Many systems give each user a group of one and a umask of 002, so a plain `mkdir` is group-writable.
    import grp
    import pwd

    try:
        owner, group = pwd.getpwuid(status.st_uid), grp.getgrgid(status.st_gid)
    except KeyError:
        return False
    return group.gr_name == owner.pw_name and set(group.gr_mem) <= {owner.pw_name}

"""Paths, and files that appear at them whole or not at all, even if the power fails."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from stolon.core.errors import InputError, StolonError
from stolon.system.finalisers import finalise
from stolon.system.interrupts import deferred
from stolon.system.native import files as native

_MOST_SOCKET_PATH_BYTES = 103  # 107 on Linux, and this on macOS

sync = native.sync  # a file or a folder, to the disk


@contextmanager
def replacing(path: Path, prefix: str = ".stolon-", *, through_link: bool = True) -> Iterator[Path]:
    """Yield a temporary path, whose file replaces `path` if nothing fails. A bad path is refused at once.

    It lies in a folder of its own, whose name starts with `prefix`.
    """
    check_writable(path, through_link=through_link)
    target = expanded(path)
    if is_stream(target):
        yield target
        return
    target = _destination(target, through_link)
    with ExitStack() as staging:
        with deferred(), writing(path):
            folder = tempfile.mkdtemp(prefix=prefix, dir=target.parent)
            staging.callback(finalise(staging, _remove_folder, folder, os.getpid()))
        temporary = Path(folder, target.name)
        yield temporary
        with suppress(OSError):  # there may be no such file, or no modes where it lies
            shutil.copymode(target, temporary)
        with writing(path):
            sync(temporary)
            native.replace(temporary, target)
            with suppress(PermissionError):  # a folder may be writable and not readable
                sync(target.parent)


def _remove_folder(folder: str, process: int) -> None:
    if process == os.getpid():  # a `TemporaryDirectory` would go when a forked child exits
        shutil.rmtree(folder, ignore_errors=True)


def check_writable(path: Path, *, through_link: bool = True) -> None:
    """Refuse a path that `replacing` would, so that the work need not be done first."""
    target = expanded(path)
    try:
        if target.is_dir():
            raise InputError(f"cannot write {path}: it is a folder")
        if is_stream(target):
            return
        target = _destination(target, through_link)
        native.nameless_file(target.parent).close()
        if target.exists() and not target.is_symlink() and not os.access(target, os.W_OK):
            raise InputError(f"cannot write {path}: it is read-only")  # though a rename would not mind
    except FileNotFoundError as error:
        raise InputError(f"cannot write {path}: {error.strerror}: {target.parent}") from error
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error


def is_stream(path: Path) -> bool:
    """A pipe or a device is written to, never replaced."""
    return path.exists() and not path.is_file()


def _destination(path: Path, through_link: bool) -> Path:
    return Path(os.path.realpath(path)) if through_link else path.absolute()  # `resolve` raises on a loop


@contextmanager
def writing(path: Path, *failures: type[Exception]) -> Iterator[None]:
    """Name the file in an error of the system's, such as a full disk, or in one of `failures`."""
    caught: tuple[type[Exception], ...] = (OSError, *failures)
    try:
        yield
    except StolonError:  # a `Timeout` is an `OSError` too
        raise
    except caught as error:
        raise StolonError(f"cannot write {path}: {getattr(error, 'strerror', None) or error}") from error


def as_path(name: str, given: object) -> Path:
    text = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(text, str) or not text or "\0" in text:
        raise InputError(f"{name} must be a path, not {given!r}")
    return expanded(text).absolute()


def expanded(path: str | Path) -> Path:
    """With `~` as the home folder. `Path.expanduser` raises on a name such as `~old.npz`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def socket_folder(name_bytes: int) -> str | None:
    """A new folder that only this user can enter, whose path leaves room for a Unix socket's name.

    None on Windows, where ZeroMQ has no such sockets.
    """
    if sys.platform == "win32":
        return None
    for parent in (tempfile.gettempdir(), "/tmp", "/var/tmp", "/dev/shm"):
        with suppress(OSError):
            folder = tempfile.mkdtemp(prefix="stolon-", dir=parent)
            if len(os.fsencode(folder)) + 1 + name_bytes <= _MOST_SOCKET_PATH_BYTES:
                return folder
            Path(folder).rmdir()
    raise StolonError("cannot make a folder for sockets: set TMPDIR to a writable folder with a short path")

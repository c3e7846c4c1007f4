"""Child processes that run this Python, and that do not outlive this process."""

import ctypes
import os
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from stolon.system import forks
from stolon.system.interrupts import deferred
from stolon.system.libc import LIBC

_PR_SET_PDEATHSIG = 1


def start_python(*arguments: str, environment: Mapping[str, str], **options: Any) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", *arguments],
        stdin=subprocess.PIPE,
        env={**os.environ, **environment},
        # Out of Ctrl-C's reach, and hung up by the system if it is orphaned while frozen.
        # A new session would also escape this process's `nice`.
        process_group=0,
        **options,
    )


class Child:
    """One of Stolon's modules as a program. Its standard input is a lifeline, and ends with this process."""

    def __init__(self, module: str, *arguments: str, environment: Mapping[str, str], **streams: Any) -> None:
        environment = {**environment, "PYTHONPATH": _search_path()}
        self._process = start_python("-m", module, *arguments, environment=environment, bufsize=0, **streams)
        assert self._process.stdin
        self._lifeline, self.stdout, self._lock = self._process.stdin, self._process.stdout, threading.Lock()
        forks.watch(self)

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        self._lifeline.close()
        self._process.returncode = 0  # it is not this process's to kill or to wait for

    def send(self, line: str) -> None:
        with self._lock, suppress(BrokenPipeError, ValueError):  # it has ended, which `ending` tells
            self._lifeline.write(f"{line}\n".encode())

    @deferred()  # or `poll` may keep a lock that `kill` needs
    def ending(self) -> str | None:
        if (status := self._process.poll()) is None:
            return None
        if status >= 0:
            return f"exited with status {status}"
        return f"was killed by {next((x.name for x in signal.Signals if x == -status), f'signal {-status}')}"

    def close(self, seconds: float) -> None:
        """It has that long to end by itself."""
        self._lifeline.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        self.kill()

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
        self._lifeline.close()


def _search_path() -> str:
    """This process's own, less what depends on the working directory, which may have changed."""
    folders, home = [x for x in sys.path if Path(x).is_absolute()], str(Path(__file__).parents[2])
    return os.pathsep.join(folders if home in folders else [home, *folders])


def wake_when_orphaned() -> None:
    """For a `Child` to call, so that it lives to tidy up even if it is stopped when its parent ends."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # a stopped orphan is sent it
    if prctl := getattr(LIBC, "prctl", None):
        prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGCONT))


def freeze(process: subprocess.Popen[bytes]) -> None:
    process.send_signal(signal.SIGSTOP)


def thaw(process: subprocess.Popen[bytes]) -> None:
    process.send_signal(signal.SIGCONT)


def peak_memory(pid: int | None = None) -> int:
    """A process's most resident bytes. `getrusage` would count its parent's peak too, and psutil has none."""
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid or 'self'}/status").read_text())
    return int(kibibytes) * 1024

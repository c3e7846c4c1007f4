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
from typing import Any, BinaryIO

from stolon.system import forks
from stolon.system.interrupts import deferred

_PR_SET_PDEATHSIG = 1


def start_python(*arguments: str, environment: Mapping[str, str], **options: Any) -> subprocess.Popen[bytes]:
    """Out of Ctrl-C's reach, and hung up by the system if it is orphaned while frozen."""
    if sys.platform == "win32":
        options["creationflags"] = subprocess.CREATE_NEW_PROCESS_GROUP
    else:
        options["process_group"] = 0  # a new session would also escape this process's `nice`
    command, variables = [sys.executable, "-P", *arguments], {**os.environ, **environment}
    return subprocess.Popen(command, stdin=subprocess.PIPE, env=variables, **options)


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
        with self._lock, suppress(OSError, ValueError):  # it has ended, which `ending` tells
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


def take_lifeline() -> BinaryIO:
    """A `Child`'s standard input. The child then lives to tidy up, even if it is stopped when that ends."""
    if sys.platform != "win32":
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # a stopped orphan is sent it
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGCONT))
    # On Windows a library that is being loaded looks at the standard input, and would wait behind a reader.
    lifeline = os.fdopen(os.dup(0), "rb")
    with Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    return lifeline


def set_frozen(process: subprocess.Popen[bytes], is_frozen: bool) -> None:
    if sys.platform == "win32":
        for member in _with_children(process.pid) if process.poll() is None else ():
            (member.suspend if is_frozen else member.resume)()
    else:
        process.send_signal(signal.SIGSTOP if is_frozen else signal.SIGCONT)


def peak_memory(pid: int | None = None) -> int:
    """A process's most resident bytes. Of another process, macOS tells only how many it has now."""
    if sys.platform == "linux":  # where `getrusage` would count the parent's peak too, and psutil has none
        (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid or 'self'}/status").read_text())
        return int(kibibytes) * 1024
    if sys.platform == "darwin" and pid is None:
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return max(int(getattr(usage := x.memory_info(), "peak_wset", usage.rss)) for x in _with_children(pid))


def _with_children(pid: int | None) -> list[Any]:
    """On Windows, a virtual environment's Python only starts the real one."""
    import psutil

    return [process := psutil.Process(pid), *(process.children() if pid else ())]

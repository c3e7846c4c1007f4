"""Workers as processes on this machine. Run as a module, it is one of them."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path

from stolon.core.errors import WorkerError
from stolon.system import forks
from stolon.system.interrupts import deferred

_PR_SET_PDEATHSIG = 1


class LocalLauncher:
    host: str | None = None

    def start(self, stage: int, bootstrap: str) -> "LocalProcess":
        try:
            return LocalProcess(stage, bootstrap)
        except OSError as error:
            raise WorkerError(f"cannot start the worker of stage {stage}: {error}") from error

    def close(self) -> None:
        pass


class LocalProcess:
    """Its standard input is a lifeline: the bootstrap comes through it, and it ends when the owner does."""

    def __init__(self, stage: int, bootstrap: str, host: str | None = None) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, f"stage-{stage}", host or ""],  # the stage is for `ps`
            bufsize=0,
            stdin=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": search_path(), "TERM": "dumb"},  # progress bars would collide
            process_group=0,  # out of Ctrl-C's reach. A new session would also escape the owner's `nice`
        )
        assert self._process.stdin
        self._lifeline = self._process.stdin
        forks.watch(self)
        with suppress(BrokenPipeError):  # `ending` tells
            self._lifeline.write(f"{bootstrap}\n".encode())

    def after_fork(self) -> None:
        self._lifeline.close()
        self._process.returncode = 0  # it is not this process's to kill or to wait for

    @deferred()  # or `poll` may keep a lock that `kill` needs
    def ending(self) -> str | None:
        if (status := self._process.poll()) is None:
            return None
        if status >= 0:
            return f"exited with status {status}"
        return f"was killed by {next((x.name for x in signal.Signals if x == -status), f'signal {-status}')}"

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
        self._lifeline.close()


def search_path() -> str:
    """The owner's own, less what depends on the working directory, which may have changed."""
    folders, home = [x for x in sys.path if Path(x).is_absolute()], str(Path(__file__).parents[2])
    return os.pathsep.join(folders if home in folders else [home, *folders])


def main() -> None:
    from stolon.distributed.workers.worker import abandon, serve

    def outlive_nobody() -> None:
        os.read(sys.stdin.fileno(), 1)
        abandon(bootstrap)
        os._exit(0)

    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # a stopped orphan is sent it, and must live to tidy up
    if prctl := getattr(ctypes.CDLL(None), "prctl", None):
        prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGCONT))  # a stopped worker wakes, and tidies up
    if bootstrap := sys.stdin.readline():
        lifeline = threading.Thread(target=outlive_nobody, name="stolon-lifeline", daemon=True)
        lifeline.start()
        try:
            serve(bootstrap, sys.argv[2] or None)
        except Exception:
            lifeline.join(1)  # if the owner has gone, that was the cause
            traceback.print_exc()
        os._exit(1)  # whatever its other threads are doing


if __name__ == "__main__":
    main()

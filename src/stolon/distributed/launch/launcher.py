"""Starts worker processes on this machine. A cluster's launcher is a subclass."""

from typing import Protocol

from stolon.core.errors import WorkerError
from stolon.system.processes import Child


class Process(Protocol):
    """One worker's process, as its launcher sees it. Neither method may block for long."""

    def ending(self) -> str | None:
        """How it ended, such as "was killed by SIGKILL", or None if it is starting, running or stopped."""

    def kill(self) -> None:
        """End it, even if it is stopped. It may have ended already."""


class Launcher:
    host: str | None = None  # the owner's address on the workers' network, or None if all are local processes

    def start(self, stage: int, bootstrap: str) -> Process:
        """Have a new process run `workers/worker.py`, and return at once.

        `bootstrap` holds the job's keys, so it must not appear in a command line or a log.
        A stage is started again after a failure, when its earlier process has been killed.
        """
        try:
            return start_worker(stage, bootstrap)
        except OSError as error:
            raise WorkerError(f"cannot start the worker of stage {stage}: {error}") from error

    def close(self) -> None:
        """Give back what was reserved. Every process has been killed."""


def start_worker(stage: int, bootstrap: str, host: str = "") -> Child:
    """The stage is named only for `ps`. The terminal is dumb, or the workers' progress bars would collide."""
    worker = Child("stolon.distributed.workers.worker", f"stage-{stage}", host, environment={"TERM": "dumb"})
    worker.send(bootstrap)
    return worker

"""What starts and ends worker processes: this machine, or a cluster."""

from collections.abc import Sequence
from typing import Protocol

from stolon.distributed.launch.local import LocalLauncher
from stolon.distributed.launch.ray_launcher import RayLauncher


class Process(Protocol):
    """One worker's process, as its launcher sees it. Neither method may block for long."""

    def ending(self) -> str | None:
        """How it ended, such as "was killed by SIGKILL", or None if it is starting, running or stopped."""

    def kill(self) -> None:
        """End it, even if it is stopped. It may have ended already."""


class Launcher(Protocol):
    host: str | None  # the owner's address on the workers' network, or None if all are local processes

    def start(self, stage: int, bootstrap: str) -> Process:
        """Have a new process run `workers/worker.py`, and return at once.

        `bootstrap` holds the job's keys, so it must not appear in a command line or a log.
        A stage is started again after a failure, when its earlier process has been killed.
        """

    def close(self) -> None:
        """Give back what was reserved. Every process has been killed."""


def new_launcher(cluster: str | None, devices: Sequence[str], threads: int | None) -> Launcher:
    """`devices` has a name for each stage. `threads` is for each stage, and None leaves it to the workers."""
    return LocalLauncher() if cluster is None else RayLauncher(cluster, devices, threads)

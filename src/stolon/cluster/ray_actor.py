"""The Ray actor of a stage. Its worker is a child process, so that a stopped one can be killed."""

import os
from importlib import metadata

import ray

from stolon.cluster.local import LocalProcess


def version() -> str:
    try:
        return metadata.version("stolon")
    except metadata.PackageNotFoundError:
        return "unknown"  # a source folder on the path


def node_address() -> str:
    """What Ray was started with. It is only looked for, on the network, by a process that has not joined."""
    return str(ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]


class StageActor:
    def __init__(self, stage: int) -> None:
        self._stage = stage
        self._process: LocalProcess | None = None
        self._cores = sorted(os.sched_getaffinity(0))

    def start(self, bootstrap: str, share: int, shares: int) -> None:
        """The worker inherits one of `shares` parts of this node's cores."""
        self.kill()  # the request for that is lost if the link was down
        os.sched_setaffinity(0, self._cores[share::shares] or self._cores)
        self._process = LocalProcess(self._stage, bootstrap, node_address())

    def ending(self) -> str | None:
        return self._process.ending() if self._process else "was lost when Ray restarted its actor"

    def kill(self) -> None:
        if self._process:
            self._process.kill()

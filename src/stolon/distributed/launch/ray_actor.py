"""The Ray actor of a stage. Its worker is a child process, so that a stopped one can be killed."""

from importlib import metadata

import ray

from stolon.distributed.launch.launcher import start_worker
from stolon.system.cores import affinity, set_affinity
from stolon.system.processes import Child


def version() -> str:
    try:
        return metadata.version("stolon")
    except metadata.PackageNotFoundError:
        return "unknown"  # a source folder on the path


def node_address() -> str:
    """What Ray was started with. It is only looked for, on the network, by a process that has not joined."""
    return str(ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]


class StageActor:
    """Ray may retry calls out of order, so each has the number of the process that it is about."""

    def __init__(self, stage: int) -> None:
        self._stage, self._number = stage, -1
        self._process: Child | None = None
        self._cores = affinity()

    def start(self, number: int, bootstrap: str, share: int, shares: int) -> None:
        """The worker inherits one of `shares` parts of this node's cores."""
        if number <= self._number:
            return
        self.kill(number)
        self._number = number
        set_affinity(self._cores[share::shares] or self._cores)
        self._process = start_worker(self._stage, bootstrap, node_address())

    def ending(self) -> str | None:
        if self._process is None:
            return "was lost when Ray restarted its actor"
        return (ending := self._process.ending()) and f"on {node_address()} {ending}"

    def kill(self, number: int) -> None:
        if self._process and self._number <= number:
            self._process.kill()

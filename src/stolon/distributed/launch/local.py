"""Workers as processes on this machine."""

from stolon.core.errors import WorkerError
from stolon.system.processes import Child


class LocalLauncher:
    host: str | None = None

    def start(self, stage: int, bootstrap: str) -> Child:
        try:
            return start_worker(stage, bootstrap)
        except OSError as error:
            raise WorkerError(f"cannot start the worker of stage {stage}: {error}") from error

    def close(self) -> None:
        pass


def start_worker(stage: int, bootstrap: str, host: str = "") -> Child:
    """The stage is named only for `ps`. The terminal is dumb, or the workers' progress bars would collide."""
    worker = Child("stolon.distributed.workers.worker", f"stage-{stage}", host, environment={"TERM": "dumb"})
    worker.send(bootstrap)
    return worker

"""An engine in a process of its own, frozen except while it is timed."""

import pickle
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from stolon.cli.timing import worker
from stolon.core.dtypes import Array
from stolon.core.errors import StolonError
from stolon.system.processes import peak_memory, set_frozen, start_python


@dataclass(frozen=True)
class TimingJob:
    model: str
    feeds: Mapping[str, Array]
    options: Mapping[str, Any]  # for `stolon.load`; the peers take `threads`, and OpenVINO `precision`
    environment: Mapping[str, str] = field(default_factory=dict)
    script: str = worker.__file__  # or another that calls `worker.main`, with engines of its own


class Engine:
    def __init__(self, name: str, job: TimingJob, process: subprocess.Popen[bytes]) -> None:
        self.name = name
        self._process = process
        self.outputs: list[Array] = self._ask((name, job.model, job.feeds, job.options))

    def take_turn(self, seconds: float) -> tuple[float, int]:
        """Run for about `seconds`. Return the median latency, and the peak memory so far."""
        return self._ask(seconds), peak_memory(self._process.pid)

    def _ask(self, request: object) -> Any:
        process = self._process
        assert process.stdin
        assert process.stdout
        set_frozen(process, False)
        try:
            worker.send(request, process.stdin)
            reply = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            raise StolonError(f"{self.name} died with the exit status {process.wait()}") from error
        if isinstance(reply, Exception):
            raise StolonError(f"{self.name} failed: {reply}")
        # Idle thread pools spin, and would take cores from the engine whose turn is next.
        set_frozen(process, True)
        return reply


@contextmanager
def start(name: str, job: TimingJob) -> Iterator[Engine]:
    """Start an engine, and wait for its first result."""
    with start_python(job.script, environment=job.environment, stdout=subprocess.PIPE) as process:
        try:
            yield Engine(name, job, process)
        finally:
            process.kill()


def run_once(name: str, job: TimingJob) -> list[Array]:
    with start(name, job) as engine:
        return engine.outputs

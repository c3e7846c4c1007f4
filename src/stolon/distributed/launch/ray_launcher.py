"""Workers on a Ray cluster.

Ray's driver is a child process. In the owner, it could not be given a deadline, would replace signal handlers
and the user's own Ray session, and would end the whole process on losing the cluster's head.
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from stolon.core.errors import InputError, StolonError, WorkerError
from stolon.distributed.launch.launcher import Launcher
from stolon.system.extras import pip_install
from stolon.system.interrupts import allowed
from stolon.system.processes import Child

JOIN_SECONDS = 30
PLACE_SECONDS = 120  # a session's `runtime_env` may have packages to install
EXIT_SECONDS = 5
_PROGRAM = "stolon.distributed.launch.ray_driver"
_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this stops Ray from opening a socket towards a public address to learn its own.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


class RayLauncher(Launcher):
    """`devices` has a name for each stage. `threads` is for each stage, and None leaves it to the workers."""

    def __init__(self, cluster: str, devices: Sequence[str], threads: int | None) -> None:
        if find_spec("ray") is None:
            raise StolonError(f"a cluster needs Ray: {pip_install('stolon[ray]')}")
        _check_address(cluster)
        bundles = [_bundle(device, threads) for device in devices]
        self._job = {**_session(cluster), "bundles": bundles, "divide_cores": threads is None}
        self._numbers = itertools.count()
        self._driver = _Driver(self._job)
        try:
            with allowed():
                self.host = self._driver.wait_until_placed()
        except BaseException:
            self.close()
            raise

    def start(self, stage: int, bootstrap: str) -> "RayProcess":
        if self._driver.failure:
            self._driver.close()
            self._driver = _Driver(self._job)
        process = RayProcess(self._driver, stage, next(self._numbers))
        self._driver.send(stage=stage, number=process.number, bootstrap=bootstrap)
        return process

    def close(self) -> None:
        self._driver.close()


@dataclass(frozen=True)
class RayProcess:
    driver: "_Driver"
    stage: int
    number: int

    def ending(self) -> str | None:
        failure = self.driver.failure
        return self.driver.endings.get(self.number) or (failure and f"was lost with the cluster: {failure}")

    def kill(self) -> None:
        self.driver.send(stage=self.stage, number=self.number)


def _check_address(cluster: object) -> None:
    match = isinstance(cluster, str) and re.fullmatch(r"auto|(?:[\w.-]+|\[[\w:.%]+\]):(\d+)", cluster)
    if not match or not 0 < int(match[1] or 1) < 1 << 16:
        raise InputError(
            f"cluster must be 'auto' or the 'host:port' of Ray's head, not {cluster!r}; "
            "this machine must be one of its nodes, so a ray:// client address will not do"
        )


def _bundle(device: str, threads: int | None) -> dict[str, int]:
    kind, _, index = device.partition(":")
    if kind == "cuda" and index not in ("", "0"):
        raise InputError(f"on a cluster Ray gives each stage its own GPU: write 'cuda', not {device!r}")
    return {"CPU": threads or 1} | ({"GPU": 1} if kind == "cuda" else {})


def _session(cluster: str) -> dict[str, Any]:
    """If this process has a Ray session on the cluster, workers get its environment, as its own actors do."""
    if (ray := sys.modules.get("ray")) and ray.is_initialized():
        context = ray.get_runtime_context()
        if cluster in ("auto", context.gcs_address):
            return {"cluster": context.gcs_address, "runtime_env": dict(context.runtime_env)}
    return {"cluster": cluster, "runtime_env": None}


class _Driver:
    """The process of `ray_driver`, and what it has told. It ends when its standard input does."""

    def __init__(self, job: dict[str, Any]) -> None:
        self.failure: str | None = None
        self.endings: dict[int, str] = {}
        self._cluster, self._host = job["cluster"], ""
        self._joined, self._placed = threading.Event(), threading.Event()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (`_listen` closes it)
        self._process = Child(_PROGRAM, environment=_ENVIRONMENT, stdout=subprocess.PIPE, stderr=self._log)
        threading.Thread(target=self._listen, name="stolon-ray", daemon=True).start()
        self.send(**job)

    def send(self, **request: object) -> None:
        self._process.send(json.dumps(request))

    def wait_until_placed(self) -> str:
        """Return this machine's address in the cluster."""
        if not self._joined.wait(JOIN_SECONDS):
            cause = f"not joined in {JOIN_SECONDS} s: is that Ray's head, and this machine one of its nodes?"
        elif not self._placed.wait(PLACE_SECONDS):
            cause = f"its nodes started no process in {PLACE_SECONDS} s"
        elif not (cause := self.failure or ""):
            return self._host
        raise WorkerError(f"cannot use the Ray cluster at {self._cluster}: {cause}")

    def close(self) -> None:
        self._process.close(EXIT_SECONDS)

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines, self._log as log:
            for line in lines:
                match json.loads(line):
                    case {"host": host}:
                        self._host = host
                        self._joined.set()
                    case {"placed": True}:
                        self._placed.set()
                    case {"ended": number, "how": how}:
                        self.endings[number] = how
                    case {"failure": failure}:
                        self.failure = failure
            log.seek(0)
            last_words = log.read().decode(errors="replace").strip().splitlines()[-1:]
        self.failure = self.failure or ": ".join(["Ray's driver ended", *last_words])
        self._joined.set()
        self._placed.set()

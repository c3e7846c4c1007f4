"""Ray nodes for tests and benchmarks, in namespaces that have no route out.

Ray listens on every interface, and looks for its address and its cloud beyond the machine. So a command that
uses these nodes runs itself again under `isolated`. When it ends, the kernel removes every process and link.
"""

import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

PORT = 6379  # free, in a new namespace
STORE_BYTES = 80 << 20  # about the least that Ray accepts
START_SECONDS = 90
_WORKER = "stolon.distributed.workers.worker"
_UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
# The shell stays as process 1, which reaps orphans.
_ON_LOOPBACK = ["sh", "-c", 'ip link set lo up && "$@"; exit $?', "sh"]


def isolated(*command: str) -> list[str]:
    """`command`, in new user, network, mount and process namespaces."""
    return [*_UNSHARE, *_ON_LOOPBACK, *command]


def why_not_isolated() -> str | None:
    """The reason why this machine cannot run an `isolated` command, if there is one."""
    try:
        trial = subprocess.run(isolated("true"), capture_output=True, text=True, check=False)
    except FileNotFoundError as error:
        return str(error)
    return f"namespaces are not allowed here: {trial.stderr.strip()}" if trial.returncode else None


def is_isolated() -> bool:
    """Whether this process is an `isolated` command, and has added no link yet."""
    return os.getppid() == 1 and [name for _, name in socket.if_nameindex()] == ["lo"]


def descendants(root: int | None = None) -> dict[int, list[str]]:
    """The command line of each process that `root`, or this one, has started, directly or not."""
    children: dict[int, dict[int, list[str]]] = defaultdict(dict)
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # it has just ended
            parent = int((folder / "stat").read_text().rpartition(")")[2].split()[1])
            children[parent][int(folder.name)] = (folder / "cmdline").read_text().split("\0")
    found: dict[int, list[str]] = {}
    parents = [root or os.getpid()]
    for parent in parents:
        found |= children[parent]
        parents += children[parent]
    return found


class Worker(NamedTuple):
    pid: int
    node: str


def workers() -> list[Worker]:
    """The processes of the one model that is open, by stage."""
    found = [(line[4], Worker(pid, line[5])) for pid, line in descendants().items() if _WORKER in line[3:4]]
    return [worker for _, worker in sorted(found)]


@dataclass(frozen=True)
class Node:
    address: str
    folder: Path  # its home, cache and temporary files; short, since Ray puts sockets in it
    cpus: int
    gpus: int = 0
    enter: Sequence[str] = ()  # a command's prefix, to run it on this node

    def start(self, *options: str) -> subprocess.Popen[bytes]:
        self.folder.mkdir(exist_ok=True)
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks each cloud's metadata
        environment = os.environ | {
            **dict.fromkeys(("HOME", "TMPDIR", "RAY_TMPDIR"), str(self.folder)),
            "STOLON_CACHE_DIR": str(self.folder / "cache"),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "none",  # or Ray reports that it does not report
        }
        command = [
            *(*self.enter, sys.executable, "-m", "ray.scripts.scripts", "start", "--block", *options),
            f"--node-ip-address={self.address}",
            f"--num-cpus={self.cpus}",
            f"--num-gpus={self.gpus}",
            f"--object-store-memory={STORE_BYTES}",
            f"--temp-dir={self.folder}",
            "--include-log-monitor=false",
        ]
        with self.log.open("w") as log:
            return subprocess.Popen(command, env=environment, stdout=log, stderr=log)

    @property
    def log(self) -> Path:
        return self.folder / "start.log"


@contextmanager
def running(head: Node, *others: Node) -> Iterator[str]:
    """Yield the cluster's address once all its nodes are up."""
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex())  # for nodes and drivers
    address = f"{head.address}:{PORT}"
    processes = [head.start("--head", f"--port={PORT}", "--include-dashboard=false", "--no-monitor")]
    processes += [node.start(f"--address={address}") for node in others]
    try:
        deadline = time.monotonic() + START_SECONDS
        for node, process in zip((head, *others), processes, strict=True):
            while "Ray runtime started" not in (log := node.log.read_text()):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"Ray did not start on {node.address}:\n{log}")
                time.sleep(0.05)
        yield address
    finally:
        for pid in [pid for process in processes for pid in (process.pid, *descendants(process.pid))]:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)  # asking takes Ray seconds
        for process in processes:
            process.wait()

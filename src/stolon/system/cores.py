"""The cores that this process may use.

psutil knows neither control groups nor the processor's name, and would add 21 ms to a warm start of 300.
"""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_QUOTA_AND_PERIOD = {"cgroup2": ["cpu.max"], "cgroup": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}


def available_cores() -> int:
    """How many, within the container's quota."""
    return max(1, int(min(len(affinity()), cpu_quota())))


def affinity() -> list[int]:
    """The numbers of those that this thread may run on."""
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def set_affinity(cores: list[int]) -> None:
    """For this thread, and the processes that it starts."""
    os.sched_setaffinity(0, cores)


def processor_name() -> str | None:
    with suppress(OSError):
        return next(iter(re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())), None)
    return None


def cpu_quota(root: Path = Path("/")) -> float:
    """In cores, or infinity. It is the tightest among the process's group and all that can be seen above."""
    least = math.inf
    with suppress(OSError):  # there are no control groups
        for kind, folder in _groups(root):
            with suppress(OSError, ValueError):  # this one has no such file, or says "max"
                text = " ".join((folder / name).read_text() for name in _QUOTA_AND_PERIOD[kind])
                quota, period = map(int, text.split())
                least = min(least, quota / period) if quota > 0 else least
    return least


def _groups(root: Path) -> Iterator[tuple[str, Path]]:
    """A mount may show only part of a hierarchy, as a container's does."""
    own = {}
    for line in _lines(root / "proc/self/cgroup"):
        _, controllers, group = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(group)
    for line in _lines(root / "proc/self/mountinfo"):
        fields = line.split(" ")
        kind, options = fields[-3], fields[-1].split(",")
        if kind in own and (kind == "cgroup2" or "cpu" in options):
            shown, mount = map(_unescaped, fields[3:5])
            below = own[kind].relative_to(shown) if own[kind].is_relative_to(shown) else PurePosixPath()
            for group_path in (below, *below.parents):
                yield kind, root / mount.lstrip("/") / group_path


def _lines(path: Path) -> list[str]:
    return [os.fsdecode(line) for line in path.read_bytes().split(b"\n") if line]


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)

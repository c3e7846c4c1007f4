"""How much CPU time Linux's control groups allow this process."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_QUOTA_AND_PERIOD = {"cgroup2": ["cpu.max"], "cgroup": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}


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

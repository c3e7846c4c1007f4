"""The cores that this process may use.

psutil knows neither control groups nor the processor's name, and would add 21 ms to a warm start of 300. So
only Windows uses it.
"""

import ctypes
import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_QUOTA_AND_PERIOD = {"cgroup2": ["cpu.max"], "cgroup": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}
# Linux's word (AT_HWCAP or AT_HWCAP2) and bit, Windows's number, and macOS's name.
_ARM_FEATURES = {
    "dotprod": (16, 20, 43, "FEAT_DotProd"),
    "i8mm": (26, 13, 66, "FEAT_I8MM"),
    "bf16": (26, 14, 68, "FEAT_BF16"),
}


def available_cores() -> int:
    """How many, within the container's quota. Apple's efficiency cores would hold the others up."""
    if sys.platform == "darwin" and (fastest := _sysctl("hw.perflevel0.logicalcpu")):
        return int.from_bytes(fastest, "little")
    return max(1, int(min(len(affinity()), cpu_quota())))


def affinity() -> list[int]:
    """The numbers of those that this thread may run on."""
    if sys.platform == "linux":
        return sorted(os.sched_getaffinity(0))
    if sys.platform == "win32":
        import psutil

        return sorted(psutil.Process().cpu_affinity())
    return list(range(os.cpu_count() or 1))


def set_affinity(cores: list[int]) -> None:
    """For this thread, and the processes that it starts. macOS places threads as it sees fit."""
    if sys.platform == "linux":
        os.sched_setaffinity(0, cores)
    elif sys.platform == "win32":
        import psutil

        psutil.Process().cpu_affinity(cores)


def processor_name() -> str | None:
    with suppress(OSError):
        if sys.platform == "darwin":
            return _sysctl("machdep.cpu.brand_string").rstrip(b"\0").decode() or None
        if sys.platform == "win32":
            import winreg

            path = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
            with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, path) as key:
                return str(winreg.QueryValueEx(key, "ProcessorNameString")[0]).strip()
        return next(iter(re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())), None)
    return None


def arm_features() -> list[str]:
    """By LLVM's names, those that kernels use. LLVM itself looks for few of them, on few systems."""
    if sys.platform == "linux":
        read = ctypes.CDLL(None).getauxval
        read.restype = ctypes.c_ulong
        found = [read(ctypes.c_ulong(word)) >> bit & 1 for word, bit, _, _ in _ARM_FEATURES.values()]
    elif sys.platform == "win32":
        ask = ctypes.WinDLL("kernel32").IsProcessorFeaturePresent
        found = [ask(number) for _, _, number, _ in _ARM_FEATURES.values()]
    else:
        found = [any(_sysctl(f"hw.optional.arm.{name}")) for *_, name in _ARM_FEATURES.values()]
    return ["neon", *(name for name, is_there in zip(_ARM_FEATURES, found, strict=True) if is_there)]


def _sysctl(name: str) -> bytes:
    """Empty if macOS has no such value."""
    value, size = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
    failed = ctypes.CDLL(None).sysctlbyname(
        name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0)
    )
    return b"" if failed else value.raw[: size.value]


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

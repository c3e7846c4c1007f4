"""Run ever-changing shapes and prompts for long, and check that the process does not grow. Linux only."""

import argparse
import faulthandler
import gc
import importlib.util
import os
import re
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from pathlib import Path
from statistics import median
from typing import Any

import stolon
from benchmarks.checks import check, exit_status
from benchmarks.stress.soak_generation import GenerationWork
from benchmarks.stress.soak_work import Work

SETTINGS: dict[str, Mapping[str, Any]] = {
    "plain": {"threads": 2},
    "limited": {"threads": 2, "memory_limit": "1.5MiB"},  # the larger batches then run in slices
    "opencl": {"threads": 1, "device": "opencl"},
    "stages": {"threads": 1, "stages": 2},
}
WARM_UP_ROUNDS = 400  # until the bounded caches of variants, shapes and plans have filled
SAMPLES = 90
HANG_SECONDS = 300

# What may come and go, as those caches change their contents, and as pools start their last threads.
ALLOWED_GROWTH = {
    "resident MiB": 8,
    "anonymous MiB": 8,
    "threads": 2,
    "file descriptors": 2,
    "mappings": 20,
    "thousands of Python's blocks": 30,
    "processes": 0,
}


def sample() -> dict[str, float]:
    """Sums over this process and its workers, but for Python's blocks."""
    gc.collect()
    processes = list(_with_descendants(Path("/proc/self")))
    statuses = "".join((process / "status").read_text() for process in processes)

    def total(field: str) -> int:
        return sum(map(int, re.findall(rf"{field}:\s*(\d+)", statuses)))

    return {
        "resident MiB": total("VmRSS") / 1024,
        "anonymous MiB": total("RssAnon") / 1024,
        "threads": total("Threads"),
        "file descriptors": sum(len(list((process / "fd").iterdir())) for process in processes),
        "mappings": sum((process / "maps").read_bytes().count(b"\n") for process in processes),
        "thousands of Python's blocks": sys.getallocatedblocks() / 1000,
        "processes": len(processes),
    }


def _with_descendants(process: Path) -> Iterator[Path]:
    yield process
    for thread in (process / "task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):  # the thread has just ended
            for child in (thread / "children").read_text().split():
                yield from _with_descendants(Path("/proc", child))


def installed() -> list[str]:
    absent = {
        "opencl": not any(device.name.startswith("opencl") for device in stolon.devices()),
        "stages": importlib.util.find_spec("zmq") is None,
    }
    return [name for name in SETTINGS if not absent.get(name)]


def soak(runs: Work, texts: GenerationWork, seconds: float) -> Iterator[dict[str, float]]:
    """Samples at even times, after the warm-up."""

    def do_a_round() -> None:
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        runs.do_a_round()
        texts.do_a_round()

    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
    texts.fill_the_caches()
    for _ in range(WARM_UP_ROUNDS):
        do_a_round()
    start = time.monotonic()
    for number in range(1, SAMPLES + 1):
        do_a_round()
        while time.monotonic() < start + seconds * number / SAMPLES:
            do_a_round()
        yield sample()
    faulthandler.cancel_dump_traceback_later()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20, help="after a warm-up of about ten more")
    parser.add_argument("--only", nargs="+", choices=SETTINGS, help="by default, all that are installed")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["STOLON_CACHE_DIR"] = cache
        print("Soaking:", *(names := arguments.only or installed()), flush=True)
        settings, seed = [SETTINGS[name] for name in names], arguments.seed
        with closing(Work(settings, seed)) as runs, closing(GenerationWork(settings, seed)) as texts:
            samples = list(soak(runs, texts, 60 * arguments.minutes))
    print(f"{runs.results:,} results and {texts.results:,} replies are right.")
    print(f"Medians of the first and the last third of {SAMPLES} samples:")
    passed = []
    for name, allowed in ALLOWED_GROWTH.items():
        values, third = [each[name] for each in samples], SAMPLES // 3
        early, late = median(values[:third]), median(values[-third:])
        passed.append(
            check(late - early <= allowed, f"{name}: {early:.0f}, {late:.0f} (at most {allowed} more)")
        )
    return exit_status(passed)

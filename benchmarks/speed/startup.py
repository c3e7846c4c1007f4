"""Time a new process to its first MiniLM result, imports included, with a warm and a cold compile cache."""

import argparse
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from benchmarks.checks import describe_setup
from benchmarks.models.cases import CASES
from stolon.cli.timing.engine import TimingJob, start
from stolon.cli.timing.race import rotated

ENGINES = ("stolon", "onnxruntime")


def seconds_to_first_result(engine: str, job: TimingJob, cache: str) -> float:
    began = time.perf_counter()
    with start(engine, replace(job, environment={"STOLON_CACHE_DIR": cache})):
        return time.perf_counter() - began


def cold_start(job: TimingJob) -> float:
    with tempfile.TemporaryDirectory() as cache:
        return seconds_to_first_result("stolon", job, cache)


def warm_starts(engines: Sequence[str], job: TimingJob, rounds: int) -> dict[str, list[float]]:
    seconds: dict[str, list[float]] = {engine: [] for engine in engines}
    with tempfile.TemporaryDirectory() as cache:
        for engine in engines:  # untimed: fills Stolon's cache, and the system's with both engines' files
            seconds_to_first_result(engine, job, cache)
        for number in range(rounds):
            for engine in rotated(engines, number):
                seconds[engine].append(seconds_to_first_result(engine, job, cache))
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2, help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=10, help="warm starts; default: %(default)s")
    parser.add_argument("--cold-rounds", type=int, default=3, help="default: %(default)s")
    arguments = parser.parse_args()

    job = CASES["minilm-1x128"].job(arguments.threads)
    ours, theirs = warm_starts(ENGINES, job, arguments.rounds).values()
    ratio = median(our / their for our, their in zip(ours, theirs, strict=True))
    cold = median(cold_start(job) for _ in range(arguments.cold_rounds))
    print(describe_setup(ENGINES))
    print(f"onnxruntime         {median(theirs):.3f} s")
    print(f"stolon, warm cache  {median(ours):.3f} s, {ratio:.2f} times as long in paired rounds")
    print(f"stolon, cold cache  {cold:.3f} s")

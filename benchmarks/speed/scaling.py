"""Check how latency follows threads and batch size, and that an idle model rests.

Exits with 1 on a miss.
"""

import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

import stolon
from benchmarks.checks import add_rounds, check, describe_setup, parser_for, run_checks
from benchmarks.models.cases import CASES
from stolon.cli.timing.engine import TimingJob, start
from stolon.cli.timing.race import ROUNDS, race, speedup
from stolon.system.cores import available_cores

THREADED_CASES = ("minilm-1x128", "resnet50")
LEAST_GAIN_FROM_TWO_THREADS = 1.7
MOST_LOSS_FROM_TOO_MANY_THREADS = 1.5
MOST_TIME_FOR_TEN_BATCHES = 11.5
SETTLING_SECONDS, IDLE_SECONDS = 0.5, 2.0
MOST_IDLE_CPU_SECONDS = 0.001  # the measuring thread's own sleeping and waking


def times_as_long(job: TimingJob, baseline: TimingJob, rounds: int) -> float:
    """The median over paired rounds, with each job in a process that is frozen while the other runs."""
    with start("stolon", baseline) as first, start("stolon", job) as second:
        timings = race({"baseline": first, "job": second}, rounds)
    return speedup(timings["baseline"], timings["job"])


def two_threads(rounds: int) -> Iterator[bool]:
    for name in THREADED_CASES:
        gain = times_as_long(CASES[name].job(1), CASES[name].job(2), rounds)
        yield check(
            gain >= LEAST_GAIN_FROM_TWO_THREADS,
            f"{name}: two threads are {gain:.2f} times as fast as one "
            f"(at least {LEAST_GAIN_FROM_TWO_THREADS})",
        )


def idle(_: int) -> Iterator[bool]:
    job = CASES["minilm-1x128"].job(2)
    with stolon.load(job.model, **job.options) as model:
        model.run(job.feeds)
        time.sleep(SETTLING_SECONDS)
        before = time.process_time()
        time.sleep(IDLE_SECONDS)
        used = time.process_time() - before
    yield check(
        used <= MOST_IDLE_CPU_SECONDS,
        f"an idle model uses {used * 1e3:.2f} ms of CPU in {IDLE_SECONDS:g} s "
        f"(none: at most {MOST_IDLE_CPU_SECONDS * 1e3:g} ms)",
    )


def too_many_threads(rounds: int) -> Iterator[bool]:
    cores = available_cores()
    for name in THREADED_CASES:
        loss = times_as_long(CASES[name].job(2 * cores), CASES[name].job(cores), rounds)
        yield check(
            loss <= MOST_LOSS_FROM_TOO_MANY_THREADS,
            f"{name}: {2 * cores} threads take {loss:.2f} times as long as {cores} "
            f"(at most {MOST_LOSS_FROM_TOO_MANY_THREADS})",
        )


def larger_batch(rounds: int) -> Iterator[bool]:
    job = CASES["minilm-32x256"].job(2)
    tenfold = replace(job, feeds={name: np.tile(array, (10, 1)) for name, array in job.feeds.items()})
    ratio = times_as_long(tenfold, job, rounds)
    yield check(
        ratio <= MOST_TIME_FOR_TEN_BATCHES,
        f"minilm-32x256: ten times the batch takes {ratio:.2f} times as long "
        f"(at most {MOST_TIME_FOR_TEN_BATCHES})",
    )


CHECKS = {"threads": two_threads, "idle": idle, "crowded": too_many_threads, "batch": larger_batch}


def main() -> int:
    parser = parser_for(CHECKS, __doc__)
    add_rounds(parser, ROUNDS)
    arguments = parser.parse_args()
    print(f"{describe_setup([])}; rounds: {arguments.rounds}")
    return run_checks(CHECKS, arguments.only, arguments.rounds)

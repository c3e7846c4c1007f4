"""Train MiniLM on two ranks against one, at one thread each.

Exits with 1 on a miss.
"""

import argparse
import shutil
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator
from statistics import median
from typing import Any

import numpy as np

import stolon
from benchmarks.checks import check, describe_setup, exit_status
from benchmarks.models.cases import sentences
from benchmarks.models.zoo import model_path
from stolon.cli.terminal import milliseconds
from stolon.core.dtypes import Array

RANKS = 2
SAME_WEIGHTS = 1e-5
LEAST_SPEEDUP = 1.6
SIZES = ["8x64", "16x128"]

Batch = dict[str, Array]


def token_batches(count: int, rows: int, length: int) -> list[Batch]:
    random = np.random.default_rng(0)
    targets = random.integers(0, 384, (count, rows, length))
    return [sentences(random, rows, length) | {"target": target} for target in targets]


def trainer_for(optimizer: stolon.SGD | stolon.Adam, *, distributed: bool) -> stolon.Trainer:
    return stolon.Trainer(model_path("minilm"), optimizer=optimizer, threads=1, distributed=distributed)


def same_weights() -> Iterator[bool]:
    """SGD shows a gradient's size. Adam hides it, and blows rounding up where a gradient should be 0."""
    optimizer, batches = stolon.SGD(lr=0.1, momentum=0.9), token_batches(3, 8, 64)
    with trainer_for(optimizer, distributed=True) as together:
        first, rows = together.weights(), slice(0, 5) if together.rank else slice(5, None)
        for batch in batches:
            together.step({name: array[rows] for name, array in batch.items()})
        if together.rank:
            return
        actual = together.weights()
    with trainer_for(optimizer, distributed=False) as alone:
        alone.fit(batches, progress=False)
        expected = alone.weights()
    error, moved = (max(np.abs(x[name] - expected[name]).max() for name in x) for x in (actual, first))
    yield check(
        error <= SAME_WEIGHTS,
        f"after {len(batches)} steps on 3 and 5 rows, the weights have moved by up to {moved:.1e}, "
        f"and are within {error:.1e} of one process's ({SAME_WEIGHTS:g})",
    )


def seconds(trainer: stolon.Trainer, batch: Batch) -> float:
    start = time.perf_counter()
    trainer.step(batch)
    return time.perf_counter() - start


def rest(world: Any) -> None:
    """A barrier that leaves the core idle. MPI's own spins."""
    request = world.Ibarrier()
    while not request.Test():
        time.sleep(0.005)
    world.Barrier()


def throughput(sizes: list[str], rounds: int) -> Iterator[bool]:
    """The two take turns, so that both meet the same noise."""
    optimizer = stolon.AdamW(lr=1e-4)
    together = trainer_for(optimizer, distributed=True)
    alone = None if together.rank else trainer_for(optimizer, distributed=False)
    from mpi4py import MPI

    for size in sizes:
        rows, length = map(int, size.split("x"))
        one, two = [], []
        for batch in token_batches(RANKS * (rounds + 1), rows, length)[together.rank :: RANKS]:
            if alone:
                one.append(seconds(alone, batch))
            rest(MPI.COMM_WORLD)
            two.append(seconds(together, batch))
            rest(MPI.COMM_WORLD)
        if alone:
            single, double = median(one[1:]), median(two[1:])
            yield check(
                (speedup := RANKS * single / double) >= LEAST_SPEEDUP,
                f"minilm-{size}: a step takes {milliseconds(single)} on one rank and {milliseconds(double)} "
                f"on two; {rows / single:.1f} and {RANKS * rows / double:.1f} samples a second, "
                f"{speedup:.2f} times as many ({LEAST_SPEEDUP})",
            )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", action="append", help=f"a rank's batch; by default {' and '.join(SIZES)}")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_rank:
        passed = [*same_weights(), *throughput(arguments.size or SIZES, arguments.rounds)]
        return exit_status(passed)
    print(describe_setup(["mpi4py"]), flush=True)
    launcher = shutil.which("mpiexec.gforker", path=sysconfig.get_path("scripts")) or "mpiexec"
    rank = [sys.executable, "-m", "benchmarks", "data_parallel", "--as-rank", *sys.argv[1:]]
    return min(abs(subprocess.run([launcher, "-n", str(RANKS), *rank], check=False).returncode), 1)

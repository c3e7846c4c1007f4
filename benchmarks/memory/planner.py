"""Compare the planner's arenas with their lower bounds, on allocation problems and on the zoo's cases."""

import argparse
import csv
import statistics
import time
from pathlib import Path

import stolon
from benchmarks.models.cases import CASES, Case, case_name
from stolon.cli.tools import memory_plans
from stolon.memory.planner import Planner

THREADS = 2


def solve(problem: Path, effort: int) -> int:
    """The height of a plan for rows of `lower`, `upper` and `size`, whose lifetimes are half-open."""
    with problem.open(newline="") as file:
        rows = list(csv.DictReader(file))
    planner = Planner([(int(row["lower"]), int(row["upper"]) - 1) for row in rows])
    return planner.place([int(row["size"]) for row in rows], effort)[1]


def report_problems(problems: list[Path], capacity: int, effort: int) -> None:
    ratios = []
    for problem in problems:
        start = time.perf_counter()
        ratios.append(solve(problem, effort) / capacity)
        print(f"{problem.name:<18} {ratios[-1]:.3f} times capacity in {time.perf_counter() - start:.1f} s")
    print(f"{'mean':<18} {statistics.mean(ratios):.3f}")


def measure(case: Case) -> str:
    """The summary leaves out sizes that depend on data, so the largest arena of a run is given too."""
    job = case.job(THREADS)
    with stolon.load(job.model, threads=THREADS) as model:
        model.run(job.feeds)
        arena = max(memory_plans(model), key=lambda arena: arena.height)
        summary = model.summary({name: feed.shape for name, feed in job.feeds.items()})
    return (
        f"arena {arena.height / 2**20:6.2f} MiB, {arena.height / arena.lower_bound:.3f} times its bound; "
        f"summary's workspace {summary.workspace_bytes / max(summary.workspace_lower_bound, 1):.3f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="*", type=Path, metavar="CSV", help="in minimalloc's format")
    parser.add_argument("--capacity", type=int, default=1 << 20, help="the height that the problems fit in")
    parser.add_argument("--effort", type=int, default=20_000_000, help="for each problem")
    parser.add_argument("--cases", nargs="*", type=case_name, default=list(CASES), metavar="CASE")
    arguments = parser.parse_args()

    if arguments.problems:
        report_problems(arguments.problems, arguments.capacity, arguments.effort)
    for name in arguments.cases:
        print(f"{name:<18} {measure(CASES[name])}", flush=True)

"""Run ten unmodified libraries on onnxruntime and on Stolon, and compare their answers and times.

`make drop-ins` installs the libraries and runs this. Exits with 1 if an answer differs or Stolon is slower.
"""

import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache
from statistics import median

import numpy as np

from benchmarks.accuracy.drop_in_inputs import prepared
from benchmarks.accuracy.drop_in_uses import USES, Answer, Work
from benchmarks.checks import add_rounds, check, describe_setup, exit_status, parser_for

ENGINES = ("onnxruntime", "stolon")
QUIET = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "ANONYMIZED_TELEMETRY": "False"}
PAUSE_SECONDS = 0.3  # in which the other process's threads stop spinning
HEADINGS = ("Use", "Same answer", "Largest difference", "onnxruntime ms", "Stolon ms", "Speed-up", "First s")


def new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


@cache
def loaded(engine: str, use: str) -> Work:
    if engine == "stolon":
        from stolon.compat import ort

        ort.install()
    work = USES[use].load()
    import onnxruntime

    assert onnxruntime.InferenceSession.__module__.startswith(engine)
    return work


def timed(engine: str, use: str) -> tuple[float, list[Answer]]:
    start = time.perf_counter()
    answers = loaded(engine, use)()
    return time.perf_counter() - start, answers


def compare(use: str, expected: list[Answer], actual: list[Answer]) -> tuple[int, float]:
    """How many answers are the same, and the largest difference among the numbers of those."""
    same, gaps = 0, [0.0]
    for theirs, ours in zip(expected, actual, strict=True):
        if ours.exact == theirs.exact:
            same += 1
            gaps.append(np.abs(np.subtract(ours.numbers, theirs.numbers)).max(initial=0))
        else:
            print(f"{use}\n  onnxruntime: {theirs.exact}\n  stolon:      {ours.exact}")
    return same, float(np.max(gaps))


def race(use: str, rounds: int) -> tuple[list[str], list[bool]]:
    """Each engine has a process of its own. They take turns, and swap their order in each round."""
    if folders := USES[use].folders:
        with new_process() as builder:
            list(builder.map(prepared, folders))
    results: dict[str, list[tuple[float, list[Answer]]]] = {engine: [] for engine in ENGINES}
    with ExitStack() as stack:
        os.environ["STOLON_CACHE_DIR"] = stack.enter_context(tempfile.TemporaryDirectory())
        processes = {engine: stack.enter_context(new_process()) for engine in ENGINES}
        for turn in range(1 + rounds):
            for engine in ENGINES[:: -1 if turn % 2 else 1]:
                time.sleep(PAUSE_SECONDS)
                results[engine].append(processes[engine].submit(timed, engine, use).result())
    (their_first, *theirs), (our_first, *ours) = ([seconds for seconds, _ in results[x]] for x in ENGINES)
    expected = results["onnxruntime"][0][1]
    counts, gaps = zip(*(compare(use, expected, answers) for _, answers in results["stolon"]), strict=True)
    same, gap, speedup = min(counts), np.max(gaps), median(np.divide(theirs, ours))
    agreement = f"{same} of {len(expected)}"
    times = [f"{median(seconds) * 1e3:.0f}" for seconds in (theirs, ours)]
    return [use, agreement, f"{gap:.0e}", *times, f"{speedup:.2f}", f"{their_first:.1f}, {our_first:.1f}"], [
        check(
            same == len(expected) > 0 and gap <= USES[use].tolerance,
            f"{use}: {agreement} agree, within {gap:.0e}",
        ),
        check(speedup >= 1, f"{use}: {speedup:.2f} times onnxruntime's speed, for a target of 1"),
    ]


def main() -> int:
    parser = parser_for(USES, __doc__)  # type: ignore[arg-type]
    add_rounds(parser, 5)
    arguments = parser.parse_args()
    os.environ.update(QUIET)
    rows, passed = zip(*(race(use, arguments.rounds) for use in arguments.only or USES), strict=True)
    print(f"\n{describe_setup(ENGINES)}\nThe first time includes imports, loading and compiling.\n")
    for row in (HEADINGS, ["---"] * len(HEADINGS), *rows):
        print(f"| {' | '.join(row)} |")
    return exit_status([each for checks in passed for each in checks])

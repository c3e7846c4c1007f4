"""Check that new sequence lengths compile nothing and cost little, and that results are bit-identical."""

import argparse
import os
import sys
import tempfile
import time

import numpy as np

import stolon
from benchmarks.checks import check, exit_status
from benchmarks.models.cases import CASES, Case, case_name, sentences
from stolon.cache import Cache
from stolon.cli.timing.engine import run_once

THREADS = 2
SEEN_LENGTH, LONGEST, UNSEEN_LENGTHS = 128, 256, 50
SLOWEST_FIRST_CALLS = 1.25  # times the second calls
REPEATED_CASES = ("minilm-1x16", "minilm-1x128", "resnet50", "whisper-encoder")


def check_unseen_lengths() -> list[bool]:
    job = CASES[f"minilm-1x{SEEN_LENGTH}"].job(THREADS)
    run_once("stolon", job)  # compiles in another process, so that this one need never import the compiler
    entries = Cache().info().entries

    random = np.random.default_rng(0)
    lengths = random.choice([n for n in range(1, LONGEST + 1) if n != SEEN_LENGTH], UNSEEN_LENGTHS, False)
    totals = {"first": 0.0, "second": 0.0}
    with stolon.load(job.model, threads=THREADS) as model:
        model.run(job.feeds)
        for length in lengths:
            feeds = sentences(random, 1, length)
            for call in totals:
                start = time.perf_counter()
                model.run(feeds)
                totals[call] += time.perf_counter() - start

    first, second = totals.values()
    return [
        check("onnx" not in sys.modules, f"{UNSEEN_LENGTHS} unseen lengths run without importing onnx"),
        check(Cache().info().entries == entries, "they add no entry to the cache"),
        check(
            first <= SLOWEST_FIRST_CALLS * second,
            f"their first calls take {first:.3f} s, {first / second:.2f} times their second calls",
        ),
    ]


def is_repeatable(case: Case) -> bool:
    """Compare another process's outputs with two runs here on one thread, and two on several."""
    job = case.job(THREADS)
    runs = [run_once("stolon", job)]
    for threads in (1, THREADS):
        with stolon.load(job.model, threads=threads) as model:
            runs += [list(model.run(job.feeds).values()) for _ in range(2)]
    return len({tuple(output.tobytes() for output in outputs) for outputs in runs}) == 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", type=case_name, metavar="CASE", help="the cases to repeat")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as cache:
        os.environ["STOLON_CACHE_DIR"] = cache  # empty, so that the lengths are truly unseen
        passed = check_unseen_lengths()
        for name in arguments.cases or REPEATED_CASES:
            finding = f"{name} is bit-identical between runs, processes, and one and {THREADS} threads"
            passed.append(check(is_repeatable(CASES[name]), finding))
    return exit_status(passed)

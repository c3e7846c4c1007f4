"""Count how the large cases would divide among more threads than this machine has.

Each launch takes its time on one thread, is cut into the tasks that the larger pool would get, and ends in a
barrier. That leaves out memory bandwidth and the lines that a chain computes twice.
"""

import argparse
from collections import Counter
from typing import Any

import stolon
from benchmarks.models.cases import ALL_CASES, Case
from stolon.runtime.calls.profiles import tracing

LARGE_CASES = [
    *("minilm-32x256", "whisper-encoder", "smollm2-prefill", "mpnet", "dinov2-small", "wav2vec2"),
    *("resnet50", "convnext-tiny", "ocr-det", "ocr-rec", "unet", "piper"),
]
THREADS = (16, 64)
BARRIER_MICROSECONDS = 3


def launches(case: Case, threads: int) -> list[dict[str, Any]]:
    job = case.job(threads)
    with stolon.load(job.model, **job.options) as model:
        model.run(job.feeds)
        with tracing() as trace:
            model.run(job.feeds)
    return [event for event in trace.events if event.get("cat") == "kernel"]


def division(name: str, alone: list[dict[str, Any]], threads: int) -> str:
    total, barriers, lost = sum(event["dur"] for event in alone), 0, Counter[str]()
    for timed, cut in zip(alone, launches(ALL_CASES[name], threads), strict=True):
        tasks = max(cut["args"]["tasks"], 1)
        barriers += cut["args"].get("turns", 1) * (tasks > 1)
        lost[f"{cut['args']['kernel']} in {tasks} tasks"] += (
            timed["dur"] * (-tasks % threads) / tasks / threads
        )
    gain = total / (total / threads + lost.total() + barriers * BARRIER_MICROSECONDS)
    ((worst, _),) = lost.most_common(1)
    return f"{name}: {gain:.1f} times on {threads} threads, with {barriers} barriers; most is lost in {worst}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=ALL_CASES, default=LARGE_CASES, metavar="CASE")
    for name in parser.parse_args().only:
        alone = launches(ALL_CASES[name], 1)
        for threads in THREADS:
            print(division(name, alone, threads))

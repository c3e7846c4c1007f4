"""Loads and runs damaged models in a worker that has a cap on memory and time.

A fault is a crash, a hang, or an error that is not Stolon's own or names no cause. A difference from
ONNX Runtime is only a lead, since many mutants mean something that the standard leaves open.
"""

import argparse
import multiprocessing
import os
import random
import re
import resource
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

import stolon
from tests.helpers.models import assert_close, run_onnxruntime
from tests.helpers.mutations import WEIGHTS_FILE, mutant
from tests.helpers.originals import ORIGINALS, standard_cases

MOST_BYTES = 4 << 30  # of address space
MOST_SECONDS = 60  # for one mutant, of which its run may take RUN_SECONDS
RUN_SECONDS = 5
SOUND = ("refused at load", "refused at run", "ran")


class Outcome(NamedTuple):
    kind: str
    detail: str = ""
    results: list | None = None


def mutant_of(seed, standard=True):
    """Two in three are of the onnx package's cases, unless `standard` is off."""
    draw = random.Random(seed)
    family = draw.choice(standard_cases()) if standard and seed % 3 else list(ORIGINALS.values())
    return mutant(draw.choice(family), draw)


def on_stolon(path, feeds):
    stage = "load"
    try:
        with stolon.load(path, threads=1) as model:
            stage = "run"
            results = model.run({port.name: _feed(port, feeds) for port in model.inputs}, timeout=RUN_SECONDS)
    except stolon.StolonError as error:
        is_relabelled = re.search(r"is invalid: \w+(Error|Iteration)\b", str(error))
        return Outcome("unclear error" if is_relabelled else f"refused at {stage}", str(error))
    small = all(getattr(result, "size", 0) < 1 << 20 for result in results.values())
    return Outcome("ran", results=list(results.values()) if small else None)


def _feed(port, feeds):
    """An edit may have renamed an input."""
    return feeds.get(port.name, np.float32([1]))


def on_onnxruntime(path, feeds):
    model = onnx.load(path)
    return Outcome("ran", results=run_onnxruntime(model, {x.name: feeds[x.name] for x in model.graph.input}))


class Worker:
    """Calls `engine(path, feeds)` in a process, which is replaced if it dies or hangs."""

    def __init__(self, engine):
        self._engine, self._process = engine, None

    def __enter__(self):
        self._folder = tempfile.TemporaryDirectory()
        return self

    def __exit__(self, *_):
        self._stop()
        self._folder.cleanup()

    def __call__(self, case):
        if not self._process:
            context = multiprocessing.get_context("spawn")
            self._pipe, far_end = context.Pipe()
            self._process = context.Process(target=_serve, args=(self._engine, far_end, self._folder.name))
            self._process.start()
            far_end.close()
        try:
            self._pipe.send(case)
            if self._pipe.poll(MOST_SECONDS):
                return self._pipe.recv()
        except (EOFError, ConnectionError):
            return Outcome("crash", f"exit code {self._stop()}")
        self._stop()
        return Outcome("hang", f"no answer in {MOST_SECONDS} s")

    def _stop(self):
        process, self._process = self._process, None
        if process:
            process.kill()
            process.join()
            self._pipe.close()
            return process.exitcode
        return None


def _serve(engine, pipe, folder):
    resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.environ["STOLON_CACHE_DIR"] = f"{folder}/cache"
    warnings.simplefilter("ignore")
    while True:
        case = pipe.recv()
        with tempfile.TemporaryDirectory(dir=folder) as own:
            Path(own, "model.onnx").write_bytes(case.model)
            Path(own, WEIGHTS_FILE).write_bytes(case.weights)
            try:
                outcome = engine(Path(own, "model.onnx"), case.feeds)
            except Exception:
                outcome = Outcome("foreign error", traceback.format_exc(limit=-3))
        pipe.send(outcome)


def difference(results, expected):
    try:
        assert_close(results, expected, tolerance=2e-3)
    except (AssertionError, ValueError) as error:
        return " ".join(str(error).split())[:300] or "the types or shapes differ"
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0, help="of the first mutant; the others count up")
    parser.add_argument("--compare", action="store_true", help="list where ONNX Runtime's results differ")
    arguments = parser.parse_args()
    counts = Counter(dict.fromkeys(SOUND, 0))
    compared = 0
    with Worker(on_stolon) as ours, Worker(on_onnxruntime) as peer:
        for seed in range(arguments.seed, arguments.seed + arguments.count):
            outcome = ours(case := mutant_of(seed))
            counts[outcome.kind] += 1
            if outcome.kind not in SOUND:
                print(f"seed {seed}: {outcome.kind}: {outcome.detail}", flush=True)
            elif arguments.compare and outcome.results and (expected := peer(case).results):
                compared += 1
                if differs := difference(outcome.results, expected):
                    print(f"seed {seed}: differs from ONNX Runtime: {differs}", flush=True)
    faults = arguments.count - sum(counts[kind] for kind in SOUND)
    print(", ".join(f"{count:,} {kind}" for kind, count in counts.items()), f"({faults:,} faults)")
    if arguments.compare:
        print(f"{compared:,} ran in ONNX Runtime too")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())

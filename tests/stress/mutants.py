"""Loads and runs damaged models in a worker that has a cap on memory and time.

A fault is a crash, a hang, or an error that is not Stolon's own or names no cause. A mutant that reaches its
kernels runs again between fences, where a stray read is a crash or changes a result. A difference from
ONNX Runtime is only a lead, since many mutants mean something that the standard leaves open.
"""

import argparse
import faulthandler
import multiprocessing
import os
import random
import re
import resource
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

import stolon
from tests.helpers import mutations, originals
from tests.helpers.fences import fenced
from tests.helpers.folder_mutations import folder_mutant
from tests.helpers.models import assert_close, run_onnxruntime
from tests.helpers.mutations import mutant
from tests.stress.fenced_runs import all_fenced

MOST_BYTES = 4 << 30  # of address space
MOST_SECONDS = 60  # for one mutant, of which its run may take RUN_SECONDS
RUN_SECONDS = 5
FENCED_BYTES = 64 << 20  # fences fill all of a run's memory, so a larger run goes without
SOUND = ("refused at load", "refused at run", "ran")


class Outcome(NamedTuple):
    kind: str
    detail: str = ""
    results: list | None = None


def _among(models, odds=None):
    return lambda draw: mutant(draw.choice(list(models.values())), draw, odds)


FAMILIES = {
    "standard": lambda draw: mutant(draw.choice(draw.choice(originals.standard_cases())), draw),
    "mixed": _among(originals.ORIGINALS),
    "trees": _among(originals.TREES, {mutations.change_table: 50}),
    "packed": _among(originals.PACKED | originals.GGUF, {mutations.change_size_everywhere: 10}),
    "control-flow": _among(originals.CONTROL_FLOW, {mutations.change_index: 8}),
    "selection": _among(originals.SELECTION, {mutations.change_size_everywhere: 8}),
    "folders": folder_mutant,
}
TURNS = (*FAMILIES, "mixed", "standard", "standard", "standard")


def mutant_of(seed, family):
    return FAMILIES[family](random.Random(seed))


def on_stolon(path, feeds):
    attempt = _generate if path.is_dir() else _run
    outcome, has_bounds = attempt(path, feeds, lambda array: array)
    for at_start in (False, True) if has_bounds else ():
        with all_fenced(at_start):
            again, _ = attempt(path, feeds, partial(fenced, at_start=at_start))
        if _text_of(again) != _text_of(outcome) and not _draws_noise(path):
            return Outcome("stray read", f"{_text_of(outcome)[:300]}, but fenced {_text_of(again)[:300]}")
    return outcome


def _run(path, feeds, place):
    """Also whether it reached its kernels, and was small and quick enough to run between fences."""
    stage = "load"
    try:
        with stolon.Runtime(threads=1) as runtime, runtime.load(path) as model:
            stage, start = "run", time.monotonic()
            given = {port.name: _feed(port, feeds, place) for port in model.inputs}
            results = list(model.run(given, timeout=RUN_SECONDS).values())
            is_quick = time.monotonic() - start < RUN_SECONDS / 4
            is_light = is_quick and runtime.memory_stats().peak_used < FENCED_BYTES
    except stolon.StolonError as error:
        return _refusal(error, stage), stage == "run" and isinstance(error, stolon.InputError)
    small = all(getattr(result, "size", 0) < 1 << 20 for result in results)
    return Outcome("ran", results=results if small else None), small and is_light


def _generate(folder, requests, _):
    """A request that is refused must leave the model fit for the next."""
    try:
        lm = stolon.LanguageModel(folder, threads=1)
    except stolon.StolonError as error:
        return _refusal(error, "load"), False
    replies, refusals = [], []
    with lm:
        for request in requests:
            try:
                replies.append(lm.generate(**request, seed=0, timeout=MOST_SECONDS / 2).tokens)
            except stolon.StolonError as error:
                refusals.append(_refusal(error, "run"))
    worst = max(refusals, key=lambda x: x.kind not in SOUND, default=Outcome("ran"))
    return worst._replace(detail=f"{worst.detail} {replies}"), True


def _refusal(error, stage):
    is_relabelled = re.search(r"is invalid: \w+(Error|Iteration)\b", str(error))
    return Outcome("unclear error" if is_relabelled else f"refused at {stage}", str(error))


def _feed(port, feeds, place):
    """An edit may have renamed an input."""
    feed = feeds.get(port.name, np.float32([1]))
    return place(feed) if isinstance(feed, np.ndarray) and not feed.dtype.hasobject else feed


def _text_of(outcome):
    with np.printoptions(threshold=sys.maxsize, floatmode="unique"):
        return repr(outcome)


def _draws_noise(path):
    return path.is_file() and re.search(b"Random|Bernoulli|Multinomial|Dropout", path.read_bytes())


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
    faulthandler.enable(all_threads=False)
    while True:
        case = pipe.recv()
        with tempfile.TemporaryDirectory(dir=folder) as own:
            try:
                outcome = engine(case.write(Path(own)), case.feeds)
            except BaseException:  # a panic in a Rust library is no `Exception`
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
    parser.add_argument("--family", choices=FAMILIES, help="only these; by default, the seed chooses")
    arguments = parser.parse_args()
    counts = defaultdict(lambda: Counter(dict.fromkeys(SOUND, 0)))
    compared = 0
    with Worker(on_stolon) as ours, Worker(on_onnxruntime) as peer:
        for seed in range(arguments.seed, arguments.seed + arguments.count):
            family = arguments.family or TURNS[seed % len(TURNS)]
            outcome = ours(case := mutant_of(seed, family))
            counts[family][outcome.kind] += 1
            if outcome.kind not in SOUND:
                print(f"seed {seed} ({family}): {outcome.kind}: {outcome.detail}", flush=True)
            elif arguments.compare and outcome.results and (expected := peer(case).results):
                compared += 1
                if differs := difference(outcome.results, expected):
                    print(f"seed {seed}: differs from ONNX Runtime: {differs}", flush=True)
    counts["all"] = sum(counts.values(), Counter())
    for family, kinds in counts.items():
        print(f"{family}:", ", ".join(f"{count:,} {kind}" for kind, count in kinds.items()))
    faults = arguments.count - sum(counts["all"][kind] for kind in SOUND)
    print(f"{faults:,} faults")
    if arguments.compare:
        print(f"{compared:,} ran in ONNX Runtime too")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())

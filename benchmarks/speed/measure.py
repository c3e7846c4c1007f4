"""One case on every engine: first whether they agree, then how fast they are."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from benchmarks.models.cases import Case
from benchmarks.models.zoo import model_path
from benchmarks.speed.floor import Work, count_work
from stolon.cli.timing.engine import TimingJob, run_once
from stolon.cli.timing.race import Timing, race, relative_error, speedup, started
from stolon.core.dtypes import Array
from stolon.core.errors import StolonError

ORACLE = "onnxruntime"

# Rounding lets two correct int8 engines differ by a tenth, so each is held to its distance from the
# float model instead: at most this many times the oracle's.
QUANTISED_SLACK = 1.25


@dataclass(frozen=True)
class Agreement:
    error: float  # relative L2, against the oracle
    acceptable: bool


@dataclass(frozen=True)
class Result:
    agreements: Mapping[str, Agreement]
    timings: Mapping[str, Timing]
    work: Work

    def speedups(self) -> dict[str, float]:
        """Stolon's speed over each peer's and, if there are several, over the faster one's."""
        peers = {name: timing for name, timing in self.timings.items() if name != "stolon"}
        if len(peers) > 1:
            peers["faster peer"] = min(peers.values(), key=lambda timing: timing.latency)
        ours = self.timings.get("stolon")
        return {name: speedup(ours, theirs) for name, theirs in peers.items()} if ours else {}


def measure(case: Case, names: Sequence[str], threads: int, rounds: int) -> Result:
    """A wrong answer from Stolon is an error. A peer's is only recorded."""
    job = case.job(threads)
    with started(names, job) as engines:
        agreements = _judge(case, job, {name: engine.outputs for name, engine in engines.items()})
        if (ours := agreements.get("stolon")) and not ours.acceptable:
            raise StolonError(f"stolon differs from {ORACLE}, by a relative L2 error of {ours.error:.1e}")
        timings = race(engines, rounds)
    return Result(agreements, timings, count_work(job))


def _judge(case: Case, job: TimingJob, outputs: Mapping[str, list[Array]]) -> dict[str, Agreement]:
    expected = outputs.get(ORACLE) or run_once(ORACLE, job)
    truth, tolerance = expected, case.tolerance
    if case.quantises:
        truth = run_once(ORACLE, replace(job, model=str(model_path(case.quantises))))
        tolerance = QUANTISED_SLACK * relative_error(expected, truth)
    return {
        name: Agreement(relative_error(actual, expected), relative_error(actual, truth) <= tolerance)
        for name, actual in outputs.items()
        if name != ORACLE
    }

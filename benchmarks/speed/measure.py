"""One case on every engine: first whether they agree, then how fast they are."""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

from benchmarks.models.cases import Case
from benchmarks.models.zoo import model_path, zoo_folder
from benchmarks.speed.floor import Work, count_work
from stolon.cli.timing.engine import Engine, TimingJob, run_once, start
from stolon.cli.timing.race import PEER_INSTALLS, Timing, race, relative_error, speedup
from stolon.core.dtypes import Array
from stolon.core.errors import StolonError

ORACLE = "onnxruntime"
BASELINE = "baseline"
FASTER_PEER = "faster peer"
BFLOAT16_TOLERANCE = 0.05  # tells rounding from a wrong answer; the target is stricter


@dataclass(frozen=True)
class Contest:
    """Who races, and how."""

    engines: Sequence[str]
    threads: int
    rounds: int
    precision: str = "exact"
    baseline: Path | None = None  # another version's source, which races too, and always exactly

    def jobs(self, case: Case) -> dict[str, TimingJob]:
        exact = case.job(self.threads)
        jobs = dict.fromkeys(
            self.engines, replace(exact, options={**exact.options, "precision": self.precision})
        )
        if self.baseline:
            cache = zoo_folder() / "baseline-cache"  # its format may differ from this version's
            environment = {"PYTHONPATH": str(self.baseline), "STOLON_CACHE_DIR": str(cache)}
            jobs[BASELINE] = replace(exact, environment=environment)
        return jobs


@dataclass(frozen=True)
class Agreement:
    error: float  # relative L2, against the oracle
    acceptable: bool


@dataclass(frozen=True)
class Result:
    agreements: Mapping[str, Agreement]
    timings: Mapping[str, Timing]
    work: Work
    absent: Mapping[str, str] = field(default_factory=dict)  # why each could not run the model

    def speedups(self) -> dict[str, float]:
        """Stolon's speed over each other engine's, and over the faster peer's."""
        others = {name: timing for name, timing in self.timings.items() if name != "stolon"}
        if peers := [timing for name, timing in others.items() if name in PEER_INSTALLS]:
            others[FASTER_PEER] = min(peers, key=lambda timing: timing.latency)
        ours = self.timings.get("stolon")
        return {name: speedup(ours, theirs) for name, theirs in others.items()} if ours else {}


def measure(case: Case, contest: Contest) -> Result:
    """A failure or a wrong answer is an error if it is Stolon's. Another engine's is only recorded."""
    jobs = contest.jobs(case)
    engines: dict[str, Engine] = {}
    absent = {}
    with ExitStack() as stack:
        for name, job in jobs.items():
            loader = "stolon" if name == BASELINE else name
            try:
                if loader == "stolon":
                    run_once(loader, job)  # fills the cache, so that the compiler's memory is not counted
                engines[name] = stack.enter_context(start(loader, job))
            except StolonError as error:
                if name == "stolon":
                    raise
                absent[name] = str(error)
        agreements = _judge(case, contest, {name: engine.outputs for name, engine in engines.items()})
        if (ours := agreements.get("stolon")) and not ours.acceptable:
            raise StolonError(f"stolon differs from {ORACLE}, by a relative L2 error of {ours.error:.1e}")
        timings = race(engines, contest.rounds) if engines else {}
    return Result(agreements, timings, count_work(jobs.get("stolon") or case.job(contest.threads)), absent)


def _judge(case: Case, contest: Contest, outputs: Mapping[str, list[Array]]) -> dict[str, Agreement]:
    job = case.job(contest.threads)
    expected = outputs.get(ORACLE) or run_once(ORACLE, job)
    truth, tolerance = expected, case.tolerance
    if case.conversion:
        truth = run_once(ORACLE, replace(job, model=str(model_path(case.conversion.original))))
        tolerance = case.conversion.tolerance(relative_error(expected, truth))
    errors = {name: relative_error(actual, truth) for name, actual in outputs.items() if name != ORACLE}
    if contest.precision == "bf16":
        # Some models magnify rounding, and OpenVINO's error shows how much.
        tolerance = max(filter(math.isfinite, [tolerance, BFLOAT16_TOLERANCE, errors.get("openvino", 0.0)]))
    return {
        name: Agreement(relative_error(outputs[name], expected), error <= tolerance)
        for name, error in errors.items()
    }

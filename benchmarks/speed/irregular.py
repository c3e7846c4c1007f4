"""Check trees, pipelines, selection and loops beside ONNX Runtime: their speed, loading and scaling.

Building the models needs scikit-learn, skl2onnx, lightgbm, onnxmltools, torch and torchvision, and the trees'
other peer needs treelite, tl2cgen and gcc. That takes about ten minutes, once.
Exits with 1 on a miss.
"""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from statistics import median

from benchmarks.checks import Checks, add_rounds, check, describe_setup, parser_for, run_checks
from benchmarks.models import irregular_cases as cases
from benchmarks.models.cases import Feeds
from benchmarks.models.irregular_cases import boxes, irregular_path, normal, rows, texts, turns
from benchmarks.models.zoo import built
from benchmarks.speed import tree_compilers
from benchmarks.speed.scaling import times_as_long
from benchmarks.speed.startup import ENGINES, cold_start, warm_starts
from stolon.cli.timing.engine import TimingJob, run_once, start
from stolon.cli.timing.race import ROUNDS, race, relative_error, speedup
from stolon.core.errors import StolonError

MIB = 1 << 20
THREADS = 2
TOLERANCE = 1e-4  # of the relative L2 error. One wrong label, token or box is far more
ESTIMATORS = {"forest": cases.fitted_forest, "boosted": cases.fitted_booster}
MOST_COLD_LOAD = 5
LINEAR, SORTING = 12, 15  # the most time for ten times the work


def job_of(model: str, feeds: Feeds, **options: object) -> TimingJob:
    return TimingJob(str(irregular_path(model)), feeds, {"threads": THREADS, **options})


def against_peers(label: str, model: str, feeds: Feeds, least: float, rounds: int) -> bool:
    jobs = dict.fromkeys(ENGINES, job_of(model, feeds))
    if model in ESTIMATORS:
        library = built(
            f"{model}.so", lambda target: tree_compilers.compile_trees(ESTIMATORS[model](), target)
        )
        jobs["treelite"] = replace(jobs["stolon"], model=str(library), script=tree_compilers.__file__)
    try:
        with ExitStack() as stack:
            engines = {name: stack.enter_context(start(name, job)) for name, job in jobs.items()}
            timings = race(engines, rounds)
    except StolonError as error:
        return check(False, f"{label}: {error}")
    expected = engines.pop("onnxruntime").outputs
    # Treelite gives only the scores, which are the last output.
    errors = {name: relative_error(x.outputs, expected[-len(x.outputs) :]) for name, x in engines.items()}
    times = speedup(timings["stolon"], timings["onnxruntime"])
    return check(
        times >= least and max(errors.values()) <= TOLERANCE,
        f"{label}: {times:.2f} times as fast ({least}); ms: "
        + ", ".join(f"{name} {timing.latency * 1e3:.3g}" for name, timing in timings.items())
        + f"; {len(expected[0])} rows, differing by "
        + ", ".join(f"{error:.0e}" for error in errors.values())
        + f" ({TOLERANCE:.0e})",
    )


def trees(rounds: int) -> Iterator[bool]:
    for model in ESTIMATORS:
        for count, least in ((1, 1), (1000, 3)):
            yield against_peers(f"{model}-{count}", model, rows(count), least, rounds)


def pipelines(rounds: int) -> Iterator[bool]:
    for count in (1, 1000):
        yield against_peers(f"logistic-{count}", "logistic", rows(count), 1, rounds)
    yield against_peers("tfidf-100", "tfidf", {"X": texts(100)}, 1, rounds)


def detectors(rounds: int) -> Iterator[bool]:
    yield against_peers("suppress", "suppress", boxes(8400), 1, rounds)
    for model in ("ssdlite", "faster-rcnn"):
        yield against_peers(model, model, cases.picture(), 1, rounds)


def decoders(rounds: int) -> Iterator[bool]:
    yield against_peers("decoder-loop", "decoder-loop", turns(200), 1, rounds)
    for model in ("scripted-cat", "scripted-list"):
        yield against_peers(model, model, cases.source_sentence(), 1, rounds)


def loading(rounds: int) -> Iterator[bool]:
    """From the start of a process, imports included, to its first result."""
    job = job_of("forest", rows(1))
    ours, theirs = warm_starts(ENGINES, job, rounds).values()
    times = median(our / their for our, their in zip(ours, theirs, strict=True))
    figures = f"{median(ours):.2f} s and ONNX Runtime {median(theirs):.2f} s"
    yield check(times < 1, f"forest, warm: it loads in {figures}, {times:.2f} times as long (under 1)")

    peaks = []
    with tempfile.TemporaryDirectory() as cache:
        run_once("stolon", warm := replace(job, environment={"STOLON_CACHE_DIR": cache}))
        for name in ENGINES:
            with start(name, warm) as engine:
                peaks.append(engine.take_turn(0)[1] / MIB)
    yield check(
        peaks[0] < peaks[1],
        f"forest, warm: a process peaks at {peaks[0]:.0f} MiB (ONNX Runtime's {peaks[1]:.0f})",
    )

    cold = median(cold_start(job) for _ in range(min(rounds, 3)))
    times = cold / median(theirs)
    yield check(
        times <= MOST_COLD_LOAD,
        f"forest, cold: it loads in {cold:.2f} s, {times:.2f} times as long ({MOST_COLD_LOAD})",
    )


def tenfold_jobs() -> Iterator[tuple[str, TimingJob, TimingJob, float]]:
    yield "boosted, 300 trees", job_of("boosted", rows(1000)), job_of("boosted-tenfold", rows(1000)), LINEAR
    for model, unit, count, feeds, most in (
        ("forest", "rows", 1000, rows, LINEAR),
        ("boosted", "rows", 1000, rows, LINEAR),
        ("tfidf", "texts", 100, lambda count: {"X": texts(count)}, LINEAR),
        ("decoder-loop", "turns", 200, turns, LINEAR),
        ("append", "turns", 500, turns, LINEAR),
        ("suppress", "boxes", 8400, boxes, LINEAR),
    ):
        yield (
            f"{model}, {count:,} {unit}",
            job_of(model, feeds(count)),
            job_of(model, feeds(10 * count)),
            most,
        )
    few, many = (job_of("append", turns(count), memory_limit="64MiB") for count in (500, 5000))
    yield "append under a memory limit, 500 turns", few, many, LINEAR
    for model in cases.OPERATORS:
        few, many = (job_of(model, {"x": normal(count)}) for count in (100_000, 1_000_000))
        yield f"{model}, 100,000 elements", few, many, SORTING if model in ("sort", "unique") else LINEAR


def scaling(rounds: int) -> Iterator[bool]:
    for label, few, many, most in tenfold_jobs():
        try:
            times = times_as_long(many, few, rounds)
        except StolonError as error:
            yield check(False, f"{label}: {error}")
        else:
            yield check(times <= most, f"{label}: ten times as many take {times:.1f} times as long ({most})")


CHECKS: Checks = {part.__name__: part for part in (trees, pipelines, detectors, decoders, loading, scaling)}


def main() -> int:
    parser = parser_for(CHECKS, __doc__)
    add_rounds(parser, ROUNDS)
    arguments = parser.parse_args()
    print(f"{describe_setup(ENGINES)}; {THREADS} threads; rounds: {arguments.rounds}; targets in brackets")
    return run_checks(CHECKS, arguments.only, arguments.rounds)

"""Check that memory limits are kept, and what they cost.

Exits with 1 on a miss.
"""

import os
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

import stolon
from benchmarks.checks import check, describe_setup, parser_for, run_checks
from benchmarks.models.cases import CASES, tokens
from benchmarks.models.zoo import model_path
from stolon.cli.timing.engine import TimingJob, run_once, start
from stolon.cli.timing.race import ROUNDS, race, relative_error, speedup
from stolon.system.processes import peak_memory

MIB = 1 << 20
SLACK = 16 * MIB
THREADS = 2
TOKENS = 32
MOST_COLD_BYTES = 450 * MIB


def fixed_cost(folder: Path) -> int:
    """The peak of a process that runs a model of one node from the cache."""
    import onnx.parser

    text = '<ir_version: 10, opset_import: ["" : 21]> g (float[1] x) => (float[1] y) { y = Neg(x) }'
    onnx.save(onnx.parser.parse_model(text), path := folder / "one.onnx")
    job = TimingJob(str(path), {"x": np.ones(1, np.float32)}, {"threads": THREADS})
    run_once("stolon", job)
    with start("stolon", job) as engine:
        return engine.take_turn(0)[1]


def limited(name: str, job: TimingJob, limit: int, most_slowdown: float, fixed: int) -> Iterator[bool]:
    under = replace(job, options={**job.options, "memory_limit": limit})
    run_once("stolon", under)
    with start("stolon", job) as free, start("stolon", under) as held:
        timings = race({"free": free, "held": held}, ROUNDS)
        error, outputs = relative_error(held.outputs, free.outputs), held.outputs
    callers = sum(array.nbytes for array in (*job.feeds.values(), *outputs))
    above, slowdown = timings["held"].peak_bytes - fixed, speedup(timings["free"], timings["held"])
    yield check(error <= 1e-5, f"{name} under {limit // MIB} MiB: the error is {error:.1e} (1e-5)")
    yield check(
        above <= limit + SLACK + callers,
        f"{name}: the peak is {above / MIB:.1f} MiB above the fixed cost "
        f"({limit // MIB} + {SLACK // MIB} + the caller's {callers / MIB:.1f})",
    )
    finding = f"{name}: {timings['held'].latency * 1e3:.1f} ms, {slowdown:.2f} times as long as with no limit"
    yield check(slowdown <= most_slowdown, f"{finding} ({most_slowdown})")


def in_new_process(cache: Path, function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(_with_cache, str(cache), function, *arguments).result()


def _with_cache(cache: str, function: Callable[..., Any], *arguments: Any) -> tuple[Any, int]:
    os.environ["STOLON_CACHE_DIR"] = cache
    return function(*arguments), peak_memory()


def decode(path: str, limit: int | None) -> list[int]:
    feeds, chosen = tokens(np.random.default_rng(0), new=16, past=0), []
    with stolon.load(path, threads=THREADS, memory_limit=limit) as model:
        for _ in range(TOKENS):
            logits, *present = model.run(feeds).values()
            chosen.append(int(logits[0, -1].argmax()))
            mask = np.ones((1, present[0].shape[2] + 1), np.int64)
            feeds = dict(zip(feeds, [np.array([chosen[-1:]]), mask, *present], strict=True))
    return chosen


def run_file(path: str, limit: int, x: np.ndarray) -> np.ndarray:
    with stolon.load(path, threads=THREADS, memory_limit=limit) as model:
        return np.asarray(model.run({"x": x})["y"])


def language_model(folder: Path, fixed: int) -> Iterator[bool]:
    path, limit = str(model_path("smollm2")), 128 * MIB
    cold, cold_peak = in_new_process(folder / "cache", decode, path, limit)
    (warm, peak), (free, _) = (in_new_process(folder / "cache", decode, path, x) for x in (limit, None))
    yield check(cold == warm == free, f"smollm2 decodes the same {TOKENS} tokens under 128 MiB")
    yield check(
        cold_peak <= MOST_COLD_BYTES, f"smollm2: a cold start peaks at {cold_peak / MIB:.0f} MiB (450)"
    )
    yield check(
        peak - fixed <= limit + SLACK,
        f"smollm2: decoding peaks {(peak - fixed) / MIB:.1f} MiB above the fixed cost (128 + 16)",
    )
    yield from limited("smollm2-decode", CASES["smollm2-decode"].job(THREADS), limit, 2, fixed)


def large_batch(_: Path, fixed: int) -> Iterator[bool]:
    yield from limited("minilm-32x256", CASES["minilm-32x256"].job(THREADS), 96 * MIB, 1.15, fixed)


def huge_model(folder: Path, fixed: int) -> Iterator[bool]:
    from benchmarks.models import large_model

    path, limit = large_model.generate(folder / "large", 4), 512 * MIB
    x = np.random.default_rng(0).standard_normal((4, large_model.WIDTH), np.float32)
    (_, cold_peak), (y, peak) = (
        in_new_process(folder / "cache", run_file, str(path), limit, x) for _ in "cw"
    )
    error = relative_error([y], [large_model.expected(path, x)])
    yield check(error <= 1e-4, f"a model of 4 GiB under 512 MiB is {error:.1e} from NumPy (1e-4)")
    yield check(
        peak - fixed <= limit + SLACK,
        f"it peaks {(peak - fixed) / MIB:.1f} MiB above the fixed cost (512 + 16), "
        f"and a cold start at {cold_peak / MIB:.0f} MiB in all",
    )


CHECKS = {"smollm2": language_model, "minilm": large_batch, "huge": huge_model}


def main() -> int:
    parser = parser_for(CHECKS, __doc__)
    parser.add_argument("--folder", type=Path, help="on a disk with 9 GiB free; default: the temporary one")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
        fixed = fixed_cost(folder := Path(name))
        print(f"{describe_setup([])}; the fixed cost is {fixed / MIB:.0f} MiB")
        return run_checks(CHECKS, arguments.only, folder, fixed)

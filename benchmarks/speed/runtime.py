"""Measure the runtime against its targets: call overhead, `map`, priorities, `trim`, and a stress run."""

import gc
import re
import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import onnxruntime

import stolon
from benchmarks.checks import check, describe_setup, parser_for, run_checks
from benchmarks.models.cases import CASES
from benchmarks.models.zoo import model_path
from benchmarks.stress.mixed_runs import Stress, from_text
from stolon.core.dtypes import Array

THREADS = 2
STRESS_RUNS, STRESS_ROUNDS, STRESS_THREADS = 100_000, 10, 4


def seconds(work: Callable[[], object]) -> float:
    return timeit.timeit(work, number=1)


def anonymous_mib() -> float:
    return int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def overhead() -> Iterator[bool]:
    """Microseconds for a call, in alternating rounds."""
    links = (f"m{i} = MatMul(x{i}, w)  x{i + 1} = Softmax(m{i})" for i in range(50))
    square = np.random.default_rng(0).standard_normal((4, 4), np.float32)
    graphs = [
        (
            "100 nodes",
            from_text(f"g (float[4,4] x0) => (float[4,4] x50) {{ {' '.join(links)} }}", w=square),
            1,
        ),
        ("one node", from_text("g (float[4,4] x0) => (float[4,4] y) { y = Relu(x0) }"), 1.5),
    ]
    options, feeds = onnxruntime.SessionOptions(), {"x0": square}
    options.intra_op_num_threads = THREADS
    for name, graph, most in graphs:
        model = stolon.load(graph, threads=THREADS)
        session = onnxruntime.InferenceSession(graph.SerializeToString(), options)
        np.testing.assert_allclose([*model.run(feeds).values()], session.run(None, feeds), atol=1e-6)
        calls = partial(model.run, feeds), partial(session.run, None, feeds)
        rounds = [[timeit.timeit(call, number=500) / 500 * 1e6 for call in calls] for _ in range(30)]
        ours, theirs = map(median, zip(*rounds, strict=True))
        figures = f"{ours:.1f} us against ONNX Runtime's {theirs:.1f}"
        yield check(ours <= most * theirs, f"{name}: {figures}, {ours / theirs:.2f} times (at most {most})")


def prefetch() -> Iterator[bool]:
    model, feeds = stolon.load(model_path("minilm"), threads=THREADS), CASES["minilm-1x128"].feeds()
    computing = median(seconds(partial(model.run, feeds)) for _ in range(30))

    def batches() -> Iterator[dict[str, Array]]:
        for _ in range(40):
            time.sleep(computing)
            yield feeds

    ratio = median(
        seconds(lambda: list(model.map(batches()))) / seconds(lambda: list(map(model.run, batches())))
        for _ in range(3)
    )
    yield check(ratio <= 0.6, f"map takes {ratio:.2f} of the plain loop's time (at most 0.6)")


def priority() -> Iterator[bool]:
    """The small request arrives at ten points in the large one's run, and the slowest counts."""
    model, urgent = stolon.load(model_path("minilm"), threads=THREADS), stolon.device().stream(priority=1)
    large, small = CASES["minilm-32x256"].feeds(), CASES["minilm-1x16"].feeds()
    model.run(small)
    alone, waits = min(seconds(partial(model.run, large)) for _ in range(2)), []
    for tenth in range(10):
        batch = model.submit(large)
        time.sleep(alone * (tenth + 0.5) / 11)
        waits.append(seconds(lambda: model.submit(small, urgent).result()))
        batch.cancel()
        stolon.device().synchronize()
    figures = (
        f"{median(waits) * 1e3:.0f} ms, at worst {max(waits) * 1e3:.0f}, during one of {alone * 1e3:.0f} ms"
    )
    yield check(
        max(waits) < alone / 10, f"an urgent run takes {figures}: {max(waits) / alone:.3f} (under 0.1)"
    )


def trim() -> Iterator[bool]:
    model, feeds = stolon.load(model_path("minilm"), threads=THREADS), CASES["minilm-32x256"].feeds()
    gc.collect()
    stolon.device().trim()
    before = anonymous_mib()
    model.run(feeds)
    held = anonymous_mib() - before
    stolon.device().trim()
    left = anonymous_mib() - before
    yield check(left <= 20, f"a large run leaves {held:.0f} MiB, and {left:.1f} after trim (at most 20)")


def stress() -> Iterator[bool]:
    """Growth is counted from the end of a first round, which compiles and fills the bounded caches."""
    with stolon.Runtime(threads=THREADS) as runtime:
        mixed, runs = Stress(runtime), STRESS_RUNS // STRESS_ROUNDS
        tally = mixed.run(runs, STRESS_THREADS, seed=0)
        before = anonymous_mib()
        for seed in range(1, STRESS_ROUNDS):
            tally += mixed.run(runs, STRESS_THREADS, seed)
        growth, used = anonymous_mib() - before, runtime.memory_stats().used
    yield check(tally == {"right": STRESS_RUNS}, f"{STRESS_RUNS:,} mixed runs: {dict(tally)} (all right)")
    finding = f"they leave {used} bytes in the pool (none), and {growth:+.1f} MiB resident (at most 4)"
    yield check(used == 0 and growth <= 4, finding)


CHECKS = {measure.__name__: measure for measure in (overhead, trim, prefetch, priority, stress)}


def main() -> int:
    arguments = parser_for(CHECKS, __doc__).parse_args()
    onnxruntime.disable_telemetry_events()
    print(describe_setup(["onnxruntime"]))
    return run_checks(CHECKS, arguments.only)

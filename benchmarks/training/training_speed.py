"""Time training steps against eager PyTorch's, and under a memory limit.

Exits with 1 on a miss.
"""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import stolon
from benchmarks.checks import check, describe_setup, parser_for, run_checks
from benchmarks.models import twins
from benchmarks.models.cases import sentences
from benchmarks.models.smollm2 import optimum_folder
from benchmarks.models.zoo import model_path
from benchmarks.training import trainers
from stolon.cli.terminal import milliseconds
from stolon.cli.timing.engine import TimingJob, run_once, start
from stolon.cli.timing.race import race, relative_error, speedup, started
from stolon.core.dtypes import Array
from stolon.core.sizes import format_size

THREADS = 2
ROUNDS = 12
LONG_ROUNDS = 4  # for steps of several seconds
SAME_LOSSES = 1e-4

Batch = Mapping[str, Array]


def job_of(model: Path, batches: Sequence[Batch], **options: Any) -> TimingJob:
    feeds = {name: np.stack([batch[name] for batch in batches]) for name in batches[0]}
    paths = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {"PYTHONPATH": os.pathsep.join(paths)}
    return TimingJob(str(model), feeds, {"threads": THREADS, **options}, environment, trainers.__file__)


def token_batches(count: int, batch: int, length: int) -> list[Batch]:
    random = np.random.default_rng(0)
    return [
        sentences(random, batch, length) | {"target": random.integers(0, 384, (batch, length))}
        for _ in range(count)
    ]


def same_losses(name: str, actual: list[Array], expected: list[Array]) -> bool:
    error, steps = relative_error(actual, expected), len(expected[0])
    return check(error <= SAME_LOSSES, f"{name}: {steps} losses differ by {error:.1e} ({SAME_LOSSES:g})")


def against_pytorch(
    name: str, job: TimingJob, least_speedup: float, rounds: int = ROUNDS, most_memory: float = 1
) -> Iterator[bool]:
    with started(["stolon", "pytorch"], job) as engines:
        yield same_losses(name, engines["stolon"].outputs, engines["pytorch"].outputs)
        ours, theirs = race(engines, rounds).values()
    yield check(
        speedup(ours, theirs) >= least_speedup,
        f"{name}: a step takes {milliseconds(ours.latency)} to PyTorch's {milliseconds(theirs.latency)}, "
        f"{speedup(ours, theirs):.2f} times as fast ({least_speedup})",
    )
    yield check(
        ours.peak_bytes <= most_memory * theirs.peak_bytes,
        f"{name}: the peaks are {format_size(ours.peak_bytes)} and {format_size(theirs.peak_bytes)}, "
        f"a ratio of {ours.peak_bytes / theirs.peak_bytes:.2f} ({most_memory})",
    )


def mlp() -> Iterator[bool]:
    random = np.random.default_rng(0)
    # Enough batches that they are not soon learnt by heart, which would leave tiny gradients to time.
    batches = [twins.mlp_batch(random) for _ in range(100)]
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(twins.mlp_in_onnx(), path := Path(folder, "mlp.onnx"))
        yield from against_pytorch("mlp-64", job_of(path, batches, twin="mlp", optimizer="Adam"), 1.5)


def minilm() -> Iterator[bool]:
    job = job_of(model_path("minilm"), token_batches(4, 8, 64), twin="minilm", optimizer="AdamW")
    yield from against_pytorch("minilm-8x64", job, 1.5)


def lora() -> Iterator[bool]:
    texts, folder = np.random.default_rng(0).integers(100, 3000, (2, 4, 257)), optimum_folder("135M")
    batches = [{"input_ids": ids[:, :-1], "target": ids[:, 1:]} for ids in texts]
    with tempfile.TemporaryDirectory() as scratch:
        with stolon.Trainer(folder, lora=twins.LORA) as trainer:  # this also fills the cache
            np.savez(adapters := f"{scratch}/adapters.npz", allow_pickle=False, **trainer.weights())
            trainer.gradients(batches[0])
        job = job_of(
            folder,
            batches,
            twin="smollm2_with_lora",
            optimizer="AdamW",
            lora=asdict(twins.LORA),
            adapters=adapters,
        )
        yield from against_pytorch("smollm2-lora-4x256", job, 1.5, LONG_ROUNDS, most_memory=0.5)


def limited() -> Iterator[bool]:
    name, path, batches = "minilm-32x256", model_path("minilm"), token_batches(2, 32, 256)

    def summary(limit: int | None) -> stolon.Summary:
        with stolon.Trainer(path, threads=THREADS, memory_limit=limit) as trainer:
            return trainer.summary({key: array.shape for key, array in batches[0].items()})

    ample = summary(None)
    limit = ample.weight_bytes + ample.workspace_bytes // 3
    workspace = summary(limit).workspace_bytes
    yield check(
        workspace <= ample.workspace_bytes / 3,
        f"{name}: a limit of {format_size(limit)} cuts the workspace "
        f"from {format_size(ample.workspace_bytes)} to {format_size(workspace)} (a third)",
    )
    job = job_of(path, batches, optimizer="AdamW")
    under = replace(job, options={**job.options, "memory_limit": limit})
    run_once("stolon", under)  # fills the cache, so that the compiler's memory is not counted
    with start("stolon", job) as first, start("stolon", under) as second:
        yield same_losses(name, second.outputs, first.outputs)
        free, held = race({"free": first, "held": second}, LONG_ROUNDS).values()
    yield check(
        speedup(free, held) <= 1.35,
        f"{name}: a step takes {milliseconds(held.latency)} under the limit and {milliseconds(free.latency)} "
        f"without, {speedup(free, held):.2f} times as long (1.35); "
        f"the peaks are {format_size(held.peak_bytes)} and {format_size(free.peak_bytes)}",
    )


CHECKS = {"mlp": mlp, "minilm": minilm, "lora": lora, "limit": limited}


def main() -> int:
    arguments = parser_for(CHECKS, __doc__).parse_args()
    print(f"{describe_setup(['torch'])}; {THREADS} threads")
    return run_checks(CHECKS, arguments.only)

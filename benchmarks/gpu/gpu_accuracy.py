"""Check real models on a GPU against the CPU, whole and split between the two.

Exits with 1 on a miss.
"""

import argparse
from collections.abc import Iterator
from typing import Any

import numpy as np

import stolon
from benchmarks.checks import check, exit_status
from benchmarks.models.cases import CASES, case_name, sentences
from benchmarks.models.zoo import model_path
from stolon.cli.timing.race import relative_error
from stolon.runtime.calls.profiles import tracing

DEFAULT_CASES = ("minilm-1x128", "resnet50", "smollm2-decode")
TOLERANCE = 1e-4
SHAPES = ((1, 7), (3, 33), (1, 128), (4, 20))
BATCHES = 12


def whole(name: str, device: str) -> bool:
    path, feeds = model_path(CASES[name].model), CASES[name].feeds()
    with stolon.load(path) as on_cpu, stolon.load(path, device=device) as on_gpu:
        expected = list(on_cpu.run(feeds).values())
        with tracing() as trace:
            error = relative_error(list(on_gpu.run(feeds).values()), expected)
    kernels = _spans(trace.events, "kernel")
    left = len(_spans(trace.events, "host")) + sum("device" not in span["args"] for span in kernels)
    return check(
        error <= TOLERANCE and not left,
        f"{name}: the error is {error:.1e} ({TOLERANCE:g}); {len(kernels)} kernels, {left} steps on the CPU",
    )


def alternate_layers(device: str) -> Iterator[bool]:
    path, random = model_path("minilm"), np.random.default_rng(0)
    placement = {"/encoder/layer.[135]/*": "cpu"}
    with stolon.load(path) as on_cpu, stolon.load(path, device=device, placement=placement) as split:
        for shape in SHAPES:
            feeds = sentences(random, *shape)
            error = relative_error(list(split.run(feeds).values()), list(on_cpu.run(feeds).values()))
            yield check(
                error <= TOLERANCE, f"minilm in alternate layers at {shape}: the error is {error:.1e}"
            )
        with tracing() as trace:
            for _ in split.map(sentences(random, *SHAPES[-1]) for _ in range(BATCHES)):
                pass
        copies, kernels = _spans(trace.events, "copy"), _spans(trace.events, "kernel")
        overlapping = sum(any(_overlap(copy, kernel) for kernel in kernels) for copy in copies)
        yield check(
            overlapping > 0,
            f"map: {split.summary().copies} copies a run; {overlapping} of {len(copies)} overlap a kernel",
        )


def _spans(events: list[dict[str, Any]], category: str) -> list[dict[str, Any]]:
    return [event for event in events if event.get("cat") == category]


def _overlap(a: dict[str, Any], b: dict[str, Any]) -> bool:
    return bool(a["tid"] != b["tid"] and a["ts"] < b["ts"] + b["dur"] and b["ts"] < a["ts"] + a["dur"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", type=case_name, help=f"default: {', '.join(DEFAULT_CASES)}")
    parser.add_argument("--device", default="opencl", help="default: %(default)s")
    arguments = parser.parse_args()
    passed = [whole(name, arguments.device) for name in arguments.cases or DEFAULT_CASES]
    return exit_status([*passed, *alternate_layers(arguments.device)])

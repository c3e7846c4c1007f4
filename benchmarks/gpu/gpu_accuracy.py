"""Check real models on a GPU against the CPU, whole and split between the two.

Building the four-bit model needs `make .venv/.pytorch`. Exits with 1 on a miss.
"""

import argparse
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import stolon
from benchmarks.accuracy.platforms import without_rounding
from benchmarks.checks import check, exit_status
from benchmarks.models import smollm2
from benchmarks.models.cases import CASES, case_name, sentences
from benchmarks.models.zoo import model_path
from stolon.cli.timing.race import relative_error
from stolon.runtime.calls.profiles import tracing

DEFAULT_CASES = ("minilm-1x128", "resnet50", "smollm2-decode")
TOLERANCE = 1e-4
SHAPES = ((1, 7), (3, 33), (1, 128), (4, 20))
BATCHES = 12
PROMPT, NEW_TOKENS = "The capital of France is", 8


def whole(name: str, device: str) -> bool:
    path, feeds = model_path(CASES[name].model), CASES[name].feeds()
    with stolon.load(path) as on_cpu, stolon.load(path, device=device) as on_gpu:
        expected = list(on_cpu.run(feeds).values())
        with tracing() as trace:
            error = relative_error(list(on_gpu.run(feeds).values()), expected)
    kernels, left = _spans(trace.events, "kernel"), _steps_on_the_cpu(trace.events)
    return check(
        error <= TOLERANCE and not left,
        f"{name}: the error is {error:.1e} ({TOLERANCE:g}); {len(kernels)} kernels, {left} steps on the CPU",
    )


def four_bit_decoding(device: str) -> bool:
    """A GPU leaves activations in float32, so the CPU's tokens come from a model that does too."""
    folder, settings = smollm2.genai_folder("135M"), {"max_new_tokens": NEW_TOKENS, "temperature": 0}
    with tempfile.TemporaryDirectory() as scratch:
        exact = shutil.copytree(folder, Path(scratch, "exact"))
        (exact / "model.onnx").write_bytes(without_rounding(folder / "model.onnx"))
        with stolon.LanguageModel(exact) as on_cpu:
            expected = on_cpu.generate(PROMPT, **settings).text
    with stolon.LanguageModel(folder, device=device) as on_gpu, tracing() as trace:
        text = on_gpu.generate(PROMPT, **settings).text
    left = _steps_on_the_cpu(trace.events)
    copied = sum(span["args"]["bytes"] for span in _spans(trace.events, "copy")) // NEW_TOKENS
    return check(
        text == expected and not left,
        f"smollm2-int4 goes on with {text!r} ({expected!r}); {left} steps on the CPU, "
        f"{copied:,} bytes copied a token",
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


def _steps_on_the_cpu(events: list[dict[str, Any]]) -> int:
    return len(_spans(events, "host")) + sum("device" not in x["args"] for x in _spans(events, "kernel"))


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
    return exit_status([*passed, four_bit_decoding(arguments.device), *alternate_layers(arguments.device)])

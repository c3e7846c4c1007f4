"""Real models on Arm or Windows, cold, warm and under a memory limit, against ONNX Runtime on this machine.

It runs them through `tests/platforms/python`. Building the four-bit model needs `make .venv/.pytorch`.
"""

import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from argparse import ArgumentParser
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import stolon
from benchmarks.checks import check, exit_status
from benchmarks.models import smollm2
from benchmarks.models.cases import CASES, Feeds, sentences
from benchmarks.models.zoo import model_path
from stolon.cache import Cache
from stolon.cli.timing.race import relative_error
from stolon.cli.timing.worker import load_onnxruntime
from stolon.system.processes import peak_memory

MIB = 1 << 20
LIMIT, SLACK = 16 * MIB, 16 * MIB
LAYERS, WIDTH = 8, 2048  # 128 MiB of weights, which stand out from an emulator's own peak
THREADS, FLOAT_TOLERANCE = 2, 1e-4
PROMPT, NEW_TOKENS = "The capital of France is", 4
ROUNDING_FACTOR = 1.25  # of ONNX Runtime's own distance from float32, where both round activations to bytes
FOREIGN_PYTHON = Path(__file__).parents[2] / "tests" / "platforms" / "python"

Jobs = dict[str, tuple[str, Feeds]]  # a model's path, and its inputs


def run_all(jobs: Jobs, language_model: str) -> tuple[dict[str, Any], int]:
    """The results, and how many programs the cache then holds."""
    results: dict[str, Any] = {}
    for name, (path, feeds) in jobs.items():
        with stolon.load(path, threads=THREADS) as model:
            results[name] = list(model.run(feeds).values())
    with stolon.LanguageModel(language_model, threads=THREADS) as generator:
        results["text"] = generator.generate(PROMPT, max_new_tokens=NEW_TOKENS, temperature=0).text
    return results, Cache().info().entries


def run_limited(path: str, feeds: Feeds, limit: int | None) -> tuple[list[Any], int]:
    """The results, and by how much that raised the peak over a model of one node."""
    small = Path(path).with_name("one.onnx")
    with stolon.load(small, threads=THREADS, memory_limit=limit) as model:
        model.run({"x": np.ones(1, np.float32)})
    before = peak_memory()
    with stolon.load(path, threads=THREADS, memory_limit=limit) as model:
        return list(model.run(feeds).values()), peak_memory() - before


def abroad(platform: str, folder: Path, function: str, *arguments: object) -> Any:
    """One of this module's functions, in a new process of that platform."""
    (message := folder / "message").write_bytes(pickle.dumps((function, arguments)))
    command = [str(FOREIGN_PYTHON), platform, "-m", __name__, str(message)]
    subprocess.run(command, env={**os.environ, "STOLON_CACHE_DIR": str(folder / "cache")}, check=True)
    return pickle.loads(message.read_bytes())


def reference(path: Path | str, feeds: Feeds) -> list[Any]:
    return load_onnxruntime(str(path), {"threads": THREADS})(feeds)


def prompt_feeds(folder: Path) -> Feeds:
    decoder = json.loads((folder / "genai_config.json").read_bytes())["model"]["decoder"]
    empty = np.zeros((1, decoder["num_key_value_heads"], 0, decoder["head_size"]), np.float32)
    layers, ids = range(decoder["num_hidden_layers"]), np.array([[504, 3575, 282, 4649, 314]])
    cache = {f"past_key_values.{layer}.{part}": empty for layer in layers for part in ("key", "value")}
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), **cache}


def without_rounding(path: Path) -> bytes:
    """A four-bit model whose activations stay float32."""
    import onnx

    model = onnx.load(path)
    for attribute in (x for node in model.graph.node for x in node.attribute if x.name == "accuracy_level"):
        attribute.i = 0
    return bytes(model.SerializeToString())


def real_models(platform: str, folder: Path) -> Iterator[bool]:
    four_bits, sentence = smollm2.genai_folder("135M"), sentences(np.random.default_rng(0), 1, 16)
    jobs: Jobs = {
        "minilm": (str(model_path("minilm")), sentence),
        "minilm-int8": (str(model_path("minilm-int8")), sentence),
        "silero-vad": (str(model_path("silero-vad")), CASES["silero-vad"].feeds()),
        "smollm2-int4": (str(four_bits / "model.onnx"), prompt_feeds(four_bits)),
    }
    theirs = {name: reference(*job) for name, job in jobs.items()}
    shutil.copytree(four_bits, folder / "exact")
    (exact_path := folder / "exact" / "model.onnx").write_bytes(without_rounding(four_bits / "model.onnx"))
    exact = theirs | {"minilm-int8": theirs["minilm"]}
    exact["smollm2-int4"] = reference(exact_path, jobs["smollm2-int4"][1])
    tolerances = {"minilm": CASES["minilm-1x16"].tolerance, "silero-vad": CASES["silero-vad"].tolerance}
    for name in ("minilm-int8", "smollm2-int4"):
        tolerances[name] = ROUNDING_FACTOR * relative_error(theirs[name], exact[name])

    (cold, stored), (warm, entries) = (
        abroad(platform, folder, "run_all", jobs, str(four_bits)) for _ in "cw"
    )
    for name, tolerance in tolerances.items():
        error = relative_error(cold[name], exact[name])
        yield check(error <= tolerance, f"{name}: the error is {error:.1e} ({tolerance:.1e})")
    # A processor with no dot product leaves the activations in float32, and may choose other tokens.
    rounds = relative_error(cold["smollm2-int4"], exact["smollm2-int4"]) > FLOAT_TOLERANCE
    with stolon.LanguageModel(four_bits if rounds else exact_path.parent) as generator:
        text = generator.generate(PROMPT, max_new_tokens=NEW_TOKENS, temperature=0).text
    yield check(
        cold["text"] == warm["text"] == text, f"smollm2-int4 goes on with {cold['text']!r} ({text!r})"
    )
    is_same = all(relative_error(warm[name], cold[name]) == 0 for name in jobs)
    yield check(is_same and entries == stored > 0, "a warm start compiles nothing, and gives the same bits")


def memory_limit(platform: str, folder: Path) -> Iterator[bool]:
    import onnx

    header, random = '<ir_version: 10, opset_import: ["" : 21]> g', np.random.default_rng(0)
    one = f"{header} (float[1] x) => (float[1] y) {{ y = Neg(x) }}"
    onnx.save(onnx.parser.parse_model(one), folder / "one.onnx")
    nodes = " ".join(f"p{i} = MatMul(x{i}, w{i}) x{i + 1} = Tanh(p{i})" for i in range(LAYERS))
    model = onnx.parser.parse_model(
        f"{header} (float[1, {WIDTH}] x0) => (float[1, ?] x{LAYERS}) {{ {nodes} }}"
    )
    for i in range(LAYERS):
        weights = random.standard_normal((WIDTH, WIDTH), np.float32) / WIDTH**0.5
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, f"w{i}"))
    onnx.save(model, path := folder / "layers.onnx")
    feeds, peaks = {"x0": random.standard_normal((1, WIDTH), np.float32)}, {}
    for limit in (LIMIT, LIMIT, None):  # the first fills the cache
        outputs, peaks[limit] = abroad(platform, folder, "run_limited", str(path), feeds, limit)
        if limit:
            error = relative_error(outputs, reference(path, feeds))
    yield check(error <= FLOAT_TOLERANCE, f"dense layers under a limit: the error is {error:.1e}")
    yield check(
        peaks[LIMIT] <= LIMIT + SLACK < peaks[None],
        f"they add {peaks[LIMIT] / MIB:.0f} MiB to the peak under a limit "
        f"({LIMIT // MIB} + {SLACK // MIB}), and {peaks[None] / MIB:.0f} with none",
    )


def main() -> int:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("platform", choices=["arm", "windows"])
    platform = parser.parse_args().platform
    with tempfile.TemporaryDirectory() as folder:
        return exit_status([*real_models(platform, Path(folder)), *memory_limit(platform, Path(folder))])


if __name__ == "__main__":
    name, given = pickle.loads(Path(sys.argv[1]).read_bytes())
    Path(sys.argv[1]).write_bytes(pickle.dumps(globals()[name](*given)))

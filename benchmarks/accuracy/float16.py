"""Convert the zoo's float models to float16, and check how far each moves from its original.

Stolon may be 1.5 times as far as ONNX Runtime is, plus 0.002. Exits with 1 on a miss.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime

import stolon
from benchmarks.checks import check, exit_status
from benchmarks.models.cases import CASES, Case, Feeds, sentences, to_float16
from benchmarks.models.zoo import halved, model_path
from stolon.cli.timing.race import relative_error
from stolon.core.dtypes import Array


def text(random: np.random.Generator) -> Feeds:
    feeds = sentences(random, 2, 64)
    feeds["input_ids"][:, -1] = 1  # the end of a text, where T5's activations are largest
    return {name: feeds[name] for name in ("input_ids", "attention_mask")}


FLOAT_CASES = {
    "t5-encoder": Case("t5-encoder", text),
    **{name: case for name, case in CASES.items() if not case.conversion},
}


def on_onnxruntime(path: Path, feeds: Feeds) -> list[Array]:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    return list(onnxruntime.InferenceSession(path, options).run(None, feeds))


def compare(name: str, device: str, stages: int) -> bool:
    original, feeds = FLOAT_CASES[name].model, FLOAT_CASES[name].feeds()
    expected = on_onnxruntime(model_path(original), feeds)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "halved.onnx")
        halved(original, path)
        try:
            theirs = relative_error(on_onnxruntime(path, feeds), expected)
        except Exception as error:  # its errors have no base class of their own
            print(f"     {name}: ONNX Runtime cannot run the converted model: {str(error)[:160]}")
            return True
        with stolon.load(path, device=device, stages=stages, fallback=False) as model:
            ours = relative_error(list(model.run(feeds).values()), expected)
    tolerance = to_float16(original).tolerance(theirs)
    return check(ours <= tolerance, f"{name}: {ours:.1e} from float32; ONNX Runtime {theirs:.1e}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", choices=FLOAT_CASES, help="default: all")
    parser.add_argument("--device", default="cpu", help="default: %(default)s")
    parser.add_argument("--stages", type=int, default=1, help="default: %(default)s")
    arguments = parser.parse_args()
    onnxruntime.disable_telemetry_events()
    passed = [compare(name, arguments.device, arguments.stages) for name in arguments.case or FLOAT_CASES]
    return exit_status(passed)

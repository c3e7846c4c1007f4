"""Whether Stolon runs what ONNX Runtime's own tools write.

The quantisers and optimisers convert the zoo and a recurrent model. Each file that ONNX Runtime itself can
run must load with `fallback=False`, and agree with it. The files are kept in the zoo's folder.
The transformer optimiser needs PyTorch.
"""

import argparse
import logging
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
from numpy.random import Generator
from onnxruntime.quantization import QuantFormat, QuantType, quantize_dynamic, quantize_static
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
from onnxruntime.transformers.optimizer import optimize_model

import stolon
from benchmarks.accuracy.float16 import text
from benchmarks.models.cases import CASES, Feeds, audio, noise, phonemes, sentences, tokens
from benchmarks.models.zoo import model_path, zoo_folder
from stolon.cli.timing.race import relative_error
from stolon.core.dtypes import Array

TOLERANCE = 1e-3  # of the relative L2 error against ONNX Runtime, on the same file
# A quantiser turns a last bit into a whole step, and later layers magnify that. So a file that misses the
# tolerance is compared in pieces, each of which starts from ONNX Runtime's bytes.
QUANTISERS = ("QuantizeLinear", "DynamicQuantizeLinear", "QLinear", "QGemm")


def strokes(random: Generator) -> Feeds:
    """A line that passes for text. Where all scores are near 0, ONNX Runtime's Sigmoid has few digits."""
    page = np.ones((1, 3, 96, 96), np.float32)
    page[..., 40:56, 8:88] = random.choice([-1, 1], (4, 40)).repeat(4, 0).repeat(2, 1)
    return {"x": page}


INPUTS: dict[str, Callable[[Generator], Feeds]] = {
    "recurrent": lambda random: {"ids": random.integers(0, 100, (12, 3))},
    "silero-vad": audio,
    "magika": CASES["magika"].draw,
    "minilm": lambda random: sentences(random, 2, 16),
    "ocr-det": strokes,
    "resnet50": CASES["resnet50"].draw,
    "piper": lambda random: phonemes(random, 12),
    "whisper-encoder": CASES["whisper-encoder"].draw,
    "t5-encoder": text,
    "smollm2": lambda random: tokens(random, new=4, past=4),
}
ARCHITECTURES = {"whisper-encoder": "bart", "t5-encoder": "t5", "smollm2": "gpt2"}  # else "bert"


def feeds_of(model: str) -> Feeds:
    return INPUTS[model](np.random.default_rng(0))


def dynamic(_: str, source: Path, target: Path, **options: object) -> None:
    # After the optimiser, ONNX cannot infer the types of com.microsoft's results.
    extra = {"DefaultTensorType": onnx.TensorProto.FLOAT, "EnableSubgraph": True}
    quantize_dynamic(source, target, extra_options=extra, **options)


def static(model: str, source: Path, target: Path, **options: object) -> None:
    samples = SimpleNamespace(get_next=partial(next, iter([feeds_of(model)]), None))
    extra = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantize_static(source, target, samples, extra_options=extra, **options)


def bnb4(_: str, source: Path, target: Path) -> None:
    quantizer = MatMulBnb4Quantizer(onnx.load(source), MatMulBnb4Quantizer.NF4, block_size=64)
    quantizer.process()
    quantizer.model.save_model_to_file(str(target))


def transformer(model: str, source: Path, target: Path) -> None:
    optimize_model(str(source), ARCHITECTURES.get(model, "bert")).save_model_to_file(str(target))


def extended(_: str, source: Path, target: Path) -> None:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(target)
    # Otherwise the new file would point at the old one's weights, by a path relative to the old folder.
    options.add_session_config_entry(
        "session.optimized_model_external_initializers_file_name", f"{target.name}.data"
    )
    onnxruntime.InferenceSession(source, options)


TOOLS: dict[str, Callable[[str, Path, Path], None]] = {
    "dynamic": dynamic,
    "channels": partial(dynamic, per_channel=True, weight_type=QuantType.QUInt8),
    "qdq": partial(static, quant_format=QuantFormat.QDQ),
    "qoperator": partial(static, quant_format=QuantFormat.QOperator, activation_type=QuantType.QUInt8),
    "bnb4": bnb4,
    "transformer": transformer,
    "extended": extended,
}
RECIPES = [
    *TOOLS,
    *(f"transformer+{tool}" for tool in ("dynamic", "qdq", "qoperator")),
    *(f"{tool}+extended" for tool in ("dynamic", "qdq")),
]


def recurrent_model(target: Path) -> None:
    """A tagger: an embedding, an LSTM in both directions, another LSTM, a GRU and a projection."""
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 17]>
        tagger (int64[T,N] ids) => (float[T,N,10] tags) <int64[3] joined = {0,0,-1}, int64[1] way = {1}> {
            words = Gather(table, ids)
            both = LSTM<hidden_size=32, direction="bidirectional">(words, w1, r1, b1)
            paired = Transpose<perm=[0,2,1,3]>(both)
            first = Reshape(paired, joined)
            forward = LSTM<hidden_size=32>(first, w2, r2)
            second = Squeeze(forward, way)
            gated = GRU<hidden_size=32, linear_before_reset=1>(second, w3, r3)
            third = Squeeze(gated, way)
            tags = MatMul(third, projection)
        }""")
    shapes = {"table": (100, 16), "w1": (2, 128, 16), "r1": (2, 128, 32), "b1": (2, 256), "w2": (1, 128, 64)}
    shapes |= {"r2": (1, 128, 32), "w3": (1, 96, 32), "r3": (1, 96, 32), "projection": (32, 10)}
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(noise(random, *shape) / 4, name))
    onnx.save(model, target)


def converted(model: str, tools: list[str]) -> Path:
    """The file that `tools` make of the model, one after another."""
    if not tools and model != "recurrent":
        return model_path(model)
    target = zoo_folder() / "ort-tools" / "+".join([model, *tools]) / "model.onnx"
    if not target.exists():
        target.parent.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent.parent) as staging, redirect_stdout(sys.stderr):
            draft = Path(staging, "draft", target.name)
            draft.parent.mkdir()
            if tools:
                TOOLS[tools[-1]](model, converted(model, tools[:-1]), draft)
            else:
                recurrent_model(draft)
            draft.parent.rename(target.parent)
    return target


def run_onnxruntime(model: Path | bytes, feeds: Feeds) -> list[Array]:
    """With no optimiser, which would put other operators in the place of the file's."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.x64quantprecision", "1")  # or sums saturate without VNNI
    options.intra_op_num_threads = 1  # its quantised LSTM gives each thread's rows a scale of their own
    session = onnxruntime.InferenceSession(model, options)
    return list(session.run(None, {port.name: feeds[port.name] for port in session.get_inputs()}))


def run_stolon(model: Path | onnx.ModelProto, feeds: Feeds) -> list[Array]:
    with stolon.load(model, fallback=False) as loaded:
        return list(loaded.run({port.name: feeds[port.name] for port in loaded.inputs}).values())


def compare_in_pieces(model: onnx.ModelProto, feeds: Feeds) -> tuple[float, int]:
    """The outputs' error, and the most steps that any quantiser is off by."""
    graph, count = model.graph, len(model.graph.output)
    cuts = [node for node in graph.node if node.op_type.startswith(QUANTISERS)]
    graph.output.extend(onnx.ValueInfoProto(name=node.output[0]) for node in cuts)
    expected = run_onnxruntime(model.SerializeToString(), feeds)
    for node, port, levels in zip(cuts, graph.output[count:], expected[count:], strict=True):
        code = onnx.helper.np_dtype_to_tensor_dtype(levels.dtype)
        graph.input.append(onnx.helper.make_tensor_value_info(port.name, code, levels.shape))
        feeds = {**feeds, port.name: levels}
        node.output[0] = f"{port.name}/own"
        port.CopyFrom(onnx.helper.make_tensor_value_info(node.output[0], code, None))
    actual = run_stolon(model, feeds)
    draws = {node.output[0] for node in graph.node if node.op_type.startswith("Random")}
    steps = [
        np.abs(ours.astype(np.int32) - theirs).max(initial=0)
        for node, ours, theirs in zip(cuts, actual[count:], expected[count:], strict=True)
        if node.input[0] not in draws  # each engine has its own
    ]
    return relative_error(actual[:count], expected[:count]), max(steps, default=0)


def check(model: str, tools: list[str]) -> tuple[str, str]:
    """A verdict, and its grounds."""
    feeds = feeds_of(model)
    try:
        file = converted(model, tools)
        expected = run_onnxruntime(file, feeds)
    except ImportError:
        raise
    except Exception as error:  # the tools raise anything
        return "skipped", f"ONNX Runtime fails: {str(error).strip()[:200]!r}"
    try:
        actual = run_stolon(file, feeds)
    except stolon.StolonError as error:
        return "REFUSED", str(error).splitlines()[0]
    apart = relative_error(actual, expected)
    grounds = f"{apart:.1e} from ONNX Runtime"
    if apart <= TOLERANCE:
        return "agrees", grounds
    apart, steps = compare_in_pieces(onnx.load(file), feeds)
    grounds += f"; {apart:.1e} in pieces, whose bytes are within {steps}"
    return "in pieces" if apart <= TOLERANCE and steps <= 1 else "DIFFERS", grounds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(INPUTS)}")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=RECIPES)
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(INPUTS):
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    logging.disable(logging.WARNING)
    onnxruntime.set_default_logger_severity(4)
    verdicts = []
    for model in arguments.models or INPUTS:
        converted(model, [])  # a model that cannot be had is an error, and no reason to skip
        for recipe in arguments.recipes:
            verdict, grounds = check(model, recipe.split("+"))
            print(f"{model:16}{recipe:23}{verdict:11}{grounds}", flush=True)
            verdicts.append(verdict)
    print(", ".join(f"{verdicts.count(verdict)} {verdict}" for verdict in sorted(set(verdicts))))
    return int(any(verdict.isupper() for verdict in verdicts))

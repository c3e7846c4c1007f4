"""What the docs' examples take for granted, and a way to run a page's Python.

`python doc_examples.py PAGE` runs the page's blocks in order, as one script, in the current folder.
"""

import ast
import io
import re
import sys
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path

import numpy as np
import onnx.parser

import stolon
from tests.helpers.language_models import tiny_folder
from tests.helpers.manual import ROOT, Page

# A block that matches one of these is compiled but not run.
EXEMPT = {
    r"import torch": "it needs PyTorch, which the tests do without",
    r"\b(cluster|ray)\b": "it needs a Ray cluster, which test_cluster.py makes",
}

FEATURES = """
features (float[batch, 16] x) => (float[batch, 16] y) {
    ["/embeddings/Reshape"] image = Reshape(x, square)
    ["/embeddings/Conv"] filtered = Conv <pads = [1, 1, 1, 1]> (image, "conv.weight")
    ["/embeddings/Flatten"] flat = Flatten(filtered)
    ["/classifier/MatMul"] y = MatMul(flat, "classifier.weight")
}
"""
TOKENS = """
tokens (int64[batch, length] input_ids) => (float[batch, length, 16] y) {
    ["/embeddings/Gather"] rows = Gather("classifier.weight", input_ids)
    ["/classifier/MatMul"] y = MatMul(rows, "classifier.weight")
}
"""
RANDOM = np.random.default_rng(0)
WEIGHTS = {
    "square": np.array([-1, 1, 4, 4]),
    "conv.weight": RANDOM.standard_normal((1, 1, 3, 3), np.float32) / 3,
    "classifier.weight": RANDOM.standard_normal((16, 16), np.float32) / 4,
}
X, TARGET = RANDOM.standard_normal((8, 16), np.float32), np.arange(8)


def write_files(page):
    """The files that examples name. The model has the input that the page feeds."""
    takes_tokens = any(
        "input_ids" in block.code and "torch" not in block.code for block in page.blocks_in("python")
    )
    header = '<ir_version: 10, opset_import: ["" : 21]>'
    model = onnx.parser.parse_model(header + (TOKENS if takes_tokens else FEATURES))
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in WEIGHTS.items())
    for name in ("model.onnx", "encoder.onnx"):
        onnx.save(model, name)
    for block in page.blocks_in("python"):
        if "onnx.save(" in block.code:  # the page's commands use this model
            exec(block.code, {})
    if any("smollm2" in block.code for block in page.blocks):
        tiny_folder("smollm2")
        Path("chats.jsonl").write_text('{"text": "Ahoy!"}')
    np.savez("in.npz", x=X)
    np.savez("data.npz", x=X, target=TARGET)
    Path("magika.py").write_text("import onnxruntime\nassert 'Stolon' in onnxruntime.get_build_info()")


def names(page):
    """The names that a page's examples use without defining them."""
    if page.name == "README.md":
        return {}
    if page.name == "CONTRIBUTING.md":
        modules = ["frontend.operators.activations", "passes.simplify", "codegen.formats.format"]
        modules += ["core.dtypes", "storage.pieces", "train.optimizers"]
        return {k: v for name in modules for k, v in vars(import_module(f"stolon.{name}")).items()}
    given = {"np": np, "stolon": stolon, "x": X, "y": TARGET, "array": X, "feeds": {"x": X}}
    if page.name == "docs/runtime.md":
        given["model"] = stolon.load("model.onnx")
    return given


def batches_for(block):
    return [{"x": X, "target": TARGET} if ".fit(" in block.code else {"x": X}] * 4


def without_comments(block):
    return ast.unparse(ast.parse(block.code))


def with_a_gpu_that_is_here(code):
    if '"cuda"' in code and not any(device.name.startswith("cuda") for device in stolon.devices()):
        return code.replace('"cuda"', '"opencl"')
    return code


def stated_results(code):
    """The values in comments such as `print(x.shape)  # (1, 4)`."""
    return re.findall(r"^ *print\(.*\) +# ([-\d(\[{].*|True|False)$", code, re.MULTILINE)


def run(page):
    scope = names(page)
    for block in page.blocks_in("python"):
        program = compile("\n" * block.line + with_a_gpu_that_is_here(block.code), page.path, "exec")
        if any(re.search(pattern, without_comments(block)) for pattern in EXEMPT):
            continue
        scope["batches"] = batches_for(block)
        with redirect_stdout(io.StringIO()) as printed:
            exec(program, scope)
        for result in stated_results(block.code):
            assert result in printed.getvalue().splitlines(), f"{page}:{block.line}: {printed.getvalue()}"


if __name__ == "__main__":
    sys.path.append(".")
    run(Page(ROOT / sys.argv[1]))

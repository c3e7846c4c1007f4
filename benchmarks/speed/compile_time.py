"""Time cold compilations: of the zoo's models, and of generated graphs up to 50,000 nodes.

Each is timed from `load` to the end of its first run, in a new process with an empty cache, imports aside.
"""

import argparse
import math
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

import stolon
from benchmarks.checks import add_rounds, check, describe_setup, exit_status, source_folder
from benchmarks.models.cases import CASES
from benchmarks.models.zoo import model_path
from stolon.core.dtypes import Array

WIDTH = 16
TARGET_RATIO = 0.5
OWN_SOURCE = Path(stolon.__file__).parents[1]
# It uses only what every version has. The model of three nodes has the compiler imported.
COLD_START = """
import pathlib, pickle, sys, time, stolon
stolon.load("first.onnx").close()
feeds = pickle.loads(pathlib.Path("feeds").read_bytes())
began = time.perf_counter()
with stolon.load(sys.argv[1]) as model:
    model.run(feeds)
    print(time.perf_counter() - began)
"""


class Sketch:
    """A graph whose input `x` and outputs are float[rows, WIDTH]."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []
        self.random = np.random.default_rng(0)

    def node(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def weight(self, *shape: int) -> str:
        name = f"w{len(self.weights)}"
        self.weights.append(numpy_helper.from_array(self.random.random(shape, np.float32), name))
        return name

    def model(self, outputs: list[str]) -> bytes:
        x, *results = (
            helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["rows", WIDTH])
            for name in ("x", *outputs)
        )
        graph = helper.make_graph(self.nodes, "g", [x], results, self.weights)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])
        return bytes(model.SerializeToString())


def chain(g: Sketch, nodes: int) -> list[str]:
    y = "x"
    while len(g.nodes) < nodes:
        y = g.node("Relu", g.node("Sub", g.node("Mul", y, g.weight(WIDTH)), "x"))
    return [y]


def layers(g: Sketch, nodes: int) -> list[str]:
    y = "x"
    while len(g.nodes) < nodes:
        hidden = g.node("Relu", g.node("Add", g.node("MatMul", y, g.weight(WIDTH, WIDTH)), g.weight(WIDTH)))
        y = g.node("LayerNormalization", g.node("Add", y, hidden), g.weight(WIDTH), g.weight(WIDTH))
    return [y]


def fan_out(g: Sketch, nodes: int) -> list[str]:
    """All the branches are alive at once."""
    branches = [g.node("Mul", "x", g.weight(WIDTH)) for _ in range(nodes // 2)]
    return [g.node("Sum", *(g.node("MatMul", branch, g.weight(WIDTH, WIDTH)) for branch in branches))]


def skips(g: Sketch, nodes: int) -> list[str]:
    """As in a U-Net or a gradient, every value on the way down is read again on the way up."""
    down = ["x"]
    for _ in range(nodes // 3):
        down.append(g.node("MatMul", down[-1], g.weight(WIDTH, WIDTH)))
    y = down.pop()
    while down:
        y = g.node("MatMul", g.node("Add", y, down.pop()), g.weight(WIDTH, WIDTH))
    return [y]


def many_outputs(g: Sketch, nodes: int) -> list[str]:
    return [g.node("Add", "x", g.weight(WIDTH)) for _ in range(nodes)]


FAMILIES: tuple[Callable[[Sketch, int], list[str]], ...] = (chain, layers, fan_out, skips, many_outputs)


def cold_seconds(model: Path, feeds: Mapping[str, Array], source: Path = OWN_SOURCE) -> float:
    """In a new process, which takes Stolon from `source`. NaN if that cannot run the model."""
    with tempfile.TemporaryDirectory() as name:
        folder, sketch = Path(name), Sketch()
        (folder / "first.onnx").write_bytes(sketch.model(chain(sketch, 1)))
        (folder / "feeds").write_bytes(pickle.dumps(feeds))
        environment = os.environ | {"PYTHONPATH": str(source), "STOLON_CACHE_DIR": str(folder / "cache")}
        command = [sys.executable, "-c", COLD_START, str(model)]
        child = subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.PIPE, check=False)
    return math.nan if child.returncode else float(child.stdout)


def graph_seconds(family: Callable[[Sketch, int], list[str]], nodes: int) -> float:
    sketch = Sketch()
    with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
        (path := Path(file.name)).write_bytes(sketch.model(family(sketch, nodes)))
        return cold_seconds(path, {"x": np.ones((4, WIDTH), np.float32)})


def model_seconds(name: str, sources: Sequence[Path], rounds: int) -> list[float]:
    """The median for each source. They take turns, and none pays for reading the model from the disk."""
    path = model_path(name).absolute()
    feeds = next(case for case in CASES.values() if case.model == name).feeds()
    for file in path.parent.glob(f"{path.name}*"):
        file.read_bytes()
    seconds = [[cold_seconds(path, feeds, source) for source in sources] for _ in range(rounds)]
    return list(np.median(seconds, axis=0))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", default=["*"], help="globs over models and graphs; default: all")
    parser.add_argument("--nodes", type=int, nargs="+", default=[500, 5_000, 50_000])
    add_rounds(parser, 3)
    parser.add_argument(
        "--baseline",
        type=source_folder,
        metavar="SRC",
        help=f"time only the models, and check for {TARGET_RATIO} of the time of the Stolon in this folder",
    )
    arguments = parser.parse_args()

    def is_wanted(name: str) -> bool:
        return any(fnmatchcase(name, glob) for glob in arguments.only)

    models = list(filter(is_wanted, dict.fromkeys(case.model for case in CASES.values())))
    print(describe_setup(["stolon"]))
    if arguments.baseline:
        return exit_status([compare(models, arguments.baseline, arguments.rounds)])
    print("\n| Model | Seconds |\n|---|--:|")
    for name in models:
        print(f"| {name} | {model_seconds(name, [OWN_SOURCE], arguments.rounds)[0]:.1f} |", flush=True)
    print("\n| Graph |", *(f"{nodes:,} nodes |" for nodes in arguments.nodes))
    print("|---|" + "--:|" * len(arguments.nodes))
    for family in FAMILIES:
        if is_wanted(family.__name__):
            cells = (f"{graph_seconds(family, nodes):.1f} |" for nodes in arguments.nodes)
            print(f"| {family.__name__} |", *cells, flush=True)
    return 0


def compare(models: Sequence[str], baseline: Path, rounds: int) -> bool:
    """A model that only the baseline fails on is left out."""
    print("\n| Model | Seconds | Baseline | Ratio |\n|---|--:|--:|--:|")
    ratios = []
    for name in models:
        ours, theirs = model_seconds(name, [OWN_SOURCE, baseline], rounds)
        print(f"| {name} | {ours:.2f} | {theirs:.2f} | {ours / theirs:.2f} |", flush=True)
        if math.isnan(ours) or not math.isnan(theirs):
            ratios.append(ours / theirs)
    mean = math.prod(ratios) ** (1 / len(ratios)) if ratios else math.nan
    return check(mean <= TARGET_RATIO, f"the geometric mean is {mean:.2f}, and may be {TARGET_RATIO}")

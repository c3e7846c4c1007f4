"""Time cold compilations: of the zoo's models, and of generated graphs up to 50,000 nodes.

Each is timed from `load` to the end of its first run, in an empty cache.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import onnx
from onnx import helper, numpy_helper

import stolon
from benchmarks.checks import describe_setup
from benchmarks.models.cases import CASES
from benchmarks.models.zoo import model_path
from stolon.core.dtypes import Array

WIDTH = 16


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


def cold_seconds(model: Path | bytes, feeds: Mapping[str, Array]) -> float:
    with tempfile.TemporaryDirectory() as cache, patch.dict(os.environ, STOLON_CACHE_DIR=cache):
        began = time.perf_counter()
        with stolon.load(model, threads=1) as loaded:
            loaded.run(feeds)
            return time.perf_counter() - began


def graph_seconds(family: Callable[[Sketch, int], list[str]], nodes: int) -> float:
    sketch = Sketch()
    return cold_seconds(sketch.model(family(sketch, nodes)), {"x": np.ones((4, WIDTH), np.float32)})


def model_cell(name: str) -> str:
    case = next(case for case in CASES.values() if case.model == name)
    try:
        return f"{cold_seconds(model_path(name), case.feeds()):.1f}"
    except stolon.ModelError as error:
        return str(error).splitlines()[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="*", help="a glob over models and graphs; default: all")
    parser.add_argument("--nodes", type=int, nargs="+", default=[500, 5_000, 50_000])
    arguments = parser.parse_args()

    graph_seconds(chain, 1)  # untimed: imports the compiler
    print(describe_setup(["stolon"]), "\n\n| Model | Seconds |\n|---|--:|")
    for name in dict.fromkeys(case.model for case in CASES.values()):
        if fnmatchcase(name, arguments.only):
            print(f"| {name} | {model_cell(name)} |", flush=True)
    print("\n| Graph |", *(f"{nodes:,} nodes |" for nodes in arguments.nodes))
    print("|---|" + "--:|" * len(arguments.nodes))
    for family in FAMILIES:
        if fnmatchcase(family.__name__, arguments.only):
            cells = (f"{graph_seconds(family, nodes):.1f} |" for nodes in arguments.nodes)
            print(f"| {family.__name__} |", *cells, flush=True)

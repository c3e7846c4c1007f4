"""A model of any size: a chain of layers, `tanh(x @ w)`, whose weights lie in a file beside it."""

import math
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

WIDTH = 4096
LAYER_BYTES = 4 * WIDTH * WIDTH
_PIECE = 1 << 22  # weights that are made at once


def generate(folder: Path, gibibytes: float) -> Path:
    """Writes a model from `x` to `y`, both [batch, WIDTH], with about that much of float32 weights.

    Half of them are in two matrices, which widen and narrow again: 1 GiB each in a model of 4 GiB.
    """
    layers = max(2, round(gibibytes * 2**30 / LAYER_BYTES))
    factor = max(1, layers // 4)
    sizes = [WIDTH, WIDTH * factor, *[WIDTH] * (layers - 2 * factor + 1)]
    names = ["x", *(f"h{index}" for index in range(len(sizes) - 2)), "y"]
    ends = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", WIDTH]) for name in "xy"]
    graph = helper.make_graph([], "large", ends[:1], ends[1:])
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "large.onnx.data").open("wb") as file:
        for index in range(len(sizes) - 1):
            depth, columns = sizes[index : index + 2]
            weight = graph.initializer.add(
                name=f"w{index}", dims=(depth, columns), data_type=onnx.TensorProto.FLOAT
            )
            weight.data_location = weight.EXTERNAL
            weight.external_data.add(key="location", value="large.onnx.data")
            weight.external_data.add(key="offset", value=str(file.tell()))
            weight.external_data.add(key="length", value=str(4 * depth * columns))
            random = np.random.default_rng(index)
            for _ in range(depth * columns // _PIECE):  # a variance of 1 / depth keeps the signal's size
                file.write(((random.random(_PIECE, np.float32) - 0.5) * math.sqrt(12 / depth)).data)
            graph.node.append(helper.make_node("MatMul", [names[index], weight.name], [f"p{index}"]))
            graph.node.append(helper.make_node("Tanh", [f"p{index}"], [names[index + 1]]))
    path = folder / "large.onnx"
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    path.write_bytes(model.SerializeToString())
    return path


def expected(path: Path, x: np.ndarray) -> np.ndarray:
    """`y`, by NumPy. The weights are mapped one at a time, so call it outside a measured process."""
    for weight in onnx.load(path, load_external_data=False).graph.initializer:
        place = {entry.key: entry.value for entry in weight.external_data}
        file, offset = path.with_name(place["location"]), int(place["offset"])
        x = np.tanh(x @ np.asarray(np.memmap(file, np.float32, "r", offset, tuple(weight.dims))))
    return x

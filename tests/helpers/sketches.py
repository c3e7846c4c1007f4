"""Models written as a few lines of nodes, with every type worked out from the feeds."""

import re

import numpy as np
import onnx

from tests.helpers.models import assert_close, parse, run_onnxruntime

SPECIAL = np.float32([np.nan, -np.inf, -100, -2.5, -1, -1e-6, 0, 1e-6, 0.5, 1, 3, 100, np.inf])


def sketch(nodes, feeds, opset=21, **constants):
    """Every size is symbolic. The outputs are the values named `y`, `y1`, `y2` and so on."""
    model = parse(f"g () => () {{ {nodes} }}", opset, **constants)
    for name, array in feeds.items():
        code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, code, [None] * array.ndim))
    inferred = {info.name: info for info in onnx.shape_inference.infer_shapes(model).graph.value_info}
    for name in (name for node in model.graph.node for name in node.output if re.fullmatch(r"y\d?", name)):
        code = inferred[name].type.tensor_type.elem_type if name in inferred else feeds["x"].dtype
        code = code if isinstance(code, int) else onnx.helper.np_dtype_to_tensor_dtype(code)
        model.graph.output.append(onnx.helper.make_tensor_value_info(name, code, None))
    return model


def outputs(run, nodes, feeds, opset=21, **constants):
    feeds = {name: np.asarray(value) for name, value in feeds.items()}
    return run(sketch(nodes, feeds, opset, **constants), feeds)


def assert_agrees(run, nodes, feeds, opset=21, **constants):
    """The outputs are ONNX Runtime's."""
    feeds = {name: np.asarray(value) for name, value in feeds.items()}
    model = sketch(nodes, feeds, opset, **constants)
    assert_close(run(model, feeds), run_onnxruntime(model, feeds))


def assert_gives(run, nodes, feeds, expected, opset=21, **constants):
    """The one output is exactly `expected`, in type and shape too."""
    (y,) = outputs(run, nodes, feeds, opset, **constants)
    assert_close([y], [expected], tolerance=0)


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def words(*texts):
    return np.array(texts, object)

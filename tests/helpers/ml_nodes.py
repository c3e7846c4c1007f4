"""Models of one `ai.onnx.ml` node, whose attributes are too long to write as text."""

import numpy as np
import onnx
from onnx import helper

from tests.helpers.models import assert_close, run_onnxruntime

TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]


def tensor(values, dtype):
    return onnx.numpy_helper.from_array(np.asarray(values, dtype))


def map_of(key, value):
    key, value = (helper.np_dtype_to_tensor_dtype(np.dtype(x)) for x in (key, value))
    return helper.make_map_type_proto(key, helper.make_tensor_type_proto(value, []))


def model_of(op_type, x, version=3, **attributes):
    """`x` is the input's type, or an array whose sizes are then symbolic. Arrays become lists."""
    if isinstance(x, np.ndarray):
        x = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim)
    attributes = {k: v.ravel().tolist() if isinstance(v, np.ndarray) else v for k, v in attributes.items()}
    outputs = ["label", "y"] if op_type.endswith("Classifier") else ["y"]
    node = helper.make_node(op_type, ["x"], outputs, "it", domain="ai.onnx.ml", **attributes)
    infos = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs]
    graph = helper.make_graph([node], "g", [helper.make_value_info("x", x)], [])
    imports = [helper.make_opsetid("", 21), helper.make_opsetid("ai.onnx.ml", version)]
    model = helper.make_model(graph, opset_imports=imports, ir_version=10)
    inferred = {info.name: info.type for info in onnx.shape_inference.infer_shapes(model).graph.value_info}
    for info in infos:
        if info.name in inferred:
            info.type.tensor_type.elem_type = inferred[info.name].tensor_type.elem_type
    model.graph.output.extend(infos)
    return model


def apply(run, op_type, x, version=3, **attributes):
    return run(model_of(op_type, x, version, **attributes), {"x": x})


def assert_as_onnxruntime(run, op_type, x, version=3, tolerance=1e-5, **attributes):
    expected = apply(run_onnxruntime, op_type, x, version, **attributes)
    assert_close(apply(run, op_type, x, version, **attributes), expected, tolerance)


def features(rng, dtype, rows=40, width=4):
    """Halves from -3 to 3, so that they often equal a threshold."""
    return (rng.integers(-6, 7, (rows, width)) / 2).astype(dtype)

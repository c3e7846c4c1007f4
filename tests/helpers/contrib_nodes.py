"""Models of `com.microsoft` nodes, and their comparison with ONNX Runtime."""

import numpy as np

from tests.helpers.models import assert_close, run_onnxruntime
from tests.helpers.sketches import sketch

U8 = np.uint8


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def octets(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).integers(0, 256, shape, U8)


def model_of(nodes, feeds, types=(), **constants):
    """ONNX cannot infer the types of these outputs. They are those of `x`, unless `types` has them."""
    model = sketch(nodes.replace("ms.", "com.microsoft."), feeds, **constants)
    for output, code in zip(model.graph.output, types, strict=False):
        output.type.tensor_type.elem_type = code
    return model


def agree(run, nodes, feeds, types=(), **constants):
    model = model_of(nodes, feeds, types, **constants)
    assert_close(run(model, feeds), run_onnxruntime(model, feeds))
    return model


def assert_halves_agree(run, nodes, feeds, **constants):
    """In float16, the outputs are ONNX Runtime's for the same numbers in float32, rounded."""

    def floats_as(dtype, arrays):
        return {name: np.float16(x).astype(dtype) if x.dtype.kind == "f" else x for name, x in arrays.items()}

    narrow, wide = (
        (model_of(nodes, floats_as(dtype, feeds), **floats_as(dtype, constants)), floats_as(dtype, feeds))
        for dtype in (np.float16, np.float32)
    )
    assert_close(run(*narrow), map(np.float16, run_onnxruntime(*wide)), tolerance=1e-3)

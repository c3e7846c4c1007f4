"""The weights that checkpoints of version 1 hold. Their runs depend on this rule, so it never changes."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

import onnx

from stolon.core.dtypes import is_float
from stolon.frontend.model_file import dtype_of

# Today's rule starts from these tables too. It adds to them in buffers.py, and never here.
# The inputs, from this position on, that are statistics or settings.
FIRST_SETTING = {
    "BatchNormalization": 3,
    **dict.fromkeys(("Clip", "Dropout", "OneHot", "Pad", "Pow", "Resize", "STFT", "Upsample"), 1),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear", "RotaryEmbedding"), 1),
    **dict.fromkeys(("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"), 1),
    **dict.fromkeys(("MelWeightMatrix", "NonMaxSuppression", "Range"), 0),
}
# A single number is a weight only as an operand of one of these, or as the bias that follows one.
SIMPLE_LAYERS = {
    *("BatchNormalization", "Conv", "ConvTranspose", "Gemm"),
    *("InstanceNormalization", "MatMul", "PRelu"),
}


def weights_of(graph: onnx.GraphProto, output: str, globs: Sequence[str]) -> set[str]:
    """Initializers as they are stored, buffers and merged ones included."""
    users: dict[str, list[onnx.NodeProto]] = {output: []}
    for node in reversed(graph.node):
        pending = [node] if any(name in users for name in node.output) else []
        for reader in pending:
            pending += (inner for attribute in reader.attribute for inner in attribute.g.node)
            for name in filter(None, reader.input):
                users.setdefault(name, []).append(reader)
    layer_results = {node.output[0] for node in graph.node if node.op_type in SIMPLE_LAYERS and node.output}

    def is_weight(tensor: onnx.TensorProto) -> bool:
        nodes = users[tensor.name]
        if any(tensor.name in x.input[FIRST_SETTING.get(x.op_type, len(x.input)) :] for x in nodes):
            return False
        in_layers = (
            x.op_type in SIMPLE_LAYERS or (x.op_type == "Add" and layer_results & {*x.input}) for x in nodes
        )
        return any(size != 1 for size in tensor.dims) or (bool(tensor.dims) and all(in_layers))

    def matches(name: str, glob: str) -> bool:
        return any(
            x == glob or fnmatchcase(x, glob) for x in (name, *(x.name for x in users[name] if x.name))
        )

    floats = {
        x.name: x
        for x in graph.initializer
        if x.name in users and is_float(dtype := dtype_of(x.data_type)) and dtype.itemsize > 1 and all(x.dims)
    }
    patterns = [glob for glob in globs if glob not in floats]
    return {
        name
        for name, tensor in floats.items()
        if name in globs or (is_weight(tensor) and any(matches(name, glob) for glob in patterns))
    }

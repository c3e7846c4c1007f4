"""Which of a model's initializers are trained."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import chain

import onnx

from stolon.core.dtypes import is_float
from stolon.core.errors import InputError, ModelError
from stolon.frontend.model_file import dtype_of

# The inputs, from this position on, that are statistics or settings and no weights.
_FIRST_SETTING = {
    "BatchNormalization": 3,
    **dict.fromkeys(("Clip", "Dropout", "OneHot", "Pad", "Pow", "Resize", "STFT", "Upsample"), 1),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear", "RotaryEmbedding"), 1),
    **dict.fromkeys(("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"), 1),
    **dict.fromkeys(("MelWeightMatrix", "NonMaxSuppression", "Range"), 0),
}
# A single number is a weight only as an operand of one of these, or as the bias that follows a product.
_LAYERS = {"BatchNormalization", "Conv", "ConvTranspose", "Gemm", "InstanceNormalization", "MatMul", "PRelu"}
_WEIGHTED = {*_LAYERS, "GRU", "GroupNormalization", "LSTM", "LayerNormalization", "RMSNormalization", "RNN"}


def select_parameters(graph: onnx.GraphProto, output: str, globs: Sequence[str]) -> list[onnx.TensorProto]:
    """The weights behind `output` that the globs match, by their own names or those of their nodes.

    An initializer's exact name selects it even if it does not look like a weight.
    """
    users = _users(graph, output)
    floats = {x.name: x for x in graph.initializer if x.name in users and _is_trainable_type(x)}
    products = {node.output[0] for node in graph.node if node.op_type in _LAYERS and node.output}
    weights = [name for name, tensor in floats.items() if _is_weight(tensor, users[name], products)]
    if not floats:
        reason = weights_left_out(graph, output, ["*"]) or "nothing can be trained"
        raise ModelError(f"the output {output!r} depends on no float initializer: {reason}")
    chosen: set[str] = set()
    for glob in globs:
        matches = [glob] if glob in floats else [x for x in weights if _matches(glob, x, users[x])]
        if not matches:
            if left_out := weights_left_out(graph, output, [glob]):
                raise InputError(f"trainable: {glob!r} matches no initializer: {left_out}")
            examples = ", ".join(map(repr, (weights or list(floats))[-4:]))
            raise InputError(
                f"trainable: {glob!r} matches no weight behind the output {output!r}, and no node that "
                f"uses one. Its float initializers include {examples}"
            )
        chosen.update(matches)
    return [tensor for name, tensor in floats.items() if name in chosen]


def weights_left_out(graph: onnx.GraphProto, output: str, globs: Sequence[str]) -> str | None:
    """A message, if the globs match weights of layers that are no initializers of the main graph."""
    users, names = _users(graph, output), []
    for name, tensor in _held_in_nodes(graph):
        layers = [node for node in users.get(name, ()) if node.op_type in _WEIGHTED]
        is_weight = layers and _is_trainable_type(tensor) and _is_weight(tensor, layers, set())
        if is_weight and any(_matches(glob, name, layers) for glob in globs):
            names.append(name)
    if not names:
        return None
    listed = ", ".join(map(repr, names[:3])) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
    return (
        f"weights in Constant nodes or subgraphs are not trained ({listed}). "
        "To train them, make them initializers of the main graph"
    )


def _held_in_nodes(graph: onnx.GraphProto) -> Iterator[tuple[str, onnx.TensorProto]]:
    for node in chain.from_iterable(map(_with_nested, graph.node)):
        for attribute in node.attribute:
            yield from ((tensor.name, tensor) for tensor in attribute.g.initializer)
            if node.op_type == "Constant" and node.output and attribute.HasField("t"):
                yield node.output[0], attribute.t


def _matches(glob: str, name: str, nodes: Sequence[onnx.NodeProto]) -> bool:
    return any(x == glob or fnmatchcase(x, glob) for x in (name, *(node.name for node in nodes if node.name)))


def _is_trainable_type(tensor: onnx.TensorProto) -> bool:
    dtype = dtype_of(tensor.data_type)
    return is_float(dtype) and dtype.itemsize > 1 and 0 not in tensor.dims


def _is_weight(tensor: onnx.TensorProto, nodes: Sequence[onnx.NodeProto], products: set[str]) -> bool:
    if any(tensor.name in node.input[_FIRST_SETTING.get(node.op_type, len(node.input)) :] for node in nodes):
        return False
    if any(size != 1 for size in tensor.dims):
        return True
    return bool(tensor.dims) and all(
        node.op_type in _LAYERS or (node.op_type == "Add" and not products.isdisjoint(node.input))
        for node in nodes
    )


def _users(graph: onnx.GraphProto, output: str) -> dict[str, list[onnx.NodeProto]]:
    """For each value that `output` depends on, the nodes on the way that read it."""
    users: dict[str, list[onnx.NodeProto]] = {output: []}
    for node in reversed(graph.node):
        if any(name in users for name in node.output):
            for reader in _with_nested(node):
                for name in filter(None, reader.input):
                    users.setdefault(name, []).append(reader)
    return users


def _with_nested(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    yield node
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _with_nested(inner)

"""BatchNormalization and Dropout in training mode, and how they leave it."""

from typing import NamedTuple

import onnx
import onnx.inliner

from stolon.core.errors import ModelError
from stolon.frontend.nodes import describe, nodes_in
from stolon.train.model.inventory import Inventory, Read, graphs_in, operands_of, remove


class Norm(NamedTuple):
    """A BatchNormalization in training mode: its input, and the initializers of its running statistics."""

    x: str
    mean: str
    variance: str
    momentum: float  # the share of the old statistics that a step keeps


def norm_of(node: onnx.NodeProto, mean: str, variance: str) -> Norm:
    momentum = next((x.f for x in node.attribute if x.name == "momentum"), 0.9)
    return Norm(node.input[0], mean, variance, momentum)


def inline_training_functions(model: onnx.ModelProto) -> None:
    """Each call has statistics and a mode of its own, which only shows once it is spelled out."""
    if any(_is_training_norm(x) or _has_mode(x) for body in model.functions for x in nodes_in(body)):
        model.CopyFrom(onnx.inliner.inline_local_functions(model, convert_version=False))


def training_norms(inventory: Inventory) -> list[tuple[onnx.NodeProto, Read, Read]]:
    """Those whose statistics the model stores, each with the reads of its mean and its variance."""

    def stored(read: Read) -> Read | None:
        name = read.name
        while (node := inventory.producers.get(name)) and node.op_type == "Identity" and node.input:
            name = node.input[0]
        if node and node.op_type == "Cast" and node.input:
            return stored(Read(node, 0))
        return read if name in inventory.tensors else None

    norms, outermost = [], set(map(id, inventory.graph.node))
    for node in filter(_is_training_norm, inventory.nodes):
        if (mean := stored(Read(node, 3))) and (variance := stored(Read(node, 4))):
            if id(node) not in outermost:
                raise ModelError(
                    f"{describe(node)} is in training mode inside a branch or a loop, where its running "
                    "statistics cannot be updated: export the model in eval mode"
                )
            norms.append((node, mean, variance))
    return norms


def switch_to_inference(model: onnx.ModelProto) -> bool:
    """Returns whether anything changed. A Dropout whose mode is fed stays under its user's control."""
    fed = {info.name for info in model.graph.input} - {tensor.name for tensor in model.graph.initializer}
    modes, has_norms = set(), False
    for node in nodes_in(model.graph):
        if not fed.isdisjoint(node.input):
            fed.update(filter(None, node.output))
        if _has_mode(node) and node.input[2] not in fed:
            modes.add(node.input.pop())
    used = {name for node in nodes_in(model.graph) for name in operands_of(node)}
    used.update(info.name for info in model.graph.output)
    for graph in list(graphs_in(model.graph)):
        for index, node in reversed(list(enumerate(graph.node))):
            if _is_training_norm(node):
                has_norms = True
                for result, statistic in zip(node.output[1:], 2 * node.input[3:], strict=False):
                    if result and result in used:
                        graph.node.insert(index, onnx.helper.make_node("Identity", [statistic], [result]))
                del node.output[1:]
                for mode in (x for x in node.attribute if x.name == "training_mode"):
                    mode.i = 0
    remove(model.graph, modes - used)
    return has_norms or bool(modes)


def _is_training_norm(node: onnx.NodeProto) -> bool:
    """Before opset 14, asking for the statistics is what selects training."""
    if node.op_type != "BatchNormalization" or len(node.input) != 5:
        return False
    return any(node.output[1:]) or any(
        x.name == "training_mode" and (x.i or x.ref_attr_name) for x in node.attribute
    )


def _has_mode(node: onnx.NodeProto) -> bool:
    return node.op_type == "Dropout" and len(node.input) == 3 and bool(node.input[2])

"""LoRA: a low-rank side branch on each chosen matmul, which an export merges into the weights."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx
from onnx.helper import make_node
from onnx.numpy_helper import from_array

from stolon.core.dtypes import F32, F64, Array
from stolon.core.errors import InputError
from stolon.frontend.model_file import ModelFile
from stolon.storage.pieces import derive, pieces
from stolon.train.checks import check_globs, check_range, check_whole
from stolon.train.model.exporters import add_parameter
from stolon.train.model.inventory import Inventory, Read, add_initializer, graphs_in, remove
from stolon.train.model.names import is_matched, listed
from stolon.train.model.products import LinearLayer, linear_layers, path_to_weight


@dataclass(frozen=True)
class LoRA:
    """Adds `alpha / rank * B @ A` to each matmul's weights that one of the globs in `targets` matches.

    As in PEFT, `A` starts uniform and `B` at zero, so the model starts as it was.
    """

    targets: str | Sequence[str] = ("*",)
    rank: int = 8
    alpha: float = 8

    def __post_init__(self) -> None:
        object.__setattr__(self, "targets", check_globs("targets", self.targets))
        object.__setattr__(self, "rank", check_whole("rank", self.rank, 1))
        object.__setattr__(self, "alpha", check_range("alpha", self.alpha))


class Adapter(NamedTuple):
    """All are names in the edited model."""

    down: str  # A, as [rank, inputs]
    up: str  # B, as [outputs, rank]
    scale: float
    calls: list[tuple[str, str]]  # each one's result without the adapter, and with it
    added: list[str]  # the values that exist only for it


def add_adapters(file: ModelFile, lora: LoRA, seed: int) -> list[Adapter]:
    """A layer that is called several times gets one."""
    inventory, random = Inventory(file), np.random.default_rng(seed)
    layers, chosen = list(linear_layers(inventory)), defaultdict[object, list[LinearLayer]](list)
    for glob in lora.targets:
        if not any(is_matched(layer.names, glob) for layer in layers):
            raise InputError(
                f"targets: {glob!r} matches no matmul that has stored weights. "
                f"The model has {listed(layer.names[0] for layer in layers)}"
            )
    for layer in layers:
        if any(is_matched(layer.names, glob) for glob in lora.targets):
            chosen[layer.identity].append(layer)
    after: dict[str, list[onnx.NodeProto]] = {"": []}  # the new nodes, by the value that they follow
    adapters = [_adapter(inventory, calls, lora, random, after) for calls in chosen.values()]
    for graph in reversed(list(graphs_in(inventory.graph))):
        for index, node in reversed(list(enumerate(graph.node))):
            for added in reversed(after.get(next(filter(None, node.output), "?"), [])):
                graph.node.insert(index + 1, added)
    for added in after[""]:
        inventory.graph.node.insert(0, added)
    return adapters


def _adapter(
    inventory: Inventory,
    calls: Sequence[LinearLayer],
    lora: LoRA,
    random: np.random.Generator,
    after: dict[str, list[onnx.NodeProto]],
) -> Adapter:
    first, added = calls[0], list[str]()
    path, (inputs, outputs) = first.names[0], first.shape
    if lora.rank > max(inputs, outputs):
        raise InputError(f"a rank of {lora.rank} is larger than {path!r}, which is {inputs} by {outputs}")

    def named(suffix: str) -> str:
        added.append(inventory.new_name(f"{path}.{suffix}"))
        return added[-1]

    def emit(place: str, operator: str, *operands: str) -> str:
        name = named(f"lora_{operator}")
        after.setdefault(place, []).append(make_node(operator, operands, [name], name))
        return name

    down, up, factor = map(named, ("lora_A.weight", "lora_B.weight", "lora_scale"))
    bound = inputs**-0.5
    add_parameter(inventory, down, random.uniform(-bound, bound, (lora.rank, inputs)).astype(first.dtype))
    add_parameter(inventory, up, np.zeros((outputs, lora.rank), first.dtype))
    scale = lora.alpha / lora.rank
    add_initializer(inventory.model, factor, from_array(np.array(scale * first.alpha, first.dtype)))
    turned, results = [emit("", "Transpose", name) for name in (down, up)], []
    for layer in calls:
        node, result = layer.last, layer.last.output[0]
        node.output[0] = base = inventory.new_name(f"{path}.lora_base")
        x = emit(base, "Transpose", layer.x) if layer.is_x_transposed else layer.x
        narrow = emit(base, "Mul", emit(base, "MatMul", x, turned[0]), factor)
        change = emit(base, "MatMul", narrow, turned[1])
        after[base].append(make_node("Add", [base, change], [result], inventory.new_name(f"{path}.lora_Add")))
        results.append((base, result))
    return Adapter(down, up, scale, results, added)


def merge_adapters(
    file: ModelFile, adapters: Sequence[Adapter], trained: Mapping[str, Array]
) -> dict[str, Array]:
    """Edits the model, and returns the tensors that it has to be written with.

    An adapter stays a side branch if its weights are quantised, in 16 bits, or read by another layer too.
    """
    inventory, tensors = Inventory(file), dict(trained)
    gone, renamed = set[str](), dict[str, str]()
    for adapter in adapters:
        nodes = [inventory.producers[base] for base, _ in adapter.calls]
        path, is_transposed = path_to_weight(inventory, nodes[0])  # which all its calls share
        if path and _is_mergeable(inventory, path, nodes):
            # An adapter that the loss does not depend on was not trained.
            names = path[-1], adapter.down, adapter.up
            weights, down, up = (tensors.pop(x, inventory.tensors[x].values) for x in names)
            factors = (up * adapter.scale, down) if is_transposed else (down.T, up.T * adapter.scale)
            tensors[path[-1]] = _plus_product(weights, *factors)
            gone.update(adapter.added, (result for _, result in adapter.calls))
            renamed |= adapter.calls
    remove(inventory.graph, gone)
    for base, result in renamed.items():
        inventory.producers[base].output[0] = result
    return tensors


def _is_mergeable(inventory: Inventory, path: Sequence[str], nodes: Sequence[onnx.NodeProto]) -> bool:
    """Whether the path ends in a wide float initializer that only these nodes see, as their weights."""
    tensor, own = inventory.tensors.get(path[-1]), {Read(node, 1).key for node in nodes}
    outputs = {info.name for graph in graphs_in(inventory.graph) for info in graph.output}
    reads = (read for name in path for read in inventory.readers[name])
    return (
        tensor is not None
        and tensor.values.dtype in (F32, F64)
        and any(held.name == tensor.name for held in inventory.graph.initializer)
        and outputs.isdisjoint(path)
        and all(read.key in own or read.node.output[0] in path for read in reads)
    )


def _plus_product(weights: Array, left: Array, right: Array) -> Array:
    parts = ((box, piece + left[box[0]] @ right[:, box[1]]) for box, piece in pieces(weights))
    return derive([weights], weights.shape, weights.dtype, parts)

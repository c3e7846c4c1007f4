"""A model's float tensors, in initializers or Constant nodes at any depth, and who reads them."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import onnx

from stolon.core.dtypes import Array, is_float
from stolon.core.memo import cached_property
from stolon.frontend.model_file import ModelFile, dtype_of
from stolon.frontend.nodes import nodes_in, subgraphs
from stolon.storage.pieces import every_piece, release

# From this position on, an input gives only its shape or its type.
_FIRST_UNREAD = {"Shape": 0, "Size": 0, "CastLike": 1, "RandomNormalLike": 0, "RandomUniformLike": 0}


class Read(NamedTuple):
    node: onnx.NodeProto
    position: int

    @property
    def name(self) -> str:
        return str(self.node.input[self.position])

    @property
    def key(self) -> tuple[int, int]:
        """Nodes cannot be hashed."""
        return id(self.node), self.position


@dataclass(eq=False)
class StoredTensor:
    name: str
    proto: onnx.TensorProto
    constant: onnx.NodeProto | None  # the node that holds it, unless it is an initializer
    values: Array
    reads: list[Read]  # those behind Identity nodes too

    @cached_property
    def is_filled(self) -> bool:
        """With one value."""
        first, last = self.values.flat[0], self.values.flat[-1]
        release(self.values)
        return bool(first == last) and every_piece(self.values, lambda piece: (piece == first).all())


class Inventory:
    """Tensors that share a name, as those of two branches may, are renamed first."""

    def __init__(self, file: ModelFile) -> None:
        self.model, self.graph = file.proto, file.proto.graph
        self._names = Counter(name for graph in graphs_in(self.graph) for name in _defined_in(graph))
        for graph in list(graphs_in(self.graph))[1:]:
            for name in [name for name, _, _ in _held_by(graph) if self._names[name] > 1]:
                _rename(graph, name, self.new_name(name))
        self.nodes = list(nodes_in(self.graph))
        self.producers = {name: node for node in self.nodes for name in node.output}
        self.readers: defaultdict[str, list[Read]] = defaultdict(list)
        for node in self.nodes:
            for position, name in enumerate(node.input[: _FIRST_UNREAD.get(node.op_type)]):
                self.readers[name].append(Read(node, position))
        held = [entry for graph in graphs_in(self.graph) for entry in _held_by(graph)]
        self.stored = {name: proto for name, proto, _ in held}  # of every type
        self.tensors = {
            name: StoredTensor(name, proto, constant, file.array(proto), list(self._reads_of(name)))
            for name, proto, constant in held
            if is_float(dtype := dtype_of(proto.data_type)) and dtype.itemsize > 1 and 0 not in proto.dims
        }

    def new_name(self, wish: str) -> str:
        names = (f"{wish}@{number}" if number else wish for number in count())
        name = next(name for name in names if name not in self._names)
        self._names[name] += 1
        return name

    def behind(self, outputs: Iterable[str]) -> set[str]:
        """The values that these depend on."""
        found = set(outputs)
        for node in reversed(self.nodes):
            if not found.isdisjoint(node.output):
                found.update(filter(None, operands_of(node)))
        return found

    def _reads_of(self, name: str) -> Iterator[Read]:
        for read in self.readers[name]:
            if read.node.op_type == "Identity" and read.node.output and self.readers[read.node.output[0]]:
                yield from self._reads_of(read.node.output[0])
            else:
                yield read


def graphs_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for inner in subgraphs(node.attribute):
            yield from graphs_in(inner)


def operands_of(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and then the results of its subgraphs."""
    return [*node.input, *(info.name for graph in subgraphs(node.attribute) for info in graph.output)]


def add_initializer(model: onnx.ModelProto, name: str, values: onnx.TensorProto) -> None:
    added = model.graph.initializer.add()
    added.CopyFrom(values)
    added.name = name
    if model.ir_version < 4:  # which lists every initializer as an input
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, added.data_type, added.dims))


def remove(graph: onnx.GraphProto, names: Collection[str]) -> None:
    """The initializers of these names, and the nodes that give only one of them."""
    for inner in list(graphs_in(graph)):
        for field in (inner.initializer, inner.input, inner.node):
            for index, item in reversed(list(enumerate(field))):
                if len(given := getattr(item, "output", [item.name])) == 1 and given[0] in names:
                    del field[index]


def _held_by(graph: onnx.GraphProto) -> Iterator[tuple[str, onnx.TensorProto, onnx.NodeProto | None]]:
    for tensor in graph.initializer:
        yield tensor.name, tensor, None
    for node in graph.node:
        if node.op_type == "Constant" and node.output:
            yield from ((node.output[0], given.t, node) for given in node.attribute if given.HasField("t"))


def _defined_in(graph: onnx.GraphProto) -> set[str]:
    results = (name for node in graph.node for name in node.output)
    return {*(item.name for item in (*graph.input, *graph.initializer)), *results}


def _rename(graph: onnx.GraphProto, old: str, new: str) -> None:
    for item in (*graph.input, *graph.initializer, *graph.value_info, *graph.output):
        if item.name == old:
            item.name = new
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [new if name == old else name for name in names]
        for inner in subgraphs(node.attribute):
            if old not in _defined_in(inner):
                _rename(inner, old, new)

"""The main graph as a sequence of steps to be shared out, and the nodes that each stage repeats for itself.

A node is repeated if it follows from constants and shapes alone. That is judged by the graph's structure and
never by the analysis's guesses, so it holds in every run.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import onnx

from stolon.distributed.partition.analysis import Analysis
from stolon.distributed.partition.costs import MATMULS
from stolon.frontend.model_file import dtype_of, tensors_in
from stolon.frontend.nodes import RANDOM_OPERATORS, callee, local_functions, operators_in
from stolon.frontend.structure import reads_of

MOST_REPEATED_SHARE = 0.01  # of the model's time, for one node
_MEASURES = {("", "Shape", ""), ("", "Size", "")}
_RANDOM = RANDOM_OPERATORS | {"Dropout"}


@dataclass
class Needs:
    """All that some steps take. Nodes are given by their positions in the graph."""

    nodes: set[int] = field(default_factory=set)
    initializers: set[str] = field(default_factory=set)
    tensors: set[str] = field(default_factory=set)  # the model's inputs, and results of other steps
    shapes: set[str] = field(default_factory=set)  # those that it only measures


class Dataflow:
    def __init__(self, model: onnx.ModelProto, analysis: Analysis) -> None:
        graph = model.graph
        self.nodes = list(graph.node)
        self.reads = [reads_of(node) for node in self.nodes]
        self.outputs = list(dict.fromkeys(info.name for info in graph.output))
        self.producers = {name: i for i, node in enumerate(self.nodes) for name in node.output if name}
        self.initializer_bytes = {tensor.name: _nbytes([tensor]) for tensor in graph.initializer}
        self.initializer_bytes |= {x.values.name: _nbytes(tensors_in(x)) for x in graph.sparse_initializer}
        self.held_bytes = [_nbytes(tensors_in(node)) for node in self.nodes]
        self.live = self._live()
        self.repeated = self._repeated(model, analysis)
        self.steps = [index for index in self.live if index not in self.repeated]

    def needs(self, steps: Iterable[int], outputs: Iterable[str] = ()) -> Needs:
        needs = Needs(set(steps))
        pending = [*outputs, *(name for index in needs.nodes for name in self.reads[index])]
        while pending:
            name = pending.pop()
            producer = self.producers.get(name, -1)
            if name in self.initializer_bytes:
                needs.initializers.add(name)
            elif producer in needs.nodes:
                continue
            elif producer not in self.repeated:
                needs.tensors.add(name)
            else:
                needs.nodes.add(producer)
                for read in self.reads[producer]:
                    if self.is_repeated(read):
                        pending.append(read)
                    elif self.producers.get(read) not in needs.nodes:
                        needs.shapes.add(read)
        needs.shapes -= needs.tensors
        return needs

    def is_repeated(self, name: str) -> bool:
        return name in self.initializer_bytes or self.producers.get(name) in self.repeated

    def weight_bytes(self, needs: Needs) -> int:
        held = sum(self.held_bytes[index] for index in needs.nodes)
        return held + sum(self.initializer_bytes[name] for name in needs.initializers)

    def _live(self) -> list[int]:
        wanted, live = set(self.outputs), []
        for index in reversed(range(len(self.nodes))):
            if not wanted.isdisjoint(self.nodes[index].output):
                wanted.update(self.reads[index])
                live.append(index)
        return live[::-1]

    def _repeated(self, model: onnx.ModelProto, analysis: Analysis) -> set[int]:
        most_seconds = MOST_REPEATED_SHARE * sum(analysis.work[index].seconds for index in self.live)
        measures = _MEASURES - local_functions(model).keys()
        known, repeated = set(self.initializer_bytes), set()
        for index in self.live:
            node, work = self.nodes[index], analysis.work[index]
            is_heavy = work.seconds > most_seconds and not work.primitives.isdisjoint(MATMULS)
            follows = known.issuperset(self.reads[index]) and not is_heavy
            follows = follows and not any(name in _RANDOM for _, name, _ in operators_in(model, [node]))
            if callee(node) in measures or follows:
                known.update(node.output)
                repeated.add(index)
        return repeated


def _nbytes(tensors: Iterable[onnx.TensorProto]) -> int:
    return sum(math.prod(x.dims) * dtype_of(x.data_type).itemsize for x in tensors if x.data_type)

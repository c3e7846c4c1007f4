"""Applies rules to a graph by building it again."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from stolon.ir.assumptions import Assumptions
from stolon.ir.graph import Builder, Graph, Node, Value


class Rewriter:
    """`rewriter[value]` is what a value of the old graph has become."""

    def __init__(self, graph: Graph) -> None:
        self.builder = Builder(Assumptions(graph.bindings))
        self.readers, self._outputs = graph.readers(), set(graph.outputs or ())
        self.values = {value: self.builder.input(value.dtype, value.shape) for value in graph.inputs}

    def __getitem__(self, value: Value) -> Value:
        return self.values[value]

    def operands(self, node: Node) -> list[Value]:
        return [self.values[value] for value in node.inputs]

    def is_private(self, value: Value, readers: int = 1) -> bool:
        """Whether nothing sees an old value but that many readers."""
        return len(self.readers[value]) == readers and value not in self._outputs


# Takes a node of the old graph, and returns its replacement or None.
Rule: TypeAlias = Callable[[Rewriter, Node], Value | None]


def rewrite(graph: Graph, rules: Sequence[Rule]) -> Graph:
    new = rebuild(graph, rules)
    outputs = None if graph.outputs is None else [new[value] for value in graph.outputs]
    return replace(new.builder.finish(outputs), donations=graph.donations)


def rebuild(graph: Graph, rules: Sequence[Rule]) -> Rewriter:
    """The first rule that has a replacement for a node decides. More nodes may then be added."""
    rewriter = Rewriter(graph)
    builder = rewriter.builder
    builder.assume.adopt("", graph.guards[""])
    for node in graph.nodes:
        if node.op == "input":
            continue
        builder.enter(node.origin, "")
        replacement = next(filter(None, (rule(rewriter, node) for rule in rules)), None)
        results = builder.copy(node, rewriter.operands(node)) if replacement is None else [replacement]
        rewriter.values.update(zip(node.outputs, results, strict=True))
        if node.label is not None:
            builder.assume.adopt(node.label, graph.guards[node.label])
    return rewriter


def scalar(value: Value) -> float | None:
    """The number that a constant of one element holds."""
    array = value.array
    return (
        float(array.flat[0]) if array is not None and array.size == 1 and array.dtype.kind in "iuf" else None
    )

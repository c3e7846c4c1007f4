"""Applies rules to a graph by building it again."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from stolon.core.errors import InputError, ModelError
from stolon.ir.assumptions import Assumptions
from stolon.ir.graph import Builder, Graph, Value
from stolon.ir.primitive import Mismatch


class Rewriter:
    """`rewriter[value]` is what a value of the old graph has become."""

    def __init__(self, graph: Graph) -> None:
        self.builder = Builder(Assumptions(graph.bindings))
        self.readers, self._outputs = graph.readers(), set(graph.outputs or ())
        self.values = {value: self.builder.input(value.dtype, value.shape) for value in graph.inputs}

    def __getitem__(self, value: Value) -> Value:
        return self.values[value]

    def is_private(self, value: Value, readers: int = 1) -> bool:
        """Whether nothing sees an old value but that many readers."""
        return len(self.readers[value]) == readers and value not in self._outputs


# Takes the rewriter, a node of the old graph, and then what its operands have become.
# Returns the node's replacement, or None.
Rule: TypeAlias = Callable[..., Value | None]
Pass: TypeAlias = Mapping[str, Sequence[Rule]]  # by the name of the primitive that they replace


def rewrite(graph: Graph, rules: Pass, without: Collection[str] = ()) -> Graph:
    """Rules can be left out by name, to find the one behind a wrong answer."""
    new = rebuild(graph, {op: [x for x in rules[op] if x.__name__ not in without] for op in rules})
    outputs = None if graph.outputs is None else [new[value] for value in graph.outputs]
    return replace(new.builder.finish(outputs), donations=graph.donations)


def rebuild(graph: Graph, rules: Pass) -> Rewriter:
    """The first rule that has a replacement for a node decides. More nodes may then be added."""
    new = Rewriter(graph)
    builder = new.builder
    builder.assume.adopt("", graph.guards[""])
    for node in graph.nodes:
        builder.enter(node.origin, "")
        operands = [new[value] for value in node.inputs]
        proposals = (rule(new, node, *operands) for rule in rules.get(node.op, ()))
        try:
            replacement = next(filter(None, proposals), None)
            results = builder.copy(node, operands) if replacement is None else [replacement]
        except Mismatch as error:  # a rule may fold what the frontend could not, such as a bad index
            raise (InputError if graph.bindings else ModelError)(f"{node.origin}: {error}") from error
        new.values.update(zip(node.outputs, results, strict=True))
        if node.label is not None:
            builder.assume.adopt(node.label, graph.guards[node.label])
    return new


def scalar(value: Value) -> float | None:
    """The number that a constant of one element holds."""
    array = value.array
    return (
        float(array.flat[0]) if array is not None and array.size == 1 and array.dtype.kind in "iuf" else None
    )

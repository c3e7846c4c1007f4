"""What an ONNX node reads, holds and calls, its subgraphs and functions included."""

from collections.abc import Iterable

import onnx

from stolon.frontend.functions import callee, local_functions
from stolon.frontend.structure import sort_nodes, subgraphs


def reads_of(node: onnx.NodeProto) -> list[str]:
    captured = (name for graph in _graphs_of(node) for name in sort_nodes(graph))
    return [name for name in dict.fromkeys([*node.input, *captured]) if name]


def operators_in(model: onnx.ModelProto, nodes: Iterable[onnx.NodeProto]) -> set[str]:
    uncalled, pending, found = local_functions(model), list(nodes), set()
    while pending:
        node = pending.pop()
        found.add(node.op_type)
        pending += (inner for graph in _graphs_of(node) for inner in graph.node)
        if function := uncalled.pop(callee(node), None):
            pending += function.node
            pending += (inner for default in function.attribute_proto for inner in default.g.node)
    return found


def _graphs_of(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [graph for attribute in node.attribute for graph in subgraphs(attribute)]

"""The names by which a model's nodes are known, in errors, profiles and placement."""

from collections.abc import Iterable, Iterator

import onnx

from stolon.frontend import functions


def name_of(node: onnx.NodeProto) -> str:
    return str(node.name or next(filter(None, node.output), ""))


def node_names(model: onnx.ModelProto) -> Iterator[str]:
    """Those in subgraphs and functions too. A function's node is named after its caller, as `caller/node`."""
    local = functions.local_functions(model)

    def names(nodes: Iterable[onnx.NodeProto], prefix: str) -> Iterator[str]:
        for node in nodes:
            yield (name := prefix + name_of(node))
            if function := local.get(functions.callee(node)):
                yield from names(function.node, f"{name}/")
            for attribute in node.attribute:
                yield from names(attribute.g.node, prefix)

    return names(model.graph.node, "")

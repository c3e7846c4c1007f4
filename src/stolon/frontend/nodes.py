"""Walking an ONNX model: its nodes, their subgraphs, and the functions that they call."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias

import onnx

Body: TypeAlias = onnx.GraphProto | onnx.FunctionProto
FunctionKey: TypeAlias = tuple[str, str, str]  # the domain, the name and the overload
# Dropout draws numbers too, but only in training mode.
RANDOM_OPERATORS = frozenset(
    ("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
)


def name_of(node: onnx.NodeProto) -> str:
    """By which it is known in errors, profiles and placement."""
    return str(node.name or next(filter(None, node.output), ""))


def describe(node: onnx.NodeProto) -> str:
    return f"{node.op_type} node {name_of(node)!r}"


def subgraphs(attributes: Iterable[onnx.AttributeProto]) -> list[onnx.GraphProto]:
    return [graph for x in attributes for graph in ([x.g] if x.HasField("g") else x.graphs)]


def nodes_in(body: Body) -> Iterator[onnx.NodeProto]:
    """A subgraph's come before the node that holds it. Those of called functions are left out."""
    for default in subgraphs(body.attribute_proto if isinstance(body, onnx.FunctionProto) else ()):
        yield from nodes_in(default)
    for node in body.node:
        for graph in subgraphs(node.attribute):
            yield from nodes_in(graph)
        yield node


def opsets_of(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {entry.domain: entry.version for entry in owner.opset_import}


def local_functions(model: onnx.ModelProto) -> dict[FunctionKey, onnx.FunctionProto]:
    return {(function.domain, function.name, function.overload): function for function in model.functions}


def callee(node: onnx.NodeProto) -> FunctionKey:
    return node.domain, node.op_type, node.overload


def operators_in(model: onnx.ModelProto, nodes: Iterable[onnx.NodeProto]) -> set[tuple[str, str, int]]:
    """The domain, name and opset of every operator that `nodes` reach, through subgraphs and calls."""
    functions, outermost = local_functions(model), opsets_of(model)
    pending, called, found = [(node, outermost) for node in nodes], set(), set()
    while pending:
        node, opsets = pending.pop()
        pending += [(inner, opsets) for graph in subgraphs(node.attribute) for inner in graph.node]
        if (key := callee(node)) not in functions:
            found.add((node.domain, node.op_type, opsets.get(node.domain, 0)))
        elif key not in called:
            called.add(key)
            opsets = outermost | opsets_of(functions[key])
            bodies: list[Body] = [functions[key], *subgraphs(functions[key].attribute_proto)]
            pending += [(inner, opsets) for body in bodies for inner in body.node]
    return found


def node_names(model: onnx.ModelProto) -> Iterator[str]:
    """Those in subgraphs and functions too. A function's node is named after its caller, as `caller/node`."""
    local = local_functions(model)

    def names(nodes: Iterable[onnx.NodeProto], prefix: str) -> Iterator[str]:
        for node in nodes:
            yield (name := prefix + name_of(node))
            if function := local.get(callee(node)):
                yield from names(function.node, f"{name}/")
            for graph in subgraphs(node.attribute):
                yield from names(graph.node, prefix)

    return names(model.graph.node, "")


def instantiate(function: onnx.FunctionProto, call: onnx.NodeProto) -> list[onnx.NodeProto]:
    """The function's nodes, with the call's attributes in place of references to them."""
    given = {attribute.name: attribute for attribute in (*function.attribute_proto, *call.attribute)}
    nodes = list(function.node)
    for index, node in enumerate(nodes):
        if subgraphs(node.attribute) or any(attribute.ref_attr_name for attribute in node.attribute):
            nodes[index] = onnx.NodeProto()
            nodes[index].CopyFrom(node)
            _substitute(nodes[index], given)
    return nodes


def _substitute(node: onnx.NodeProto, given: Mapping[str, onnx.AttributeProto]) -> None:
    for index, attribute in reversed(list(enumerate(node.attribute))):
        if not attribute.ref_attr_name:
            for inner in (inner for graph in subgraphs([attribute]) for inner in graph.node):
                _substitute(inner, given)
        elif attribute.ref_attr_name in given:
            name = attribute.name
            attribute.CopyFrom(given[attribute.ref_attr_name])
            attribute.name = name
        else:
            del node.attribute[index]

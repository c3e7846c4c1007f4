"""How a model's nodes hang together: their order, and their number once functions are expanded."""

from collections.abc import Iterable, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

import onnx

from stolon.core.errors import ModelError
from stolon.core.limits import MOST_NESTING, MOST_NODES
from stolon.frontend.nodes import Body, FunctionKey, callee, describe, local_functions, subgraphs

_GIVEN = -1  # stands for the producer of an input or an initializer


def sort_nodes(body: Body) -> dict[str, str]:
    """Sorts in place, subgraphs too. Returns the values that must come from outside, each with a user."""
    producers = _producers(body)
    outside: dict[str, str] = {}
    needs: dict[int, list[int]] = {}
    for index, node in enumerate(body.node):
        captured = _captured_by(node)
        needs[index] = []
        for name in filter(None, [*node.input, *captured]):
            if name not in producers:
                outside[name] = captured.get(name) or describe(node)
            elif producers[name] != _GIVEN:
                needs[index].append(producers[name])
    outputs = [info.name for info in body.output] if isinstance(body, onnx.GraphProto) else body.output
    outside |= {name: f"an output of {body.name!r}" for name in outputs if name not in producers}
    if any(needed >= index for index in needs for needed in needs[index]):
        _reorder(body, needs)
    return outside


def reads_of(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and the values that its subgraphs capture."""
    return [name for name in dict.fromkeys([*node.input, *_captured_by(node)]) if name]


def _captured_by(node: onnx.NodeProto) -> dict[str, str]:
    return {name: user for graph in subgraphs(node.attribute) for name, user in sort_nodes(graph).items()}


def _producers(body: Body) -> dict[str, int]:
    producers: dict[str, int] = {}

    def define(names: Iterable[str], producer: int) -> None:
        for name in filter(None, names):
            if name in producers:
                raise ModelError(f"the value {name!r} is defined twice")
            producers[name] = producer

    if isinstance(body, onnx.GraphProto):
        define((info.name for info in body.input), _GIVEN)
        constants: dict[str, object] = {}
        for tensor in (*body.initializer, *body.sparse_initializer):
            name = tensor.name if isinstance(tensor, onnx.TensorProto) else tensor.values.name
            if name in constants and constants[name] != tensor:  # some exporters repeat a shared weight
                raise ModelError(f"the initializer {name!r} is defined twice")
            constants[name] = tensor
        producers |= dict.fromkeys(constants, _GIVEN)
    else:
        define(body.input, _GIVEN)
    for index, node in enumerate(body.node):
        define(node.output, index)
    return producers


def _reorder(body: Body, needs: dict[int, list[int]]) -> None:
    try:
        ordered = [body.node[index] for index in TopologicalSorter(needs).static_order()]
    except CycleError as error:
        path = _path([describe(body.node[index]) for index in error.args[1]])
        raise ModelError(f"the graph has a cycle: {path}") from None
    del body.node[:]
    body.node.extend(ordered)


def _path(steps: list[str]) -> str:
    return " -> ".join(steps if len(steps) <= 8 else [*steps[:6], "...", steps[-1]])


class _Extent(NamedTuple):
    nodes: int = 0
    depth: int = 0
    holes: int = 0  # places where a function pastes a graph that its caller gives it


def check_extent(model: onnx.ModelProto) -> None:
    """Measures each function once, so that calls which multiply are refused without expanding them."""
    functions = local_functions(model)
    if len(functions) < len(model.functions):
        raise ModelError("a function is defined twice")
    measured: dict[FunctionKey, _Extent] = {}

    def of_function(key: FunctionKey, calls: tuple[FunctionKey, ...], level: int) -> _Extent:
        if key in calls:
            path = _path([repr(name) for _, name, _ in (*calls[calls.index(key) :], key)])
            raise ModelError(f"the model's functions call one another in a cycle: {path}")
        if key not in measured:
            body = of_nodes(functions[key].node, (*calls, key), level)
            defaults = of_attributes(functions[key].attribute_proto, (*calls, key), level)
            measured[key] = _Extent(
                body.nodes + body.holes * defaults.nodes, body.depth + defaults.depth, body.holes
            )
        return measured[key]

    def of_attributes(
        attributes: Sequence[onnx.AttributeProto], calls: tuple[FunctionKey, ...], level: int
    ) -> _Extent:
        graphs = [of_nodes(graph.node, calls, level) for graph in subgraphs(attributes)]
        holes = sum(given.type == given.GRAPH and bool(given.ref_attr_name) for given in attributes)
        return _together([*graphs, _Extent(holes=holes)])

    def of_node(node: onnx.NodeProto, calls: tuple[FunctionKey, ...], level: int) -> _Extent:
        key = callee(node)
        if key not in functions and not any(x.ref_attr_name or subgraphs([x]) for x in node.attribute):
            return _Extent(nodes=1)
        given = of_attributes(node.attribute, calls, level)
        called = of_function(key, calls, level) if key in functions else _Extent(holes=1)
        nodes = 1 + called.nodes + called.holes * given.nodes
        return _Extent(nodes, called.depth + given.depth, called.holes * given.holes)

    def of_nodes(nodes: Iterable[onnx.NodeProto], calls: tuple[FunctionKey, ...], level: int) -> _Extent:
        _check_nesting(level)
        extent = _together([of_node(node, calls, level + 1) for node in nodes])
        _check_nesting(level + extent.depth)
        if extent.nodes > MOST_NODES:
            raise ModelError(f"the model has more than {MOST_NODES:,} nodes, counting each function call's")
        return extent._replace(depth=extent.depth + 1)

    of_nodes(model.graph.node, (), 0)


def _together(parts: Sequence[_Extent]) -> _Extent:
    nodes, depths, holes = zip(_Extent(), *parts, strict=True)
    return _Extent(sum(nodes), max(depths), sum(holes))


def _check_nesting(depth: int) -> None:
    if depth > MOST_NESTING:
        raise ModelError(f"subgraphs and function calls are nested more than {MOST_NESTING} deep")

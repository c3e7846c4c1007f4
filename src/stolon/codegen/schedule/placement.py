"""Decides on which device each node runs."""

from collections import defaultdict
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

from stolon.backends.gpu.target import GpuTarget, Placement
from stolon.core.dtypes import F64, is_narrow, is_native
from stolon.ir.graph import Graph, Node, Value
from stolon.ir.primitive import Kind
from stolon.program.program import CPU


class Sites(NamedTuple):
    """A source, or a view of one, is on every device that reads it. The first of those has any output."""

    devices: dict[Node, tuple[str, ...]]
    crossing: set[Value]  # computed on one device, and read on another

    @staticmethod
    def all_on(device: str, graph: Graph) -> "Sites":
        return Sites(dict.fromkeys(graph.nodes, (device,)), set())

    def home(self, value: Value) -> str:
        return CPU if value.op == "input" else self.devices[value.node][0]


def place(graph: Graph, placement: Placement) -> Sites:
    if not placement.gpus:
        return Sites.all_on(CPU, graph)
    wishes = {node: _wish(node, placement) for node in graph.nodes}
    makers, outputs = _makers(graph), set(graph.outputs or ())
    sites = Sites({}, set())
    wanted: defaultdict[Value, dict[str, None]] = defaultdict(dict)  # by its readers
    for node in reversed(graph.nodes):
        wish, maker = wishes[node], makers[node]
        readers = [device for value in node.outputs for device in wanted[value]]
        is_needed_there = not readers or not outputs.isdisjoint(node.outputs)
        if maker is None:
            devices = tuple(dict.fromkeys([wish, *readers] if is_needed_there else readers))
        else:  # no value travels just to be viewed
            devices = (wish if is_needed_there or wish in readers else wishes[maker],)
            sites.crossing.update(value for value in node.outputs if wanted[value].keys() - devices)
        sites.devices[node] = devices
        for operand in node.inputs:
            wanted[operand] |= dict.fromkeys(devices)
    return sites


def runs_on_host(node: Node) -> bool:
    """Irregular primitives do, and any primitive on a type that kernels do not know."""
    if node.primitive.kind is Kind.SOURCE or node.op == "reshape" or converts_narrow(node):
        return False
    return node.primitive.kind is Kind.HOST or not all(is_native(x.dtype) for x in _values(node))


def converts_narrow(node: Node) -> bool:
    """Whether it is a conversion to or from a narrow format that the CPU has a kernel for."""
    if node.op not in ("cast", "bitcast"):
        return False
    old, new = node.inputs[0].dtype, node.output.dtype
    if node.op == "cast" and new.name == "float8_e8m0fnu":  # a bare exponent has no one way of rounding
        return False
    return (is_narrow(old) and is_native(new)) or (is_native(old) and is_narrow(new))


def _makers(graph: Graph) -> dict[Node, Node | None]:
    """The node that computes the elements of each node's results. Sources and their views have none."""
    makers: dict[Node, Node | None] = {}
    for node in graph.nodes:
        if node.primitive.kind is Kind.VIEW and not runs_on_host(node):
            makers[node] = makers.get(node.inputs[0].node)
        else:
            makers[node] = None if node.primitive.kind is Kind.SOURCE else node
    return makers


def _wish(node: Node, placement: Placement) -> str:
    name = node.origin.forward_name
    device = next((to for glob, to in placement.overrides if fnmatchcase(name, glob)), placement.device)
    return device if device == CPU or _supports(dict(placement.gpus)[device], node) else CPU


def _supports(target: GpuTarget, node: Node) -> bool:
    """A branch or a loop is steered by the host even so, but its tensors stay on the device."""
    if (node.primitive.kind is Kind.HOST and "bodies" not in node.attrs) or node.primitive.cpu_only:
        return False
    return all(is_native(x.dtype) and (x.dtype != F64 or target.has_float64) for x in _values(node))


def _values(node: Node) -> Iterator[Value]:
    yield from (*node.inputs, *node.outputs)
    if node.op == "recur":
        yield from (value for inner in node.attrs["body"].nodes for value in inner.outputs)

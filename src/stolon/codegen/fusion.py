"""Decides which values are stored. Every other one is computed inside the kernel that needs it."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from stolon.ir.graph import Graph, Node, Value
from stolon.ir.primitive import Kind


@dataclass(frozen=True)
class Fusion:
    stored: set[Value]  # outputs, and what several kernels read
    swept: set[Value]  # read by several passes of one reduction kernel, as a norm's input is


def plan_fusion(graph: Graph) -> Fusion:
    stored = _roots(graph, through_reductions=True)
    return Fusion(stored, _roots(graph, through_reductions=False) - stored)


def _roots(graph: Graph, through_reductions: bool) -> set[Value]:
    """From the outputs back, a value joins its readers' kernel if they all have the same one."""
    roots = set(graph.outputs or ())
    kernels: defaultdict[Value, set[Hashable]] = defaultdict(set)
    for node in reversed(graph.nodes):
        roots.update(value for value in node.outputs if len(kernels[value]) != 1)
        for position, operand in enumerate(node.inputs):
            if not _is_inlined(node, position, through_reductions):
                kernels[operand].add((node, position))
            else:
                kernels[operand] |= {node} if node.output in roots else kernels[node.output]
    return roots


def _is_inlined(node: Node, position: int, through_reductions: bool) -> bool:
    if node.op == "gather":
        return position > 0
    if node.op == "reduce":
        return through_reductions
    return node.primitive.kind in (Kind.ELEMENTWISE, Kind.VIEW)

"""Decides which values are stored. Every other one is computed inside the kernel that needs it."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from stolon.codegen.expressions.lazy import likely, typical
from stolon.codegen.expressions.terms import operation_cost
from stolon.core.dtypes import is_native
from stolon.ir.graph import Graph, Node, Value
from stolon.ir.primitive import Kind

CONTRACTIONS = frozenset({"dot", "packed_dot", "conv", "attention", "attention_gradient", "paged_attention"})
MOST_OUTPUTS = 4  # of one kernel
MOST_REPEATED = 40  # instructions for a vector; fetching one from memory takes about as long
LONG_ROW = 8192  # as of a vocabulary's logits
FEWEST_TAPS, FEWEST_CHANNELS = 4, 4  # that repay a copy of an image

_FUSIBLE = (Kind.ELEMENTWISE, Kind.VIEW)
_Counts = dict[Value, int]


@dataclass(frozen=True)
class Fusion:
    stored: set[Value]  # outputs, and what several kernels read
    swept: set[Value]  # read by several passes of one reduction kernel, as a norm's input is
    layouts: dict[Value, list[int]]  # an order of axes that spares a later reshape its copy
    sampled: set[Value]  # images that are interpolated, and best stored with their last axis contiguous


def plan_fusion(graph: Graph) -> Fusion:
    born, dies, needs_memory = _lives(graph)
    stored = _roots(graph, through_reductions=True)
    swept = _roots(graph, through_reductions=False) - stored
    return Fusion(
        stored - _recomputed(graph, stored, born, dies, needs_memory) | _summaries(graph, born, dies),
        swept,
        _layouts(graph),
        _sampled(graph) | _gathered_into_outputs(graph),
    )


def is_elementwise(graph: Graph) -> bool:
    """Whether the whole graph can be one kernel, although it has several outputs."""
    outputs = graph.outputs or ()
    return (
        1 < len(set(outputs)) == len(outputs) <= MOST_OUTPUTS
        and len({x.shape for x in outputs}) == 1
        and all(x.node.primitive.kind is Kind.ELEMENTWISE and 0 not in x.shape for x in outputs)
        and all(x.primitive.kind in (Kind.SOURCE, Kind.ELEMENTWISE, Kind.VIEW) for x in graph.nodes)
        and all(is_native(x.dtype) for node in graph.nodes for x in node.outputs)
    )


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


def _recomputed(
    graph: Graph, stored: set[Value], born: _Counts, dies: _Counts, needs_memory: set[Value]
) -> set[Value]:
    """Values that would wait through a contraction, and follow cheaply from one that waits as long anyway.

    A backward pass reads most steps of every activation and norm. This keeps one tensor for each.
    """
    ingredients: dict[Value, set[Value]] = {}  # what an unstored value is made from, back to stored ones
    found: set[Value] = set()
    for node in graph.nodes:
        if node.primitive.kind not in _FUSIBLE:
            continue
        value = node.output
        parts = {part for x in node.inputs for part in ingredients.get(x, {x})}
        steps = [value, *(x for x in parts if x in ingredients)]
        sources = [x for x in parts if x not in ingredients and x.node.primitive.kind is not Kind.SOURCE]
        if sum(operation_cost(x.op) for x in steps) > MOST_REPEATED:
            continue
        if value in stored:
            large = [x for x in sources if x.shape == value.shape]
            waits = value not in needs_memory and dies[value] > born[value]
            if not (waits and len(large) == 1 and dies[large[0]] >= dies[value] and stored >= set(sources)):
                continue
            found.add(value)
        ingredients[value] = parts | {value}
    return found


def _summaries(graph: Graph, born: _Counts, dies: _Counts) -> set[Value]:
    """Values that would keep a matmul's very long operand in memory, while they wait through another."""
    holding, found = set[Value](), set[Value]()
    for node in graph.nodes:
        if node.op in ("dot", "packed_dot"):
            holds = any(
                born[x] and any(isinstance(n, int) and n >= LONG_ROW for n in x.shape)
                for x in node.inputs
                if x.array is None
            )
        else:
            holds = node.primitive.kind in _FUSIBLE and not holding.isdisjoint(node.inputs)
        if holds:
            (found if dies[node.output] > born[node.output] else holding).add(node.output)
    return found


def _lives(graph: Graph) -> tuple[_Counts, _Counts, set[Value]]:
    """How many contractions precede each value and its last reader, and the values that are read whole."""
    born = dict.fromkeys(graph.inputs, 0)
    contractions = 0
    for node in graph.nodes:
        contractions += node.op in CONTRACTIONS
        born |= dict.fromkeys(node.outputs, contractions)
    dies, needs_memory = dict(born), set(graph.outputs or ())
    for node in reversed(graph.nodes):
        for position, operand in enumerate(node.inputs):
            dies[operand] = max([dies[operand], *(born[x] for x in node.outputs)])
            is_viewed_whole = node.primitive.kind is Kind.VIEW and node.output in needs_memory
            if is_viewed_whole or not _is_inlined(node, position, through_reductions=True):
                needs_memory.add(operand)
    return born, dies, needs_memory


def _layouts(graph: Graph) -> dict[Value, list[int]]:
    layouts: dict[Value, list[int]] = {}
    for node in reversed(graph.nodes):
        if node.op == "reshape" and node.output.rank < node.inputs[0].rank:
            layouts[node.inputs[0]] = list(range(node.inputs[0].rank))
        elif node.op == "transpose" and node.output in layouts:
            layouts[node.inputs[0]] = [node.attrs["order"][axis] for axis in layouts[node.output]]
    return layouts


def _sampled(graph: Graph) -> set[Value]:
    gathers = (node for node in graph.nodes if node.op == "gather" and node.attrs["axis"] == 0)
    taps = Counter(node.inputs[0] for node in gathers if len(node.inputs) == node.inputs[0].rank > 2)
    return {
        x for x, count in taps.items() if count >= FEWEST_TAPS and typical(x.shape[-1]) >= FEWEST_CHANNELS
    }


def _gathered_into_outputs(graph: Graph) -> set[Value]:
    """Enlarged images. An output lies in C order, and it costs least to turn the image before it grows."""
    reached, found = set(graph.outputs or ()), set()
    for node in reversed(graph.nodes):
        if reached.isdisjoint(node.outputs):
            continue
        if node.primitive.kind is Kind.ELEMENTWISE:
            reached.update(x for x in node.inputs if x.shape == node.output.shape)
        elif node.op == "gather" and (image := node.inputs[0]).rank == node.output.rank > 3:
            axis = node.attrs["axis"]
            if 2 <= axis < image.rank - 1 and likely(node.output.shape[axis]) > likely(image.shape[axis]):
                found.add(image)
    return found


def _is_inlined(node: Node, position: int, through_reductions: bool) -> bool:
    if node.op == "gather":
        return position > 0
    if node.op == "reduce":
        return through_reductions
    return node.primitive.kind in _FUSIBLE

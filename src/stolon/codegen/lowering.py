"""Walks a graph and turns it into a schedule of kernels and host calls."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from stolon.backends.cpu.target import Target
from stolon.codegen import lower_maps, lower_products, lower_recurrence
from stolon.codegen.fusion import Fusion, plan_fusion
from stolon.codegen.lazy import Lazy
from stolon.codegen.lower_jointly import is_elementwise, store_jointly
from stolon.codegen.schedule import HostStep, KernelStep, RepeatStep, Schedule
from stolon.codegen.terms import Buffer, accesses
from stolon.core.dims import product
from stolon.core.dtypes import is_native
from stolon.ir.graph import Graph, Node, Value
from stolon.ir.primitive import Kind

_RULES: dict[str, Callable[..., Lazy]] = {
    "concat": lower_maps.concat,
    "pad": lower_maps.pad,
    "gather": lower_maps.gather,
    "scatter": lower_maps.scatter,
    "reduce": lower_maps.reduce,
    "cumulate": lower_maps.cumulate,
    "dot": lower_products.dot,
    "conv": lower_products.conv,
    "pool": lower_products.pool,
    "attention": lower_products.attention,
    "attention_gradient": lower_products.attention_gradient,
}


class Lowered(NamedTuple):
    inputs: list[Buffer]
    steps: list[KernelStep | HostStep | RepeatStep]
    outputs: list[Lazy]


def lower(graph: Graph, target: Target) -> Lowered:
    schedule, inputs = Schedule(target), [_fresh(value) for value in graph.inputs]
    if is_elementwise(graph):
        results = store_jointly(schedule, _inlined(schedule, graph, inputs))
    else:
        results = [schedule.dense(result) for result in _walk(schedule, graph, inputs, {})]
    return Lowered([x.buffer for x in inputs], schedule.steps, results)


def _walk(
    schedule: Schedule, graph: Graph, inputs: Sequence[Lazy], places: Mapping[Value, Lazy]
) -> list[Lazy]:
    """The graph's outputs. A computed value that has a place is written there."""
    fusion, outputs = plan_fusion(graph), set(graph.outputs or ())
    values = dict(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        schedule.origin = node.origin
        if node.op == "slice" and schedule.awaited(whole := values[node.inputs[0]]):
            values[node.inputs[0]] = schedule.store(whole)  # or each slice would run the product again
        operands = [values[value] for value in node.inputs]
        if node.op == "input":
            continue
        if runs_on_host(node):
            results = [_fresh(value) for value in node.outputs]
            dense = [schedule.dense(operand) for operand in operands]
            schedule.steps.append(HostStep(node, dense, [result.buffer for result in results]))
            values.update(zip(node.outputs, results, strict=True))
            continue
        value = node.output
        result = _lower(schedule, node, operands, value in outputs)
        if value in places:
            schedule.assign(result, places[value])
            result = places[value]
        elif value in outputs and not result.is_stored:
            result = schedule.dense(result)
        elif _is_worth_storing(schedule, fusion, value, result):
            result = schedule.store_for(result, fusion.layouts.get(value))
        values[value] = result
    return [values[value] for value in graph.outputs or ()]


def _inlined(schedule: Schedule, graph: Graph, inputs: Sequence[Lazy]) -> list[Lazy]:
    """The outputs of an elementwise graph, none of them computed yet."""
    values = dict(zip(graph.inputs, inputs, strict=True))
    for node in (node for node in graph.nodes if node.op != "input"):
        schedule.origin = node.origin
        values[node.output] = _lower(schedule, node, [values[x] for x in node.inputs], is_output=False)
    return [values[value] for value in graph.outputs or ()]


def runs_on_host(node: Node) -> bool:
    """Irregular primitives do, and any primitive on a type that kernels do not know."""
    if node.primitive.kind is Kind.SOURCE or node.op == "reshape":
        return False
    return node.primitive.kind is Kind.HOST or not all(
        is_native(x.dtype) for x in (*node.inputs, *node.outputs)
    )


def _lower(schedule: Schedule, node: Node, operands: list[Lazy], is_output: bool) -> Lazy:
    if node.op == "constant":
        return lower_maps.constant(node.attrs["value"])
    if node.op == "sizes":
        return lower_maps.sizes(**node.attrs)
    if node.op == "iota":
        return lower_maps.iota(**node.attrs)
    if node.op == "recur":
        return lower_recurrence.recur(schedule, node, operands, _walk)
    if node.primitive.kind is Kind.ELEMENTWISE:
        return lower_maps.elementwise(schedule, node.op, operands, node.output.dtype)
    if not is_native(node.output.dtype):
        return Lazy.dense(operands[0].buffer, node.output.shape)
    if node.primitive.kind is Kind.VIEW:
        return lower_maps.view(schedule, node, *operands)
    if node.op == "concat" and is_output:
        return lower_maps.concat(schedule, *operands, **node.attrs, order=list(range(node.output.rank)))
    return _RULES[node.op](schedule, *operands, **node.attrs)


def _fresh(value: Value) -> Lazy:
    return Lazy.dense(Buffer(value.dtype, product(value.shape)), value.shape)


def _is_worth_storing(schedule: Schedule, fusion: Fusion, value: Value, result: Lazy) -> bool:
    if value in fusion.stored:  # a little arithmetic on positions and sizes is quicker to repeat than to load
        return any(x.buffer for x in accesses(result.term)) or not lower_maps.is_cheap(schedule, result)
    if value in fusion.swept:
        return bool(schedule.awaited(result)) or any(x.lookups for x in accesses(result.term))
    return False

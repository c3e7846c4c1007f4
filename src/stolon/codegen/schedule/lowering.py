"""Walks a graph and turns it into a schedule of kernels and host calls."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from stolon.backends.gpu.target import Placement
from stolon.codegen.expressions.assignment import Assignment
from stolon.codegen.expressions.lazy import Lazy
from stolon.codegen.expressions.terms import Buffer, accesses
from stolon.codegen.schedule import lower_maps, lower_recurrence
from stolon.codegen.schedule.backend import Backend, Rule
from stolon.codegen.schedule.fusion import Fusion, is_elementwise, plan_fusion
from stolon.codegen.schedule.placement import Sites, converts_narrow, place, runs_on_host
from stolon.codegen.schedule.schedule import HostStep, Schedule, Step
from stolon.codegen.schedule.tied_tables import share_tied_tables
from stolon.core.dtypes import is_native
from stolon.ir.graph import Graph, Node, Value
from stolon.ir.primitive import Kind
from stolon.program.program import CPU

_RULES: dict[str, Rule] = {
    "concat": lower_maps.concat,
    "pad": lower_maps.pad,
    "gather": lower_maps.gather,
    "scatter": lower_maps.scatter,
    "reduce": lower_maps.reduce,
    "cumulate": lower_maps.cumulate,
}


class Lowered(NamedTuple):
    inputs: list[Buffer]
    steps: list[Step]
    outputs: list[Lazy]
    device: str  # where state lies


def lower(graph: Graph, placement: Placement, backends: Mapping[str, Backend]) -> Lowered:
    schedule = Schedule(backends[CPU])
    inputs = [Lazy.empty(value.dtype, value.shape) for value in graph.inputs]
    sites, outputs = place(graph, placement), graph.outputs or ()
    homes = [backends[sites.home(value)] for value in outputs]
    if is_elementwise(graph) and not sites.crossing and len(set(homes)) == 1:
        schedule.backend = homes[0]
        results = _in_one_kernel(schedule, graph, inputs)
    else:
        results = _walk(schedule, graph, inputs, {}, sites, backends)
        for index, home in enumerate(homes):
            schedule.backend = home
            results[index] = schedule.dense(results[index])
    share_tied_tables(schedule)
    steps = backends[CPU].joined(schedule.steps)
    return Lowered([x.buffer for x in inputs], steps, results, placement.device)


def _walk(
    schedule: Schedule,
    graph: Graph,
    inputs: Sequence[Lazy],
    places: Mapping[Value, Lazy],
    sites: Sites,
    backends: Mapping[str, Backend],
) -> list[Lazy]:
    """The graph's outputs. A computed value that has a place is written there."""
    fusion = plan_fusion(replace(graph, outputs=(*(graph.outputs or ()), *sites.crossing)))
    homes = {value: sites.home(value) for value in graph.outputs or ()}
    seen_from = {device: dict(zip(graph.inputs, inputs, strict=True)) for device in backends}
    for node in graph.nodes:
        for device in sites.devices[node]:
            schedule.origin, schedule.backend, values = node.origin, backends[device], seen_from[device]
            if node.op == "slice" and schedule.awaited(whole := values[node.inputs[0]]):
                values[node.inputs[0]] = schedule.store(whole)  # or each slice would run the matmul again
            operands = [values[value] for value in node.inputs]
            if runs_on_host(node):
                values.update(zip(node.outputs, _call_host(schedule, node, operands), strict=True))
            else:
                value, is_output = node.output, homes.get(node.output) == device
                result = _lower(schedule, node, operands, is_output)
                values[value] = _kept(schedule, fusion, value, result, places.get(value), is_output)
        for value in sites.crossing.intersection(node.outputs):
            exported = schedule.store_for_export(values[value])
            for seen in seen_from.values():
                seen[value] = exported
    return [seen_from[homes[value]][value] for value in graph.outputs or ()]


def _walk_body(
    schedule: Schedule, body: Graph, inputs: Sequence[Lazy], places: Mapping[Value, Lazy]
) -> list[Lazy]:
    device = schedule.backend.device
    return _walk(schedule, body, inputs, places, Sites.all_on(device, body), {device: schedule.backend})


def _call_host(schedule: Schedule, node: Node, operands: Sequence[Lazy]) -> list[Lazy]:
    results = [Lazy.empty(value.dtype, value.shape) for value in node.outputs]
    dense = [schedule.dense(operand) for operand in operands]
    schedule.steps.append(HostStep(node, dense, [x.buffer for x in results], schedule.backend.device))
    return results


def _in_one_kernel(schedule: Schedule, graph: Graph, inputs: Sequence[Lazy]) -> list[Lazy]:
    """The kernel reads all of a point before it writes any, so an optimizer updates its state in place."""
    values = dict(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        schedule.origin = node.origin
        values[node.output] = _lower(schedule, node, [values[x] for x in node.inputs], is_output=False)
    outputs = [values[value] for value in graph.outputs or ()]
    if not schedule.backend.has_room_for([x.term for x in outputs]):
        return [schedule.dense(x) for x in outputs]
    results = [Lazy.empty(x.dtype, x.shape) for x in outputs]
    schedule.compute(Assignment.of_several(outputs, results))
    return results


def _lower(schedule: Schedule, node: Node, operands: list[Lazy], is_output: bool) -> Lazy:
    if node.op == "constant":
        is_read_by_host = is_output and schedule.backend.device != CPU  # so no kernel need write it out
        return (Lazy.constant if is_read_by_host else lower_maps.constant)(node.attrs["value"])
    if node.op == "sizes":
        return lower_maps.sizes(**node.attrs)
    if node.op == "iota":
        return lower_maps.iota(**node.attrs)
    if node.op == "recur":
        return lower_recurrence.recur(schedule, node, operands, _walk_body)
    if converts_narrow(node):
        return lower_maps.convert_narrow(schedule, node, *operands)
    if node.primitive.kind is Kind.ELEMENTWISE:
        return lower_maps.elementwise(schedule, node.op, operands, node.output.dtype)
    if not is_native(node.output.dtype):
        return Lazy.dense(operands[0].buffer, node.output.shape)
    if node.primitive.kind is Kind.VIEW:
        return lower_maps.view(schedule, node, *operands)
    if node.op == "concat" and is_output:
        return lower_maps.concat(schedule, *operands, **node.attrs, order=list(range(node.output.rank)))
    rule = _RULES.get(node.op) or schedule.backend.rules[node.op]
    return rule(schedule, *operands, **node.attrs)


def _kept(
    schedule: Schedule, fusion: Fusion, value: Value, result: Lazy, destination: Lazy | None, is_output: bool
) -> Lazy:
    """`result` as its readers get it: in memory, or still to be computed."""
    if destination is not None:
        schedule.assign(result, destination)
        return destination
    if is_output and not result.is_stored:
        return schedule.dense(result)
    if value in fusion.sampled and schedule.backend.device == CPU:
        return schedule.store(result, inner=-1)
    if _is_worth_storing(schedule, fusion, value, result):
        return schedule.store_for(result, fusion.layouts.get(value))
    return result


def _is_worth_storing(schedule: Schedule, fusion: Fusion, value: Value, result: Lazy) -> bool:
    if value in fusion.stored:  # a little arithmetic on positions and sizes is quicker to repeat than to load
        return any(x.buffer for x in accesses(result.term)) or not lower_maps.is_cheap(schedule, result)
    if value in fusion.swept:
        return bool(schedule.awaited(result)) or any(x.lookups for x in accesses(result.term))
    return False

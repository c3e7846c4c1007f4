"""Turns a model's graph into a trainer's: its loss, and the loss's gradients."""

from collections.abc import Collection

from stolon.core.dtypes import F64
from stolon.ir import ops
from stolon.ir.graph import Graph, Node, Value
from stolon.ir.origin import Origin
from stolon.passes.autodiff import backpropagate
from stolon.passes.pipeline import simplified
from stolon.passes.quantization import dequantize_after_views, keep_columns_packed
from stolon.passes.rewrite import Pass, Rewriter, rebuild, rewrite
from stolon.program.objective import Objective

_KEEP_PACKED: Pass = {
    "transpose": [dequantize_after_views],
    "reshape": [dequantize_after_views],
    "dot": [keep_columns_packed],
}


def with_objective(graph: Graph, objective: Objective, without: Collection[str] = ()) -> Graph:
    """`graph` has the objective's inputs, and gives its outputs and any moments."""
    if graph.outputs is None and not graph.nodes:  # it stopped at an input whose rank only a run can tell
        return graph
    if objective.trains:  # whose two passes would each hold the weights in float32
        graph = rewrite(graph, _KEEP_PACKED, without)
    graph, size = simplified(graph, without), len(objective.batch)

    def seed_random_numbers(new: Rewriter, node: Node, counter: Value) -> Value:
        """From the trainer's seed and step, so that a resumed run draws what an unbroken one would."""
        attrs = node.attrs | {"name": node.label}
        return new.builder.append(node.op, [new[graph.inputs[size]]], attrs, node.outputs, node.label)[0]

    new = rebuild(graph, {"random_uniform": [seed_random_numbers], "random_normal": [seed_random_numbers]})
    builder, inputs = new.builder, [new[x] for x in graph.inputs]
    results = None if graph.outputs is None else [new[x] for x in graph.outputs]
    if results is None or objective.loss is None:
        return builder.finish(results)
    outputs, moments = results[: len(objective.outputs)], results[len(objective.outputs) :]
    builder.enter(Origin("loss", objective.loss.name), "loss")
    total, terms, hits, slopes = objective.loss.mean(outputs, inputs[:size])
    if not objective.trains:
        sums = [ops.cast(builder.value(x, F64), F64) for x in (total, terms, *(hits or (0, 0)))]
        return builder.finish([ops.stack(sums, 0)])
    if objective.share is None:
        reported, share = total / terms, 1 / builder.value(terms, total.dtype)
    else:
        share = ops.cast(inputs[size + 1], total.dtype)
        reported = ops.stack([total * share, share * terms], 0)
    seeds = [(x, ops.widen(slope) * share) for x, slope in slopes] or [(total, share)]
    return builder.finish([reported, *backpropagate(seeds, inputs[-len(objective.parameters) :]), *moments])

"""Turns a model's graph into that of a training step: its loss, and the loss's gradients."""

from collections.abc import Collection

from stolon.core.dtypes import is_float
from stolon.core.errors import InputError, ModelError
from stolon.ir import ops
from stolon.ir.graph import Graph, Node, Value
from stolon.ir.origin import Origin
from stolon.ir.primitive import Mismatch
from stolon.passes import losses
from stolon.passes.autodiff import gradients
from stolon.passes.pipeline import simplified
from stolon.passes.rewrite import Rewriter, rebuild
from stolon.program.objective import Objective


def differentiate(graph: Graph, objective: Objective, without: Collection[str] = ()) -> Graph:
    """`graph` has the objective's inputs, and gives the output that is trained and any moments."""
    if graph.outputs is None and not graph.nodes:  # it stopped at an input whose rank only a run can tell
        return graph
    graph, count = simplified(graph, without), len(objective.parameters)
    extras = dict(zip(objective.extras, graph.inputs[-len(objective.inputs) : -count], strict=True))
    entropy = extras[objective.entropy]

    def seed_random_numbers(new: Rewriter, node: Node, counter: Value) -> Value:
        """From the trainer's seed and step, so that a resumed run draws what an unbroken one would."""
        attrs = node.attrs | {"name": node.label}
        return new.builder.append(node.op, [new[entropy]], attrs, node.outputs, node.label)[0]

    new = rebuild(graph, {"random_uniform": [seed_random_numbers], "random_normal": [seed_random_numbers]})
    if graph.outputs is None:
        return new.builder.finish(None)
    (output, *moments), parameters = (new[x] for x in graph.outputs), [new[x] for x in graph.inputs[-count:]]
    if not is_float(output.dtype):
        raise ModelError(
            f"the output {objective.output!r} is {output.dtype}; choose a float one with output="
        )
    new.builder.enter(Origin("loss", objective.loss or "mean"), "loss")
    try:
        if objective.loss is None or objective.target is None:
            total, terms = losses.mean(ops.widen(output))
        else:
            total, terms = losses.LOSSES[objective.loss](ops.widen(output), new[extras[objective.target]])
    except Mismatch as error:
        raise InputError(f"{objective.loss} on the output {objective.output!r}: {error}") from error
    if objective.share is None:
        reported = loss = total / terms
    else:
        share = ops.cast(new[extras[objective.share]], total.dtype)
        loss = total * share
        reported = ops.stack([loss, share * terms], 0)
    return new.builder.finish([reported, *gradients(loss, parameters), *moments])

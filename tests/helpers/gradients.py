"""A model's gradients, from the interpreter and from compiled code."""

import onnx
import pytest

import stolon
from stolon.core.dims import product
from stolon.core.dtypes import F64, is_float
from stolon.core.guards import GuardFailed
from stolon.frontend.lowering import lower
from stolon.frontend.model_file import ModelFile
from stolon.ir import ops
from stolon.loading import onnx_compiler
from stolon.passes.autodiff import gradients
from stolon.passes.pipeline import simplified
from stolon.passes.rewrite import rebuild
from stolon.storage.source import Source
from tests.helpers.fences import guarded_memory
from tests.helpers.interpreter import interpret


def probed(outputs):
    """A loss to which every element matters, and each differently."""
    total = outputs[0].builder.value(0, F64)
    for y in filter(lambda y: is_float(y.dtype), outputs):
        places = ops.cast(ops.iota(y.builder, product(y.shape)), F64)
        terms = ops.cast(y, F64) * ops.reshape(ops.apply("cos", places), y.shape)
        total = total + ops.reduce(terms, "add", range(y.rank), keepdims=False)
    return total


def differentiated(graph):
    """The loss, and the gradient of each float input."""
    graph = simplified(graph)
    new = rebuild(graph, {})
    if graph.outputs is None:
        return new.builder.finish(None)
    loss = probed([new[y] for y in graph.outputs])
    return new.builder.finish([loss, *gradients(loss, [new[x] for x in graph.inputs if is_float(x.dtype)])])


def settled(model, feeds, finish=differentiated):
    file, bindings = ModelFile(Source(model.SerializeToString())), {}
    ports = file.signature().inputs
    inputs = [feeds[port.name] for port in ports]
    for _ in range(32):
        forward = lower(file, ports, bindings)
        try:
            interpret(forward, inputs)
        except GuardFailed as failure:
            bindings = failure.bindings
        else:  # the backward pass has no guard of its own that could fail
            return finish(forward), inputs
    raise AssertionError("the guards never held")


def compiled_gradients(model, runs, load=stolon.load):
    """The model gets an output for each result, and the compiler gets its graph differentiated."""
    twin = onnx.ModelProto.FromString(model.SerializeToString())
    outputs = [output.name for output in model.graph.output]
    names = ["the loss", *(name for name, x in runs[0].items() if is_float(x.dtype))]
    del twin.graph.output[:]
    twin.graph.output.extend(onnx.ValueInfoProto(name=f"result for {name}") for name in names)
    twin.graph.node.extend(
        onnx.helper.make_node("Identity", outputs[:1], [y.name]) for y in twin.graph.output
    )
    file = ModelFile(Source(model.SerializeToString()))
    with pytest.MonkeyPatch.context() as patch, guarded_memory():
        patch.setattr(onnx_compiler, "lower", lambda _, *rest: differentiated(lower(file, *rest)))
        with load(twin, threads=1) as loaded:
            return [list(loaded.run(feeds).values()) for feeds in runs]

"""Building small models, and running them on the IR interpreter and on ONNX Runtime."""

from functools import partial

import numpy as np
import onnx
import onnx.parser
import onnxruntime

import stolon
from stolon.cache import Cache
from stolon.core.boxes import Prefix, unbox
from stolon.core.guards import GuardFailed
from stolon.frontend.lowering import lower, lower_body
from stolon.frontend.model_file import ModelFile
from stolon.frontend.subgraph import LoweringState
from stolon.loading.linking import link, new_shared
from stolon.loading.programs import Programs
from stolon.loading.sources import open_source
from stolon.passes.pipeline import optimise
from stolon.runtime.calls.feeds import boxed
from stolon.storage.source import Source
from stolon.system.finalisers import finalise
from tests.helpers.interpreter import interpret
from tests.helpers.verifier import verify

onnxruntime.disable_telemetry_events()


def load_for(model, targets, threads, without=()):
    """`stolon.load`, with the choice of instruction sets and of rewrites to leave out."""
    source, shared = open_source(model), new_shared("cpu", threads, None, None)
    finalise(programs := Programs(source, Cache(), targets, without, None), source.close)
    return stolon.Model(link(programs, programs.name, shared), on_close=shared.close)


def parse(text, opset=21, **weights):
    """A model from ONNX's text form, with `weights` as initializers."""
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1]>\n{text}'
    )
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in weights.items())
    return model


def run_interpreter(model, feeds):
    """The outputs in order, lowering again whenever a guard fails, as a loaded model does."""
    file = ModelFile(Source(model.SerializeToString()))
    signature = file.signature()
    ports = [*signature.inputs, *(port for port in signature.overridable if port.name in feeds)]
    state = LoweringState()

    def settle(build, inputs):
        bindings = {}
        for _ in range(32):
            graph = build(bindings, state)
            verify(graph)
            try:
                return interpret(graph, inputs, lambda body, x: settle(partial(lower_body, file, body), x))
            except GuardFailed as failure:
                bindings = failure.bindings
        raise AssertionError("the guards never held")

    inputs = [boxed(p, feeds.get(p.name)) if p.containers else np.asarray(feeds[p.name]) for p in ports]
    outputs = map(unbox, settle(partial(lower, file, ports), inputs))
    return [list(output) if isinstance(output, Prefix) else output for output in outputs]


def optimised(model):
    """The IR after all passes."""
    file = ModelFile(Source(model.SerializeToString()))
    return optimise(lower(file, file.signature().inputs))


def run_compiled(model, feeds, **options):
    with stolon.load(model, **options) as loaded:
        return list(loaded.run(feeds).values())


def run_onnxruntime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def needing_the_fallback(text):
    """Spells out `STEP(weights, gradient, momentum)`, which gives a quarter of x if all three are x."""
    step = 'Momentum<alpha=0.5, beta=1.0, mode="standard", norm_coefficient=0.0>(rate, count,'
    model = parse(text.replace("STEP(", f"ai.onnx.preview.training.{step}"), rate=np.float32(0.5), count=20)
    model.opset_import.add(domain="ai.onnx.preview.training", version=1)
    return model


def assert_close(actual, expected, tolerance=1e-5):
    """Same types and shapes; integers equal, and floats within `tolerance` of the largest finite value."""
    for got, wanted in zip(actual, expected, strict=True):
        if isinstance(got, list):  # a sequence
            assert isinstance(wanted, list)
            assert_close(got, wanted, tolerance)
        elif wanted is None:
            assert got is None
        else:
            _assert_same_tensor(got, np.asarray(wanted), tolerance)


def _assert_same_tensor(got, wanted, tolerance):
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    if "float" in wanted.dtype.name:
        wide = wanted.astype(np.float64)
        scale = np.abs(wide[np.isfinite(wide)]).max(initial=0)
        np.testing.assert_allclose(got.astype(np.float64), wide, rtol=0, atol=tolerance * scale)
    else:
        np.testing.assert_array_equal(got, wanted)

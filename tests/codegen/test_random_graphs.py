"""Random graphs, compiled, against the interpreter and ONNX Runtime. Faults of fusion live in combinations.

`STOLON_RANDOM_GRAPHS=5000 pytest tests/codegen/test_random_graphs.py` runs more of them, and
`STOLON_RANDOM_GPU_GRAPHS` does the same for GPUs.
"""

import os
from contextlib import nullcontext, suppress
from itertools import accumulate

import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel

import stolon
from stolon.backends.cpu.target import runnable_targets
from stolon.core.guards import GuardFailed
from stolon.frontend.lowering import lower
from stolon.frontend.model_file import ModelFile
from stolon.passes.pipeline import LAST_PASS, PASSES
from stolon.passes.rewrite import rewrite
from stolon.storage.source import Source
from tests.helpers.fences import fenced, guarded_memory
from tests.helpers.interpreter import interpret
from tests.helpers.models import assert_close, load_for, run_interpreter, run_onnxruntime
from tests.helpers.random_graphs import GRAPHS, Sketch, assert_agree
from tests.helpers.random_irregular import IRREGULAR_GRAPHS, IrregularSketch
from tests.helpers.random_steps import STEPS
from tests.helpers.verifier import verify

GPU_GRAPHS = int(os.environ.get("STOLON_RANDOM_GPU_GRAPHS", "4"))  # a driver is slow to compile each


def interpret_stages(model, feeds):
    """The outputs before the first pass, and after each."""
    file, bindings = ModelFile(Source(model.SerializeToString())), {}
    ports = file.signature().inputs
    for _ in range(32):
        first = lower(file, ports, bindings)
        graphs = list(accumulate([*PASSES, LAST_PASS], rewrite, initial=first))
        for graph in graphs:
            verify(graph)
        try:
            return [interpret(graph, [feeds[port.name] for port in ports]) for graph in graphs]
        except GuardFailed as failure:
            bindings = failure.bindings
    raise AssertionError("the guards never held")


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(GRAPHS))
def test_random_graph(seed):
    sketch = Sketch(seed, STEPS)
    model, at_start = sketch.model(), sketch.chance(0.3)
    target, threads = sketch.pick(runnable_targets()), sketch.pick((1, 1, 2, 3))
    with guarded_memory(at_start), load_for(model, [target], threads) as compiled:
        for run, feeds in enumerate(sketch.feeds if sketch.symbols else sketch.feeds[:1]):
            expected, *rewritten = interpret_stages(model, feeds)
            for number, outputs in enumerate(rewritten):
                assert_agree(sketch, outputs, expected, f"run {run}, pass {number}")
            outputs = compiled.run({name: fenced(array, at_start) for name, array in feeds.items()})
            assert_agree(sketch, outputs.values(), expected, f"run {run}, compiled")
            if not sketch.is_empty_somewhere(run):  # ONNX Runtime refuses many empty tensors
                try:
                    reference = run_onnxruntime(model, feeds)
                except NoKernel:
                    continue
                assert_agree(sketch, outputs.values(), reference, f"run {run}, ONNX Runtime")


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(IRREGULAR_GRAPHS))
def test_irregular_graph(seed, tmp_path, monkeypatch):
    """Loops, branches and selection. The first feeds come again last, when all has been prepared."""
    monkeypatch.setenv("STOLON_CACHE_DIR", str(tmp_path))  # a store looks at all of a cache's files
    sketch = IrregularSketch(seed)
    model, at_start = sketch.model(), sketch.chance(0.3)
    target, threads = sketch.pick(runnable_targets()), sketch.pick((1, 1, 2, 3))
    memory = guarded_memory(at_start) if sketch.chance() else nullcontext()  # which plans no reuse
    with memory, load_for(model, [target], threads) as compiled:
        results = [
            list(compiled.run({name: fenced(array, at_start) for name, array in feeds.items()}).values())
            for feeds in (*sketch.feeds, sketch.feeds[0])
        ]
    assert_close(results.pop(), results[0], 0)
    for run, (feeds, outputs) in enumerate(zip(sketch.feeds, results, strict=True)):
        assert_agree(sketch, outputs, run_interpreter(model, feeds), f"run {run}, compiled")
        if not any(array.size == 0 for array in feeds.values()):
            with suppress(NoKernel):
                assert_agree(sketch, outputs, run_onnxruntime(model, feeds), f"run {run}, ONNX Runtime")


def check_against_interpreter(sketch, model, **options):
    with stolon.load(model, threads=1, **options) as compiled:
        for run, feeds in enumerate(sketch.feeds if sketch.symbols else sketch.feeds[:1]):
            assert_agree(sketch, compiled.run(feeds).values(), run_interpreter(model, feeds), f"run {run}")


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(GPU_GRAPHS))
def test_random_graph_on_a_gpu(gpu, seed):
    sketch = Sketch(seed, STEPS)
    check_against_interpreter(sketch, sketch.model(), device=gpu)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(GPU_GRAPHS // 2))
def test_loops_and_selection_on_a_gpu(gpu, seed):
    sketch = IrregularSketch(seed)
    check_against_interpreter(sketch, sketch.model(), device=gpu)


@pytest.mark.parametrize("seed", range(GPU_GRAPHS, 2 * GPU_GRAPHS))
def test_random_graph_with_random_placement(gpu, seed):
    sketch = Sketch(seed, STEPS)
    model, devices = sketch.model(), ("cpu", gpu)
    placement = {node.name: sketch.pick(devices) for node in model.graph.node}
    check_against_interpreter(sketch, model, device=sketch.pick(devices), placement=placement)

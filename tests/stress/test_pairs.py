"""Every pair of features. docs/limits.md says which are refused or have no meaning."""

import json
import queue
import re
import threading
from itertools import combinations, product
from pathlib import Path

import numpy as np
import onnx
import pytest

import stolon
from stolon.compat import ort
from tests.helpers.models import assert_close, run_onnxruntime
from tests.helpers.runtime import HANG
from tests.stress.features import (
    BATCHES,
    BRANCH,
    CONTROL_FLOW,
    DROP_IN,
    DYNAMIC,
    FEATURES,
    FLOATS,
    GENERATION,
    LAYERS,
    LIMIT,
    LOOP,
    LORA,
    MAP,
    OPENCL,
    PLACEMENT,
    PROFILING,
    QDQ,
    QUANTISED,
    RATE,
    RDMA,
    STAGES,
    SUBMIT,
    TRAINED,
    TRAINING,
    TREE_ENSEMBLE,
    TREES,
    build,
    label,
    set_up,
)

PAIRS = [frozenset(pair) for pair in combinations(FEATURES, 2)]
TRAINERS = TRAINING, LORA
REFUSED = {frozenset({x, y}): "gradients do not cross stages" for x in (STAGES, RDMA) for y in TRAINERS}
# There is no call by which to ask for these.
MEANINGLESS = {
    *(frozenset({x, y}) for x in TRAINERS for y in (SUBMIT, DROP_IN)),
    *map(frozenset, combinations((DROP_IN, MAP, GENERATION), 2)),
}
WORKING = [pair for pair in PAIRS if pair not in {*REFUSED, *MEANINGLESS}]
# These work, unless one of the blocks lies between a trained weight and the loss.
WITHOUT_GRADIENT = {
    frozenset({trainer, feature}): blocks
    for trainer in TRAINERS
    for feature, blocks in {
        CONTROL_FLOW: {"If": BRANCH, "Loop": LOOP},
        QUANTISED: {"DynamicQuantizeLinear": DYNAMIC, "QuantizeLinear": QDQ},
        TREE_ENSEMBLE: {"TreeEnsembleRegressor": TREES.replace("(x)", "(IN)")},
    }.items()
    if (trainer, feature) != (LORA, QUANTISED)  # whose steps leave the activations unrounded
}
MORE_THAN_TWO = [
    {LIMIT, OPENCL, TRAINING},
    {STAGES, MAP, PROFILING},
    {LIMIT, OPENCL, CONTROL_FLOW, MAP, PROFILING},
    {LIMIT, PLACEMENT, CONTROL_FLOW, QUANTISED, SUBMIT},
    {LIMIT, STAGES, DROP_IN, SUBMIT, PROFILING},
]


def check_outputs(trial, outputs):
    expected = [run_onnxruntime(build(trial.blocks), feeds)[0] for feeds in BATCHES]
    assert_close(outputs, expected * (2 if MAP in trial and SUBMIT in trial else 1), trial.tolerance(1e-5))


def infer(trial):
    """With both `submit` and `map`, the two are in flight together."""
    with trial.load() as model:
        with trial.observed():
            futures = [submit(trial, model, feeds) for feeds in BATCHES if SUBMIT in trial]
            results = list(model.map(trial.read(BATCHES), timeout=HANG)) if MAP in trial else []
            results += [future.result(HANG) for future in futures]
            results = results or [model.run(feeds) for feeds in BATCHES]
        trial.summary = trial.describe(model)
    check_outputs(trial, [result["y"] for result in results])


def submit(trial, model, feeds):
    stream, gate = stolon.device().stream(), threading.Event()
    stream.enqueue(lambda: gate.wait(HANG))  # so that it cannot be done before it has its callback
    future = model.submit(feeds, stream)
    future.add_done_callback(lambda _: trial.deliverers.add(threading.current_thread()))
    gate.set()
    return future


def infer_as_onnxruntime(trial):
    options, answers = ort.SessionOptions(), queue.SimpleQueue()
    options.intra_op_num_threads, options.enable_profiling = 1, PROFILING in trial
    options.profile_file_prefix = str(trial.folder / "trace")
    for name in trial.options.keys() & {"memory_limit", "placement", "precision", "stages", "transport"}:
        options.add_session_config_entry(f"stolon.{name}", json.dumps(trial.options[name]).strip('"'))
    providers = ["OpenCLExecutionProvider"] if OPENCL in trial else None
    session = ort.InferenceSession(build(trial.blocks).SerializeToString(), options, providers)

    def receive(results, _, error):
        trial.deliverers.add(threading.current_thread())
        answers.put(error or results[0])

    with session._sess as model:
        if SUBMIT in trial:
            for feeds in BATCHES:
                session.run_async(None, feeds, receive, None, ort.RunOptions())
            outputs = [answers.get(timeout=HANG) for _ in BATCHES]
        else:
            outputs = [session.run(None, feeds, ort.RunOptions())[0] for feeds in BATCHES]
        if PROFILING in trial:
            trial.events = json.loads(Path(session.end_profiling()).read_text())
        trial.summary = trial.describe(model)
    check_outputs(trial, outputs)


def train(trial):
    """`fit` is a trainer's `map`."""
    batches = [feeds | {"target": np.sin(feeds["x"])} for feeds in BATCHES]
    with trial.load() as trainer:
        with trial.observed():
            if MAP in trial:
                losses = trainer.fit(trial.read(batches), timeout=HANG, progress=False)
            else:
                losses = [trainer.step(each) for each in batches]
        weights, trial.summary = trainer.weights(), trial.describe(trainer)
        if LORA in trial:
            trainer.export(trial.folder / "tuned.onnx")
            return check_adapters(trial, losses[0], trainer.predict(BATCHES[0])["y"])
    return check_steps(trial, losses, weights)


def check_adapters(trial, first_loss, predicted):
    """They start as nothing, lower the loss, and are in the exported model."""
    feeds, tolerance = BATCHES[0], trial.tolerance(1e-5)
    (before,), (after,) = (
        run_onnxruntime(x, feeds) for x in (build(trial.blocks), onnx.load(trial.folder / "tuned.onnx"))
    )
    losses = [np.mean((y - np.sin(feeds["x"])) ** 2) for y in (before, after)]
    assert first_loss == pytest.approx(losses[0], rel=max(tolerance, 2e-3 * (QUANTISED in trial)))
    assert losses[1] < losses[0]
    assert_close([predicted], [after], tolerance)


def check_steps(trial, losses, weights):
    w2, w3 = (FLOATS[name].astype(np.float64) for name in TRAINED)
    for feeds, loss in zip(BATCHES, losses, strict=True):
        (frozen,) = run_onnxruntime(build(trial.blocks, "frozen"), feeds)
        hidden = np.tanh(frozen @ w2)
        error = hidden @ w3 - np.sin(feeds["x"])
        assert loss == pytest.approx(np.mean(error**2), rel=trial.tolerance(1e-5))
        step = RATE * 2 * error / error.size
        w2, w3 = w2 - frozen.T @ (step @ w3.T * (1 - hidden**2)), w3 - hidden.T @ step
    for name, expected in zip(TRAINED, (w2, w3), strict=True):
        assert_close(
            [weights[name] - FLOATS[name]], [np.float32(expected - FLOATS[name])], trial.tolerance(1e-4)
        )


def marked(pair):
    """Workers and a GPU's compiler are slow to start. `MORE_THAN_TWO` has a quick case of each."""
    return pytest.param(pair, marks=[pytest.mark.slow] if pair & {STAGES, OPENCL, PLACEMENT} else [])


def try_together(features, folder):
    trial = set_up(features, folder)
    (train if TRAINING in trial else infer_as_onnxruntime if DROP_IN in trial else infer)(trial)
    for feature in features:
        feature.took_part(trial)


# Generation and RDMA have files of their own.
@pytest.mark.parametrize(
    "features",
    [marked(pair) for pair in WORKING if not pair & {GENERATION, RDMA}] + MORE_THAN_TWO,
    ids=label,
)
def test_together(features, tmp_path, request):
    if features & {OPENCL, PLACEMENT}:
        request.getfixturevalue("opencl")
    try_together(features, tmp_path)


@pytest.mark.parametrize("pair", REFUSED, ids=label)
def test_refused_at_load(pair, tmp_path):
    with pytest.raises(stolon.InputError, match=REFUSED[pair]):
        set_up(pair, tmp_path).load()


@pytest.mark.parametrize("pair", WITHOUT_GRADIENT, ids=label)
def test_what_has_no_gradient_is_refused_at_load(pair, tmp_path):
    for operator, block in WITHOUT_GRADIENT[pair].items():
        with pytest.raises(stolon.ModelError, match=f"^{operator} node .* between the trainable weights"):
            set_up(pair, tmp_path).load([LAYERS, block])


def test_the_page_lists_every_pair_that_does_not_simply_work():
    page = (Path(__file__).parents[2] / "docs/limits.md").read_text()
    rows = re.findall(r"^\| ([^|]+) \+ ([^|]+) \| ([^|]+) \|", page.replace("`", ""), re.MULTILINE)
    rows = [(*pair, kind) for *sides, kind in rows for pair in product(*(x.split(" or ") for x in sides))]
    kinds = {"refused": REFUSED, "no meaning": MEANINGLESS, "in part": WITHOUT_GRADIENT}
    assert {" + ".join(sorted(names)): kind for *names, kind in rows} == {
        label(pair): kind for kind, pairs in kinds.items() for pair in pairs
    }
    assert f"Of their {len(PAIRS)} pairs, {len(PAIRS) - sum(map(len, kinds.values()))} work" in page

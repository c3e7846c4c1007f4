"""BatchNormalization and Dropout in training mode, and a step that happens whole or not at all."""

import inspect
import itertools
import random
import signal
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

import stolon
from tests.helpers.models import assert_close, parse

RANDOM = np.random.default_rng(0)


def noise(*shape):
    return RANDOM.standard_normal(shape, np.float32)


TENSORS = {"gain": noise(3), "shift": noise(3), "mean": noise(3), "variance": noise(3) ** 2}
BATCHES = [{"x": 2 * noise(rows, 3, 2) + 1, "target": noise(rows, 3, 2)} for rows in (4, 2, 5, 3)]
NORM = "BatchNormalization<training_mode = 1, momentum = 0.75>"


def model(nodes=f"y, m, v = {NORM}(x, gain, shift, mean, variance)", opset=21, functions="", **tensors):
    return parse(
        f"g (float[N,3,2] x) => (float[N,3,2] y) {{ {nodes} }} {functions}", opset, **TENSORS | tensors
    )


def trainer(proto=None, **options):
    return stolon.Trainer(proto or model(), "mse", threads=1, **options)


def moved(inputs, mean=TENSORS["mean"], variance=TENSORS["variance"]):
    """As PyTorch moves them, by the unbiased variance."""
    for x in inputs:
        mean, variance = 0.75 * mean + x.mean((0, 2)) / 4, 0.75 * variance + x.var((0, 2), ddof=1) / 4
    return [mean, variance]


def exported(run, tmp_path, *names):
    run.export(tmp_path / "tuned.onnx")
    tensors = {x.name: x for x in onnx.load(tmp_path / "tuned.onnx").graph.initializer}
    return [onnx.numpy_helper.to_array(tensors[name]) for name in names or ("mean", "variance")]


def in_a_function():
    proto = model(
        "y = local.norm(x, gain, shift, mean, variance)",
        functions=f"""<domain: "local", opset_import: ["" : 21]>
            norm (x, a, b, c, d) => (y) {{ y, m, v = {NORM}(x, a, b, c, d) }}""",
    )
    proto.opset_import.add(domain="local", version=1)
    return proto


FORMS = {
    "plain": model,
    "opset 12": lambda: model(
        "y, m, v, a, b = BatchNormalization<momentum = 0.75>(x, gain, shift, mean, variance)", 12
    ),
    "behind a cast": lambda: model(f"c = Cast<to = 1>(mean)  y, m, v = {NORM}(x, gain, shift, c, variance)"),
    "in a function": in_a_function,
    "after dropout": lambda: model(
        f"n, m, v = {NORM}(x, gain, shift, mean, variance)"
        "  on = Constant<value = bool {1}>()  y = Dropout(n, , on)"
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_step_moves_the_statistics_and_the_export_uses_them(tmp_path, form):
    run = trainer(FORMS[form](), accumulate=2)
    run.gradients(BATCHES[0])
    run.fit(BATCHES, progress=False)
    mean, variance = statistics = moved(batch["x"] for batch in BATCHES)
    assert_close(exported(run, tmp_path), statistics)
    onnx.checker.check_model(tmp_path / "tuned.onnx", full_check=True)
    x, weights = noise(1, 3, 2), run.weights()
    expected = ((x.mT - mean) / np.sqrt(variance + 1e-5) * weights["gain"] + weights["shift"]).mT
    assert_close(onnxruntime.InferenceSession(tmp_path / "tuned.onnx").run(None, {"x": x}), [expected])
    assert_close(stolon.load(tmp_path / "tuned.onnx").run({"x": x}).values(), [expected])


@pytest.mark.parametrize("options", [{"memory_limit": "1MiB"}, {"device": "opencl"}])
def test_under_a_limit_and_on_a_gpu(tmp_path, options, request):
    if "device" in options:
        request.getfixturevalue("opencl")
    (run := trainer(**options)).fit(BATCHES, progress=False)
    assert_close(exported(run, tmp_path), moved(batch["x"] for batch in BATCHES))


def test_a_model_of_half_floats(tmp_path):
    text = (
        f"g (float16[N,3,2] x) => (float16[N,3,2] y) {{ y, m, v = {NORM}(x, gain, shift, mean, variance) }}"
    )
    run = trainer(parse(text, **{name: np.float16(x) for name, x in TENSORS.items()}))
    run.step(BATCHES[0] | {"x": np.float16(BATCHES[0]["x"])})
    np.testing.assert_allclose(exported(run, tmp_path), moved([BATCHES[0]["x"]]), atol=5e-3)


def test_statistics_that_were_merged_with_weights_and_each_other_are_their_own(tmp_path):
    nodes = f"""a, m, v = {NORM}(x, ones, zeros, zeros, ones)  n = Neg(x)
        b, k, u = {NORM}(n, ones, zeros, zeros, ones)  y = Mul(a, b)"""
    fresh = np.zeros(3, np.float32), np.ones(3, np.float32)
    (run := trainer(model(nodes, zeros=fresh[0], ones=fresh[1]))).step(BATCHES[0])
    run.export(tmp_path / "tuned.onnx")
    first, _, second, _ = onnx.load(tmp_path / "tuned.onnx").graph.node
    assert run.weights().keys() == {*first.input[1:3], *second.input[1:3]}
    for node, x in ((first, BATCHES[0]["x"]), (second, -BATCHES[0]["x"])):
        assert_close(exported(run, tmp_path, *node.input[3:]), moved([x], *fresh))


def test_a_layer_that_is_called_twice_moves_its_statistics_twice(tmp_path):
    operands = "gain, shift, mean, variance"
    nodes = f"a, m, v = {NORM}(x, {operands})  n = Abs(x)  b, k, u = {NORM}(n, {operands})  y = Mul(a, b)"
    (run := trainer(model(nodes))).step(BATCHES[0])
    assert_close(exported(run, tmp_path), moved([BATCHES[0]["x"], abs(BATCHES[0]["x"])]))


def test_a_failed_step_leaves_the_statistics_and_a_checkpoint_keeps_them(tmp_path):
    first, second = trainer(), trainer()
    first.fit(BATCHES[:2], callbacks=[stolon.Checkpoint(tmp_path)], progress=False)
    second.fit(BATCHES, resume=tmp_path, progress=False)
    with pytest.raises(stolon.StolonError, match="the loss is nan"):
        second.step(BATCHES[0] | {"target": BATCHES[0]["target"] * np.nan})
    assert_close(exported(second, tmp_path), moved(batch["x"] for batch in BATCHES))


def test_a_norm_in_a_branch_is_refused():
    nodes = f"""y = If(c) <then_branch = t () => (u) {{ u, m, v = {NORM}(x, gain, shift, mean, variance) }},
        else_branch = e () => (w) {{ w = Neg(x) }}>"""
    with pytest.raises(stolon.ModelError, match="in training mode inside a branch"):
        trainer(model(nodes, c=True))


def test_a_dropout_whose_mode_is_fed_keeps_it(tmp_path):
    text = "g (float[N] x, bool on) => (float[N] y) { p = Mul(x, w)  y = Dropout(p, , on) }"
    trainer(proto := parse(text, w=noise(4))).export(tmp_path / "tuned.onnx")
    assert (tmp_path / "tuned.onnx").read_bytes() == proto.SerializeToString()


def press_ctrl_c(call, point):
    """At that one of the points where Python looks for signals. Returns how many it passed."""
    points = itertools.count()

    def on_event(frame, event, _):
        # A generator is also resumed to end it, and Python looks for no signal then.
        is_start = event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR
        if (is_start or event == "c_return") and next(points) == point:
            signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)

    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        sys.setprofile(on_event)
        call()
        sys.setprofile(None)
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGINT, usual)
    return next(points)


def state(run):
    snapshot = run._open().snapshot()
    arrays = [x.tobytes() for parts in snapshot.arrays.values() for x in parts.values()]
    return snapshot.steps, snapshot.updates, snapshot.pending, arrays


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("accumulate", [1, 2])
def test_ctrl_c_leaves_a_step_done_or_undone(accumulate):
    run, unbroken, batch = trainer(accumulate=accumulate), trainer(accumulate=accumulate), BATCHES[0]
    for _ in range(2):
        points = press_ctrl_c(lambda: run.step(batch), None)
    for point in random.Random(0).sample(2 * [*range(points)], 2 * points):
        press_ctrl_c(lambda: run.step(batch), point)
        while unbroken.steps < run.steps:
            unbroken.step(batch)
        assert state(run) == state(unbroken), point
    assert 10 < run.steps < 2 * points


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_leaves_a_checkpoint_restored_or_not(tmp_path):
    (saved := trainer()).fit(BATCHES, callbacks=[stolon.Checkpoint(tmp_path)], progress=False)
    run, outcomes = trainer(), set()
    begin = lambda: run._open().begin(tmp_path)  # noqa: E731
    points = press_ctrl_c(begin, None)
    for point in random.Random(0).sample(range(points), 200):
        run.step(BATCHES[0])
        before = state(run)
        press_ctrl_c(begin, point)
        assert state(run) in (before, state(saved)), point
        outcomes.add(state(run) == before)
    assert False in outcomes


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_leaves_an_export_whole_and_no_drafts(tmp_path):
    run, path = trainer(), tmp_path / "tuned.onnx"
    points, whole = press_ctrl_c(lambda: run.export(path), None), path.read_bytes()
    for point in random.Random(0).sample(range(points), 150):
        press_ctrl_c(lambda: run.export(path), point)
        assert {x: x.read_bytes() for x in tmp_path.iterdir()} == {path: whole}, point

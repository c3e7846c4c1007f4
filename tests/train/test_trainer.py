import math
from dataclasses import dataclass

import numpy as np
import pytest

import stolon
from stolon.cache import Cache
from stolon.ir import ops
from stolon.train.optimizers import Optimizer
from tests.helpers.models import assert_close, parse
from tests.helpers.trainable_models import (
    BATCH,
    BATCHES,
    LABELS,
    LINEAR,
    RANDOM,
    TWO_LAYERS,
    B,
    W,
    X,
    assert_weights,
    noise,
)


def cross_entropy(y, labels):
    kept = labels != -100
    probabilities = np.exp(y) / np.exp(y).sum(-1, keepdims=True)
    chosen = (np.arange(y.shape[-1]) == labels[..., None]) * 1.0
    slope = (probabilities - chosen) * kept[..., None] / kept.sum()
    return -(np.log(probabilities) * chosen).sum() / kept.sum(), slope


def binary_cross_entropy(y, target):
    kept = target != -100
    losses, slope = np.logaddexp(0, y) - y * target, 1 / (1 + np.exp(-y)) - target
    return losses[kept].mean(), slope * kept / kept.sum()


def mse(y, target):
    return ((y - target) ** 2).mean(), 2 * (y - target) / y.size


def gradients_of(weights, batch, loss=cross_entropy):
    value, slope = loss(batch["x"].astype(float) @ weights["w"] + weights["b"], batch["target"])
    return value, {"w": batch["x"].T @ slope, "b": slope.sum(0)}


@pytest.mark.parametrize(
    ("loss", "target"),
    [
        (cross_entropy, LABELS),
        (binary_cross_entropy, np.where(noise(6, 3) > 1, -100, RANDOM.random((6, 3)))),
        (mse, noise(6, 3)),
    ],
)
def test_each_loss_and_its_gradients(loss, target):
    trainer, batch = stolon.Trainer(LINEAR, loss.__name__), {"x": X, "target": target}
    value, expected = gradients_of({"w": W, "b": B}, batch, loss)
    assert_weights(trainer.gradients(batch), expected)
    assert_weights(trainer.weights(), {"w": W, "b": B}, 0)
    assert trainer.step(batch) == pytest.approx(value, 1e-5)


def test_the_cross_entropies_are_right_at_zero_and_far_from_it():
    model = parse("g (float[N,3] x) => (float[N,3] y) { y = Add(x, b) }", b=np.zeros(3, np.float32))
    x = np.float32([[0, 500, -500]])
    binary = stolon.Trainer(model, "binary_cross_entropy")
    assert_weights(binary.gradients({"x": x, "target": [[1, 0, 1]]}), {"b": np.array([-0.5, 1, -1]) / 3})
    x[0, 0] = -np.inf  # a class that is masked
    assert stolon.Trainer(model).step({"x": x, "target": [2]}) == 1000


def test_an_output_may_be_the_loss_itself():
    model = parse("g (float[N,5] x) => (float y) { p = MatMul(x, w)  y = ReduceSum<keepdims=0>(p) }", w=W)
    assert_weights(stolon.Trainer(model, None).gradients({"x": X}), {"w": np.repeat(X.sum(0)[:, None], 3, 1)})


def sgd(w, g, state, step, lr=1e-3, momentum=0, dampening=0, weight_decay=0, nesterov=False, maximize=False):
    g = (-g if maximize else g) + weight_decay * w
    state["v"] = momentum * state["v"] + (1 - dampening) * g if step > 1 and momentum else g
    return w - lr * (g + momentum * state["v"] if nesterov else state["v"])


def adam(w, g, state, step, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, amsgrad=False):
    g = g + weight_decay * w
    state["m"] = betas[0] * state.get("m", 0) + (1 - betas[0]) * g
    state["v"] = betas[1] * state.get("v", 0) + (1 - betas[1]) * g * g
    state["top"] = np.maximum(state.get("top", 0), state["v"]) if amsgrad else state["v"]
    return w - lr * state["m"] / (1 - betas[0] ** step) / (
        np.sqrt(state["top"] / (1 - betas[1] ** step)) + eps
    )


def adamw(w, g, state, step, lr=1e-3, weight_decay=1e-2):
    return adam(w, g, state, step, lr) - lr * weight_decay * w


@dataclass(frozen=True)
class Adagrad(Optimizer):
    """All that a new optimizer takes, as CONTRIBUTING.md shows."""

    eps: float = 1e-10

    def update(self, w, g, state, scalar):
        state["sum"] += g * g
        return w - scalar(lambda updates, lr: lr) * g / (ops.sqrt(state["sum"]) + scalar(self.eps))


def adagrad(w, g, state, step, lr, eps):
    state["sum"] = state.get("sum", 0) + g * g
    return w - lr * g / (np.sqrt(state["sum"]) + eps)


@pytest.mark.parametrize(
    ("kind", "reference", "options"),
    [
        (stolon.SGD, sgd, {"lr": 0.1}),
        (
            stolon.SGD,
            sgd,
            {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1, "maximize": True},
        ),
        (stolon.SGD, sgd, {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
        (stolon.Adam, adam, {}),
        (
            stolon.Adam,
            adam,
            {"lr": 0.1, "betas": (0.5, 0.6), "eps": 0.01, "weight_decay": 0.1, "amsgrad": True},
        ),
        (stolon.AdamW, adamw, {"lr": 0.1}),
        (Adagrad, adagrad, {"lr": 0.1, "eps": 0.01}),
    ],
)
def test_each_optimizer_is_one_kernel_with_pytorchs_arithmetic(kind, reference, options, tmp_path):
    trainer = stolon.Trainer(LINEAR, optimizer=kind(**options))
    weights, states = {"w": W, "b": B}, {"w": {}, "b": {}}
    with stolon.profile(tmp_path / "trace.json") as trace:
        for step, batch in enumerate(BATCHES, 1):
            trainer.step(batch)
            _, slopes = gradients_of(weights, batch)
            weights = {x: reference(weights[x], slopes[x], states[x], step, **options) for x in weights}
    assert_weights(trainer.weights(), weights)
    kernels = [event["name"] for event in trace.events if event.get("cat") == "kernel"]
    assert len(kernels) == len(BATCHES) * (trainer.summary().kernels + 2)  # with the norm and the update


def test_a_new_optimizer_resumes_from_a_checkpoint_and_compiles_nothing_again(tmp_path):
    unbroken = stolon.Trainer(LINEAR, optimizer=Adagrad(0.1))
    unbroken.fit(BATCHES)
    entries = Cache().info().entries
    stolon.Trainer(LINEAR, optimizer=Adagrad(0.1)).fit(BATCHES[:3], callbacks=[stolon.Checkpoint(tmp_path)])
    (resumed := stolon.Trainer(LINEAR, optimizer=Adagrad(0.1))).fit(BATCHES, resume=tmp_path)
    assert_weights(resumed.weights(), unbroken.weights(), 0)
    stolon.Trainer(LINEAR, optimizer=Adagrad(0.2, eps=0.5)).step(BATCH)
    assert Cache().info().entries == entries


def test_a_schedule_clipping_and_accumulation_compile_nothing_more():
    rates = [0.5, 0.25, 0.125]
    trainer = stolon.Trainer(LINEAR, optimizer=stolon.SGD(rates.__getitem__), clip_norm=0.3, accumulate=3)
    weights, entries = {"w": W, "b": B}, Cache().info().entries
    for rate, group in zip(rates, (BATCHES[:3], BATCHES[3:6]), strict=False):
        parts = [gradients_of(weights, batch)[1] for batch in group]
        mean = {name: sum(part[name] for part in parts) / 3 for name in weights}
        norm = math.hypot(*map(np.linalg.norm, mean.values()))
        weights = {name: weights[name] - rate * min(1, 0.3 / norm) * mean[name] for name in weights}
    trainer.fit(BATCHES)
    assert_weights(trainer.weights(), weights)
    assert (trainer.gradient_norm, trainer.learning_rate) == (pytest.approx(norm, 1e-5), 0.25)
    assert norm > 0.3
    assert Cache().info().entries == entries


@pytest.mark.parametrize(
    ("trainable", "names"),
    [
        (["*"], {"first", "gamma", "beta", "second"}),
        (["/head/*"], {"second"}),
        ("s*", {"second"}),
        (["half", "*ta"], {"half", "beta"}),
    ],
)
def test_trainable_takes_globs_over_weights_and_nodes(trainable, names):
    assert stolon.Trainer(TWO_LAYERS, trainable=trainable).gradients(BATCH).keys() == names


def test_frozen_parts_cost_no_backward_work():
    whole, head = (stolon.Trainer(TWO_LAYERS, trainable=[glob]) for glob in ("*", "second"))
    assert head.summary().kernels < whole.summary().kernels
    assert_close([head.gradients(BATCH)["second"]], [whole.gradients(BATCH)["second"]])


def test_another_output_and_another_key_for_the_target():
    trainer = stolon.Trainer(TWO_LAYERS, "mse", output="other", target="h")
    assert "unused" in trainer.gradients({"x": X, "h": noise(6, 3)})


def test_tied_and_twin_weights():
    model = parse(
        "g (float[N,5] x) => (float[N,5] y) { h = MatMul(x, w)  t = Transpose(w)  p = MatMul(h, t)"
        "  q = Add(p, a)  y = Add(q, b) }",
        w=W,
        a=noise(5),
        b=noise(5),
    )
    found, ones = stolon.Trainer(model, None).gradients({"x": X}), np.ones((6, 5)) / 30
    assert_weights(found, {"w": X.T @ ones @ W + ones.T @ X @ W, "a": ones.sum(0), "b": ones.sum(0)})


def test_half_floats_are_trained_in_float32():
    model = parse("g (float16[N,2] x) => (float16[N,2] y) { y = Mul(x, w) }", w=np.ones(2, np.float16))
    trainer = stolon.Trainer(model, None, stolon.SGD(2e-4))
    trainer.fit(
        [{"x": np.ones((1, 2), np.float16)}] * 100
    )  # each step is less than half a unit in the last place
    assert_close(trainer.weights().values(), [np.float16([0.99, 0.99])], 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trainable": ["*", "nothing*"]}, "'nothing\\*' matches no weight"),
        ({"trainable": []}, "one or more globs"),
        ({"loss": "hinge"}, "loss must be one of"),
        ({"output": "z"}, "there is no output 'z'"),
        ({"target": "x"}, "another name"),
        ({"optimizer": "adam"}, "optimizer must be"),
        ({"accumulate": 0}, "accumulate must be"),
        ({"clip_norm": -1}, "clip_norm must be"),
    ],
)
def test_wrong_options_are_named(options, message):
    with pytest.raises(stolon.InputError, match=message):
        stolon.Trainer(LINEAR, **options)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (None, "'target' is missing"),
        (LABELS[:5], "one class for each row"),
        (LABELS + 0.5, "fractions"),
        (np.full(6, 3), "out of range for an axis of size 3"),
        (np.full(6, -1), "out of range for an axis of size 3"),
        (np.eye(6, 4), "the output's shape"),
    ],
)
def test_wrong_targets_are_named(target, message):
    with pytest.raises(stolon.InputError, match=message):
        stolon.Trainer(LINEAR).step({"x": X} if target is None else {"x": X, "target": target})


def test_labels_may_be_of_any_type_and_have_a_last_axis_of_one():
    trainer = stolon.Trainer(LINEAR)
    for labels in (LABELS.astype(np.int8), LABELS.astype(float)[:, None], LABELS.tolist()):
        assert_weights(trainer.gradients({"x": X, "target": labels}), trainer.gradients(BATCH), 0)


def test_what_is_not_finite_stops_training_before_the_weights_change():
    trainer, twin = stolon.Trainer(LINEAR), stolon.Trainer(LINEAR)
    twin.fit(BATCHES[:2])
    with pytest.raises(stolon.StolonError, match="step 3: the loss is nan"):
        trainer.fit([*BATCHES[:2], {"x": X * np.nan, "target": LABELS}, *BATCHES])
    assert_weights(trainer.weights(), twin.weights(), 0)
    assert trainer.step(BATCH) == twin.step(BATCH)

    root = parse("g (float[2] x) => (float[2] y) { p = Mul(x, w)  y = Sqrt(p) }", w=np.float32([0, 1]))
    with pytest.raises(stolon.StolonError, match="step 1: the gradient of 'w' is not finite"):
        stolon.Trainer(root, None).step({"x": [1, 1]})


def test_a_gradient_whose_square_overflows_is_still_clipped():
    model = parse("g (float[2] x) => (float[2] y) { y = Mul(x, w) }", w=np.zeros(2, np.float32))
    trainer = stolon.Trainer(model, None, stolon.SGD(1), clip_norm=5)
    trainer.step({"x": [3e25, 4e25]})
    assert_weights(trainer.weights(), {"w": np.array([-3, -4])})


def test_fit_is_the_steps_in_order_and_calls_back_after_each_sink(capsys):
    class Watcher(stolon.Callback):
        def on_end(self, trainer):
            calls.append("end")

    trainer, twin, calls = stolon.Trainer(LINEAR), stolon.Trainer(LINEAR), []
    record = lambda trainer, losses: calls.append((trainer.steps, losses))  # noqa: E731
    losses = trainer.fit(BATCHES, epochs=2, sink_size=5, callbacks=[record, Watcher()])
    assert losses == [twin.step(batch) for batch in 2 * BATCHES]
    assert calls == [(5, losses[:5]), (10, losses[5:10]), (14, losses[10:]), "end"]
    assert f"loss {losses[-1]:.4g}" in capsys.readouterr().err
    assert len(trainer.fit(BATCHES, callbacks=[lambda trainer, _: trainer.steps == 16])) == 2


@pytest.mark.parametrize(
    ("answer", "steps"),
    [(np.True_, 1), (np.array(True), 1), (np.array([True]), 1), (np.False_, 7), (np.int64(1), 7)],
)
def test_any_true_stops_training_and_a_count_does_not(answer, steps):
    assert len(stolon.Trainer(LINEAR).fit(BATCHES, callbacks=[lambda *_: answer], progress=False)) == steps


def test_errors_of_the_data_and_of_callbacks_reach_the_caller():
    def broken():
        yield BATCH
        raise KeyError("mine")

    trainer = stolon.Trainer(LINEAR)
    with pytest.raises(stolon.InputError, match="used up by the first"):
        trainer.fit(broken(), epochs=2)
    with pytest.raises(KeyError, match="mine"):
        trainer.fit(broken())
    with pytest.raises(ZeroDivisionError):
        trainer.fit(BATCHES, callbacks=[lambda *_: 1 / 0])
    assert trainer.steps == 2


def test_dropout_follows_the_seed_and_the_step():
    model = parse(
        "g (float[N] x) => (float[N] y) "
        "{ p = Mul(x, w)  q = Dropout(p, ratio, on)  y = Dropout(q, ratio, on) }",
        w=np.ones(400, np.float32),
        ratio=np.float32(0.5),
        on=np.array(True),
    )
    batch = {"x": np.ones(400, np.float32)}
    first, twin, other = (stolon.Trainer(model, None, seed=seed) for seed in (1, 1, 2))
    masks = [trainer.gradients(batch)["w"] != 0 for trainer in (first, twin, other)]
    first.step(batch)
    assert 60 < masks[0].sum() < 140
    assert (masks[0] == masks[1]).all()
    assert (masks[0] != masks[2]).any()
    assert (masks[0] != (first.gradients(batch)["w"] != 0)).any()


def test_a_memory_limit_holds_and_changes_no_bit():
    layers = " ".join(f"p{i} = MatMul(h{i}, w{i})  h{i + 1} = Tanh(p{i})" for i in range(12))
    weights = {f"w{i}": noise(64, 64) / 8 for i in range(12)}
    model = parse(f"g (float[N,64] h0) => (float[N,64] h12) {{ {layers} }}", **weights)
    batch, shapes = (
        {"h0": noise(2048, 64), "target": noise(2048, 64)},
        {"h0": (2048, 64), "target": (2048, 64)},
    )
    free = stolon.Trainer(model, "mse")
    losses, needs = free.fit([batch] * 3), free.summary(shapes)
    with pytest.raises(stolon.MemoryLimitError) as caught:
        stolon.Trainer(model, "mse", memory_limit=1000).step(batch)
    assert (
        caught.value.needed_bytes == needs.min_memory_bytes < needs.weight_bytes + needs.workspace_bytes // 2
    )
    tightest = stolon.Trainer(model, "mse", memory_limit=needs.min_memory_bytes)
    assert [tightest.step(batch) for _ in range(3)] == losses
    assert_weights(tightest.weights(), free.weights(), 0)
    assert tightest.memory_stats().peak_reserved <= needs.min_memory_bytes
    with pytest.raises(stolon.MemoryLimitError) as caught:  # a queued batch counts too
        stolon.Trainer(model, "mse", memory_limit=1000).fit([batch])
    assert stolon.Trainer(model, "mse", memory_limit=caught.value.needed_bytes).fit([batch] * 3) == losses


def test_a_closed_trainer_has_let_its_memory_go():
    with stolon.Trainer(LINEAR) as trainer:
        trainer.fit(BATCHES)
        weights = trainer.weights()
    assert trainer.memory_stats().reserved == 0
    assert np.isfinite(weights["w"]).all()
    with pytest.raises(stolon.StolonError, match="closed"):
        trainer.step(BATCH)


@pytest.mark.parametrize("device", ["cpu", "opencl"])
def test_a_large_table_trains_in_the_least_memory_that_is_named(device, request):
    """Its update, and not its backward pass, might need the most."""
    if device != "cpu":
        request.getfixturevalue(device)
    table = parse(
        "g (int64[N] x) => (float[N,4] y) { y = Gather(w, x) }", w=np.ones((1 << 20, 4), np.float32)
    )
    batch = {"x": np.array([1]), "target": np.array([0])}

    def limited_to(nbytes):
        return stolon.Trainer(table, optimizer=stolon.SGD(0.1), device=device, threads=1, memory_limit=nbytes)

    least = limited_to(1).summary({"x": (1,), "target": (1,)}).min_memory_bytes
    assert limited_to(least).step(batch) == pytest.approx(math.log(4))
    with pytest.raises(stolon.MemoryLimitError) as refusal:
        limited_to(1).fit([batch], progress=False)
    assert len(limited_to(refusal.value.needed_bytes).fit([batch] * 6, progress=False)) == 6


@pytest.mark.parametrize("ports", ["(float[n, 2] x) => (y)", "(float[] x) => (float[] y)"])
def test_ranks_that_the_model_does_not_declare_are_learnt_from_the_first_batch(ports):
    model = parse(f"g {ports} {{ y = Mul(x, w) }}", w=np.float32([1, 2]))
    with stolon.Trainer(model, loss="mse", trainable=["w"]) as trainer:
        found = trainer.gradients({"x": np.float32([[1, 3]]), "target": np.float32([[0, 0]])})
    assert found["w"].tolist() == [1, 18]

"""`predict`, `evaluate`, `validation=`, and parameter groups."""

import numpy as np
import pytest

import stolon
from tests.helpers.models import assert_close, parse, run_onnxruntime
from tests.helpers.trainable_models import BATCH, BATCHES, LINEAR, TWO_LAYERS, B, W, X, assert_weights, noise

IN_TRAINING_MODE = parse(
    """g (float[N,5] x) => (float[N,3] y) {
        h = MatMul(x, w)
        n, m, v = BatchNormalization <training_mode = 1> (h, gamma, beta, mean, variance)
        y = Dropout(n, ratio, training) }""",
    w=W,
    **{name: noise(3) for name in ("gamma", "beta", "mean")},
    variance=np.ones(3, np.float32),
    ratio=np.float32(0.5),
    training=np.array(True),
)


def test_predictions_follow_the_weights_and_statistics_in_inference_mode(tmp_path, device):
    with stolon.Trainer(IN_TRAINING_MODE, optimizer=stolon.SGD(0.1), device=device) as trainer:
        for _ in range(2):
            trainer.fit(BATCHES, progress=False)
            trainer.export(tmp_path / "tuned.onnx")
            with stolon.load(tmp_path / "tuned.onnx") as model:
                assert_close(trainer.predict({"x": X}).values(), model.run({"x": X}).values())


def test_predict_takes_names_and_changes_nothing():
    trainer = stolon.Trainer(TWO_LAYERS)
    assert_close(trainer.predict({"x": X}).values(), run_onnxruntime(TWO_LAYERS, {"x": X}))
    assert list(trainer.predict({"x": X}, ["other"])) == ["other"]
    assert trainer.steps == 0
    with pytest.raises(stolon.InputError, match="no input 'target'"):
        trainer.predict(BATCH)


def test_evaluate_gives_what_one_joined_batch_would():
    batches = [BATCH, *BATCHES, {"x": X, "target": [-100] * 6}]
    x, target = (np.concatenate([batch[name] for batch in batches]) for name in ("x", "target"))
    logits = (x @ W + B)[target >= 0]
    picked = logits[np.arange(len(logits)), target[target >= 0]]
    scores = {
        "loss": np.mean(np.logaddexp.reduce(logits, 1) - picked),
        "accuracy": np.mean(picked == logits.max(1)),
    }
    assert stolon.Trainer(LINEAR).evaluate(iter(batches)) == pytest.approx(scores, 1e-5)
    squares = stolon.Trainer(LINEAR, lambda outputs, _: np.mean(outputs["y"] ** 2))
    assert squares.evaluate(batches) == pytest.approx({"loss": np.mean((x @ W + B) ** 2)}, 1e-5)


def test_only_a_classifier_has_an_accuracy():
    batch = {"x": X, "target": noise(6, 3) > 0}
    assert list(stolon.Trainer(LINEAR, "mse").evaluate([batch])) == ["loss"]
    accuracy = stolon.Trainer(LINEAR, "binary_cross_entropy").evaluate([batch])["accuracy"]
    assert accuracy == np.mean((X @ W + B > 0) == batch["target"])
    with pytest.raises(stolon.InputError, match="nothing to evaluate"):
        stolon.Trainer(LINEAR).evaluate([])


class Scores(list):
    def on_validation(self, trainer, scores):
        self.append((trainer.steps, scores, trainer.evaluate([BATCH])))
        return len(self) == 3


@pytest.mark.parametrize("memory_limit", [None, "1MiB"])
def test_validation_comes_after_each_epoch_and_may_end_the_fit(memory_limit, capfd):
    trainer, scores = stolon.Trainer(LINEAR, memory_limit=memory_limit), Scores()
    losses = trainer.fit(BATCHES, 5, validation=[BATCH], callbacks=[scores])
    assert [steps for steps, *_ in scores] == [7, 14, 21]
    assert all(given == own for _, given, own in scores)
    assert f"validation loss {scores[-1][1]['loss']:.4g}" in capfd.readouterr().err
    assert losses == stolon.Trainer(LINEAR).fit(BATCHES, 3, progress=False)


def test_a_resumed_run_validates_only_the_epochs_that_are_left(tmp_path):
    first = stolon.Trainer(LINEAR)
    first.fit(BATCHES, 3, callbacks=[stolon.Checkpoint(tmp_path), lambda trainer, _: trainer.steps == 9])
    stolon.Trainer(LINEAR).fit(
        BATCHES, 3, validation=[BATCH], resume=tmp_path, callbacks=[scores := Scores()]
    )
    assert [steps for steps, *_ in scores] == [14, 21]
    with pytest.raises(stolon.InputError, match="validation batches that can be read again"):
        first.fit(BATCHES, 2, validation=iter([BATCH]))


def test_each_group_moves_as_under_an_optimizer_of_its_own(device, tmp_path):
    own = {"lr": lambda updates: 0.3 / (1 + updates), "momentum": 0.9, "weight_decay": 0}
    optimizer = stolon.SGD(0.1, weight_decay=0.5, groups=[{"params": ["b*"], **own}])
    trainer, weights, velocity = (
        stolon.Trainer(LINEAR, optimizer=optimizer, device=device),
        {"w": W, "b": B},
        0,
    )
    for updates, batch in enumerate(BATCHES[:3]):
        slopes = trainer.gradients(batch)
        velocity = 0.9 * velocity + slopes["b"]
        weights = {
            "w": weights["w"] * 0.95 - 0.1 * slopes["w"],
            "b": weights["b"] - own["lr"](updates) * velocity,
        }
        trainer.step(batch)
        assert_weights(trainer.weights(), weights)


@pytest.mark.parametrize(
    ("groups", "cause"),
    [
        ([{"params": ["*.bias"]}], r"'\*.bias' matches no weight that is trained. Those are 'b', 'w'"),
        ([{"params": "b"}, {"params": "*"}], "'b' is in group 1 and in group 2"),
        ([{"params": "b", "momentum": 0.9}], "the option 'momentum'"),
        ([{"params": "b", "lr": -1}], "lr must be"),
        ([{"lr": 1}], "params is a list"),
        ({"params": "b"}, "a list of dicts"),
    ],
)
def test_bad_groups_are_refused(groups, cause):
    with pytest.raises(stolon.InputError, match=cause):
        stolon.Trainer(LINEAR, optimizer=stolon.AdamW(groups=groups))

import numpy as np
import pytest

import stolon
from tests.helpers.models import parse
from tests.helpers.trainable_models import LABELS, LINEAR, B, W, X, assert_weights, noise

SOFT = np.random.default_rng(0).dirichlet(np.ones(3), 6)


def expected(logits, target, weight=None, label_smoothing=0):
    """PyTorch's formula. Returns the loss and its slope at the logits."""
    classes = logits.shape[-1]
    weight = np.ones(classes) if weight is None else np.array(weight)
    chosen = target if target.ndim == logits.ndim else (target[..., None] == np.arange(classes)) * 1.0
    shares = (
        chosen * (1 - label_smoothing) + label_smoothing / classes * chosen.sum(-1, keepdims=True)
    ) * weight
    count = chosen[..., 0].size if target.ndim == logits.ndim else (chosen * weight).sum()
    logs = logits - np.logaddexp.reduce(logits, -1, keepdims=True)
    return -(shares * logs).sum() / count, (np.exp(logs) * shares.sum(-1, keepdims=True) - shares) / count


@pytest.mark.parametrize(
    "options",
    [
        {"weight": [1, 3, 0.5]},
        {"label_smoothing": 0.1},
        {"weight": np.float32([2, 0, 1]), "label_smoothing": 0.3},
    ],
)
def test_weights_smoothing_and_soft_targets(options):
    trainer, logits = stolon.Trainer(LINEAR, stolon.CrossEntropy(**options)), X.astype(float) @ W + B
    for target in (LABELS, SOFT):
        loss, slope = expected(logits, target, **options)
        assert_weights(trainer.gradients({"x": X, "target": target}), {"w": X.T @ slope, "b": slope.sum(0)})
        assert trainer.evaluate([{"x": X, "target": target}])["loss"] == pytest.approx(loss, 1e-5)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"weight": [1, 2]}, "a number for each class"),
        ({"weight": 2}, "a number for each class"),
        ({"weight": [1, -1, 1]}, "from 0 up"),
        ({"label_smoothing": 1.5}, "from 0 to 1"),
    ],
)
def test_bad_options_are_refused(options, cause):
    with pytest.raises(stolon.InputError, match=cause):
        stolon.Trainer(LINEAR, stolon.CrossEntropy(**options))


WORDS, WIDTH = 8200, 8
TABLE, BIAS = noise(WORDS, WIDTH), noise(WORDS)
TIED = parse(
    f"""g (int64[N,T] ids) => (float[N,T,{WORDS}] logits) {{
        h = Gather(table, ids)  turned = Transpose(table)  p = MatMul(h, turned)  logits = Add(p, bias) }}""",
    table=TABLE,
    bias=BIAS,
)


def test_a_large_tied_head_gives_the_same_in_parts(device):
    options, random = {"label_smoothing": 0.1, "weight": np.arange(WORDS) % 3 + 1}, np.random.default_rng(0)
    trainer = stolon.Trainer(TIED, stolon.CrossEntropy(**options), device=device)
    for shape in [(3, 7), (1, 2)]:
        ids = random.integers(0, WORDS, shape)
        logits = TABLE[ids].astype(float) @ TABLE.T + BIAS
        target = np.where(random.random(shape) < 0.5, logits.argmax(-1), random.integers(0, WORDS, shape))
        target[0, 0] = -100
        loss, slope = expected(logits, target, **options)
        by_table = np.einsum("ntv,ntw->vw", slope, TABLE[ids])
        np.add.at(by_table, ids, slope @ TABLE)
        batch, accuracy = {"ids": ids, "target": target}, (logits.argmax(-1) == target).sum() / (ids.size - 1)
        assert_weights(trainer.gradients(batch), {"table": by_table, "bias": slope.sum((0, 1))})
        assert trainer.evaluate([batch]) == pytest.approx({"loss": loss, "accuracy": accuracy}, 1e-5)


@pytest.mark.parametrize("options", [{}, {"trainable": "bias"}, {"lora": stolon.LoRA(rank=2)}])
def test_a_large_head_never_holds_all_its_logits(options):
    summary = stolon.Trainer(TIED, **options).summary({"ids": (8, 128), "target": (8, 128)})
    assert summary.workspace_bytes < 8 * 128 * WORDS * 4 / 2

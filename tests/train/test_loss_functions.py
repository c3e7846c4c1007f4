"""Losses that are NumPy functions. NumPy itself, in float64, is the oracle of their values and slopes."""

import inspect
import math

import numpy as np
import pytest

import stolon
from stolon.train.losses.tracing import FUNCTIONS
from tests.helpers.manual import ROOT
from tests.helpers.models import parse
from tests.helpers.trainable_models import LINEAR, TWO_LAYERS, B, W, assert_weights, noise

SHIFT = noise(4, 3)
SEQUENCES = parse("g (float[N,T,4,3] x) => (float[N,T,4,3] y) { y = Add(x, shift) }", shift=SHIFT)


def log_softmax(x):
    x = x - x.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def distillation(outputs, batch):
    student, teacher = (log_softmax(x / 2) for x in (outputs["y"], batch["teacher"]))
    return 4 * np.sum(np.exp(teacher) * (teacher - student)) / student.shape[0]


def contrastive(outputs, batch):
    a, b = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (outputs["y"], batch["teacher"]))
    scores = a @ b.T / 0.5
    return -(np.diagonal(log_softmax(scores)).mean() + np.trace(log_softmax(scores.T)) / a.shape[0]) / 2


def focal(outputs, batch):
    picked = np.take_along_axis(log_softmax(outputs["y"]), batch["labels"][:, None], 1)
    return np.mean(-((1 - np.exp(picked)) ** 2) * picked)


def next_token(outputs, batch):
    logits, labels = outputs["y"][:, :-1, 0], batch["ids"][:, 1:]
    flat, labels = log_softmax(logits).reshape(-1, logits.shape[-1]), labels.reshape(-1)
    picked = np.take_along_axis(flat, np.maximum(labels, 0)[:, None], axis=-1)[:, 0]
    return -np.mean(picked, where=labels >= 0)


def slopes_of(function, weights):
    """By central differences."""
    found = {name: np.zeros(x.shape) for name, x in weights.items()}
    for name, slope in found.items():
        for index in np.ndindex(slope.shape):
            step = np.zeros(slope.shape)
            step[index] = 1e-6
            ends = [function(**weights | {name: weights[name] + sign * step}) for sign in (1, -1)]
            slope[index] = (ends[0] - ends[1]) / 2e-6
    return found


def wide(batch):
    return {name: x.astype(float) if x.dtype.kind == "f" else x for name, x in batch.items()}


def assert_follows_numpy(trainer, loss, batch, forward, weights):
    def value(**given):
        return loss({"y": forward(wide(batch)["x"], **given)}, wide(batch))

    assert trainer.evaluate([batch]) == {"loss": pytest.approx(value(**wide(weights)), rel=2e-5, abs=1e-5)}
    assert_weights(trainer.gradients(batch), slopes_of(value, wide(weights)), 1e-4)


@pytest.mark.parametrize("loss", [distillation, contrastive, focal])
def test_a_function_is_traced_once_and_holds_for_every_batch_size(loss):
    calls = []
    trainer = stolon.Trainer(LINEAR, lambda *arguments: calls.append(1) or loss(*arguments))
    for rows in (1, 6, 3):
        batch = {
            "x": noise(rows, 5),
            "teacher": noise(rows, 3),
            "labels": np.arange(rows, dtype=np.uint8) % 3,
        }
        assert_follows_numpy(trainer, loss, batch, lambda x, w, b: x @ w + b, {"w": W, "b": B})
    assert calls == [1]


def test_a_shifted_language_model_loss(device):
    trainer = stolon.Trainer(SEQUENCES, next_token, device=device, memory_limit="8MiB")
    for shape in [(2, 5), (1, 2), (3, 4)]:
        batch = {"x": noise(*shape, 4, 3), "ids": np.arange(math.prod(shape)).reshape(shape) % 4 - 1}
        assert_follows_numpy(trainer, next_token, batch, lambda x, shift: x + shift, {"shift": SHIFT})


def in_place(y, _):
    total = alias = y * 2
    total += y
    scalar = other = y.sum()
    scalar += 1
    return alias * other + scalar


def into_other_arrays(y, numbers):
    wide, flags, picked = np.zeros_like(y), np.zeros_like(y), y[0, 0, numbers]
    np.exp(y[..., :1], out=wide)
    np.greater(y, 0, out=flags)
    picked *= 2
    return wide * (flags + flags) + picked.sum()


UNARY = (
    "exp expm1 exp2 sin cos tan sinh cosh tanh arctan arcsinh abs fabs square negative positive sign floor"
)
POSITIVE = "log log1p log2 log10 sqrt reciprocal arcsin arccos arctanh ceil rint"
BINARY = "add subtract multiply divide maximum minimum logaddexp hypot floor_divide remainder"
TESTS = "equal not_equal less less_equal greater greater_equal"
LOGICAL = "logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor add multiply"
REDUCTIONS = "sum prod mean max min amax amin var std cumsum cumprod argmax argmin count_nonzero average"

# Each takes floats [N, T, 4, 3], and whole numbers [N, T] below 3.
FORMULAS = [
    lambda y, _: sum(getattr(np, name)(y / 4) for name in UNARY.split()),
    lambda y, _: sum(getattr(np, name)(np.abs(np.tanh(y)) / 2 + 0.1) for name in POSITIVE.split()),
    lambda y, _: sum(getattr(np, name)(y, y[..., ::-1] ** 2 + 1) for name in BINARY.split()),
    lambda y, n: y[..., 0, 0] * sum(i * getattr(np, x)(n, 1) for i, x in enumerate(TESTS.split())),
    lambda y, _: y * sum(i * getattr(np, x)(y > 0, y < 1) for i, x in enumerate(LOGICAL.split())),
    lambda y, _: sum(getattr(np, x)(y, axis=-2).sum() + getattr(np, x)(y).sum() for x in REDUCTIONS.split()),
    lambda y, _: y * ~np.isnan(y) * np.isfinite(y) * np.logical_not(np.isinf(y)) + np.arccosh(2 + y * y),
    lambda y, _: np.nan_to_num(y) + np.float_power(2, y) + np.round(y, 1) + y.clip(-0.5, 1) + y.clip(max=0),
    lambda y, n: (
        y[..., 0, 0] * ((n - 1) // 2 + (n - 2) % 3 + n / 2 + n**2 + n.astype(bool) + n.any() + n.all(0))
    ),
    lambda y, _: y.var(1, ddof=-1) + y.sum((0, 2), keepdims=True).mean() + y.max(1, where=y < 0, initial=-9),
    lambda y, _: np.average(y, -1, [1, 2, 3]) + np.average(y, -1, y * y) + np.logaddexp.reduce(y, -1),
    lambda y, _: sum(np.linalg.norm(y, ord, -1) for ord in (None, 0, 1, 3, np.inf)) + np.linalg.norm(y),
    lambda y, _: np.linalg.vector_norm(y, axis=(1, 2)) + np.vecdot(y, y)[..., 0].sum() / y.size,
    lambda y, _: np.einsum("ntij,ntkj->nik", y, y) + (y @ y.mT).sum(1) + np.inner(y[0, 0], y[0, 0]),
    lambda y, _: np.dot(y, np.ones((3, 2))).sum() + np.tensordot(y, y[0, 0]) + np.outer(y[0], [1, 2]).std(),
    lambda y, _: (
        y[::2, -3:, 1:, ::-2].sum() + y[-1, :5, None, ..., 0].prod() + y[:, 7:].sum() + y[1::-1].min()
    ),
    lambda y, n: y[:, 0, n[:, :1], n].sum() + y[0, :, :, [0, 2]][1].sum() + y[..., [[0], [3]], [1, 2]].std(),
    lambda y, n: np.take(y, n, axis=3).mean(-1).max() + np.asarray([1.0, 5, 9], like=n)[n].sum() * y.mean(),
    lambda y, _: y.reshape(y.shape[0] * y.shape[1], -1)[0] + y.ravel()[:12].sum() + y.flatten().copy()[-1],
    lambda y, _: y.T.swapaxes(0, 2)[0, 1].sum() + np.moveaxis(y, 0, -1).transpose(2, 1, 0, 3)[2, 0].sum(),
    lambda y, _: (
        np.expand_dims(y, (0, -1)).squeeze(0)[..., 0] + np.matrix_transpose(y)[..., :1, :].squeeze(2).mean()
    ),
    lambda y, _: np.broadcast_to(y[:1], y.shape) * np.flip(y, (0, 2)) * np.roll(y, 2, 1) * np.roll(y, -1),
    lambda y, _: np.concatenate([y, np.repeat(y, 2, 1)], 1)[:, -2] + np.stack([y.min(), np.diff(y).std()])[1],
    lambda y, _: np.split(y, 2, 2)[1] * np.split(y, [1, -1], 2)[1] + np.array([y.max(), 2], like=y).prod(),
    lambda y, _: (
        np.triu(y, 1)
        - np.tril(y)
        + np.diag(y[0, 0, 0]).sum(0)
        + np.diag(y[0, 0])
        + y.diagonal(-1, 2, 3)[..., None, :]
    ),
    lambda y, _: np.ones_like(y) + np.zeros_like(y) + np.full_like(y, 2) * y + np.full(y.shape, 3.0, like=y),
    lambda y, _: y[np.arange(y.shape[0], like=y), 0] * np.eye(y.shape[0], 3, like=y)[:, None],
    lambda y, _: (
        (np.ones(y.shape, like=y) + np.zeros(y.shape[-1:], like=y)) * y[: (y.shape[0] + 1) // 2].sum()
    ),
    lambda y, _: sum(row * len(y.T) for row in y[0, 0]) * np.ndim(y) * np.shape(y)[1] / np.size(y, 0),
    lambda y, n: np.where(n[..., None, None], y, 1) * (n[..., None, None] == np.arange(3)),
    lambda y, _: np.linalg.trace(y) / np.size(y, axis=0) + np.linalg.diagonal(y, offset=1).sum(-1),
    lambda y, _: np.concatenate([y.reshape(-1, order="C"), np.split(y, np.int64(3), 3)[1]], axis=None),
    in_place,
    into_other_arrays,
]


@pytest.mark.parametrize("formula", FORMULAS, ids=range(len(FORMULAS)))
def test_numpys_functions_keep_their_meaning(formula):
    def loss(outputs, batch):
        result = formula(outputs["y"], batch["numbers"])
        return np.mean(result * np.cos(np.cumsum(np.ones_like(result, dtype=float))).reshape(result.shape))

    trainer, random = stolon.Trainer(SEQUENCES, loss), np.random.default_rng(0)
    for shape in [(3, 6), (1, 2)]:
        batch = {
            "x": random.standard_normal((*shape, 4, 3), np.float32),
            "numbers": random.integers(0, 3, shape),
        }
        assert_follows_numpy(trainer, loss, batch, lambda x, shift: x + shift, {"shift": SHIFT})


def test_the_docs_list_every_function():
    page = (ROOT / "docs/losses.md").read_text()
    assert [x for x in FUNCTIONS if f"`{x}`" not in page and x not in ("getitem", "size_of")] == []


def branches(outputs, batch):
    return outputs["y"].sum() or 1


def assigns(outputs, batch):
    outputs["y"][0] = 1


def changes_an_alias(outputs, batch):
    alias = outputs["y"].astype(np.float32, copy=False)
    alias *= 2


def changes_a_view(outputs, batch):
    (row,) = [outputs["y"][0]]
    row += 1


@pytest.mark.parametrize(
    ("loss", "advice"),
    [
        (branches, "np.where"),
        (assigns, "assigned to. Use np.where"),
        (changes_an_alias, "shares its memory"),
        (lambda outputs, _: np.roll(outputs["y"], (1, 1), (0, 1)), "with these arguments"),
        (changes_a_view, r"x = x \+ y"),
        (lambda outputs, _: np.arange(outputs["y"].shape[0]), "np.diagonal"),
        (lambda outputs, _: np.eye(outputs["y"].shape[0]), "like=x"),
        (lambda outputs, _: np.zeros(outputs["y"].shape), "np.ones_like"),
        (lambda outputs, _: len(outputs["y"]), r"x.shape\[0\]"),
        (lambda outputs, _: math.log(outputs["y"].sum()), "np.log"),
        (lambda outputs, _: outputs["y"].sum().item(), "no number yet"),
        (lambda outputs, _: np.array([outputs["y"]]), "with np.stack"),
        (lambda outputs, batch: np.ones(3)[batch["labels"]], "like=labels"),
        (lambda outputs, _: outputs["y"][outputs["y"] > 0], "where=mask"),
        (lambda outputs, _: np.median(outputs["y"]), "median cannot be traced"),
        (lambda outputs, _: np.sum(outputs["y"], initial=1), "initial"),
        (lambda outputs, _: outputs["y"].sum(dim=1), "dim"),
        (lambda outputs, _: outputs["y"].softmax(), "no attribute 'softmax'"),
        (lambda outputs, _: outputs["y"] + np.ones(4), "3 and 4 do not broadcast"),
        (lambda outputs, _: outputs["logits"], r"no output 'logits', but only \['y'\]"),
        (lambda outputs, batch: batch["teacher"], "no array 'teacher'"),
    ],
)
def test_what_cannot_be_traced_is_named_with_its_line_and_a_way_out(loss, advice):
    lines, first = inspect.getsourcelines(loss)
    numbers = "|".join(map(str, range(first, first + len(lines))))
    with pytest.raises(stolon.InputError, match=rf"test_loss_functions.py, line ({numbers}): .*{advice}"):
        stolon.Trainer(LINEAR, loss).step({"x": noise(2, 5), "labels": [0, 1]})


@pytest.mark.parametrize(
    "loss", [lambda outputs, _: outputs["y"], lambda _, batch: batch["x"].sum(), lambda *_: 1], ids=range(3)
)
def test_a_loss_is_one_number_that_depends_on_the_outputs(loss):
    with pytest.raises(stolon.InputError, match="must return"):
        stolon.Trainer(LINEAR, loss).step({"x": noise(2, 5)})


def test_sizes_that_only_a_batch_shows_are_checked_and_may_broadcast():
    def loss(outputs, batch):
        return np.mean(outputs["y"] * batch["teacher"])

    trainer, x = stolon.Trainer(LINEAR, loss), noise(4, 5)
    for shape in [(4, 3), (1, 3), (4, 1), (3,)]:
        batch = {"x": x, "teacher": noise(*shape)}
        assert_follows_numpy(trainer, loss, batch, lambda x, w, b: x @ w + b, {"w": W, "b": B})
    with pytest.raises(stolon.InputError, match=r"test_loss_functions.py, line \d+.*broadcast"):
        trainer.step({"x": x, "teacher": noise(2, 3)})


def test_a_changed_constant_never_meets_stale_code():
    batch, total = {"x": np.zeros((1, 5), np.float32)}, float(B.sum())
    for factor in (1.0, 2.0, np.full(3, 3.0), np.full(3, 4.0)):
        trainer = stolon.Trainer(LINEAR, lambda outputs, _, factor=factor: np.sum(outputs["y"] * factor))
        assert trainer.step(batch) == pytest.approx(total * np.mean(factor))


def test_the_weights_of_an_output_that_the_loss_leaves_out_do_not_decay():
    trainer = stolon.Trainer(TWO_LAYERS, lambda outputs, _: np.mean(outputs["y"] ** 2), stolon.AdamW(0.1))
    before = trainer.weights()
    trainer.fit([{"x": noise(4, 5)}] * 2, progress=False)
    assert [name for name, x in trainer.weights().items() if np.array_equal(x, before[name])] == ["unused"]
    assert trainer.summary({"x": (4, 5)}).weight_bytes > 0


def test_a_function_must_read_the_output_that_is_trained():
    trainer = stolon.Trainer(TWO_LAYERS, lambda outputs, _: outputs["other"].sum(), output="y")
    with pytest.raises(stolon.InputError, match=r"reads \['other'\], but the weights behind \['y'\]"):
        trainer.step({"x": noise(4, 5)})


def test_rows_are_counted_along_a_free_axis():
    model = parse("g (float[1] s, float[N,5] x) => (float[N,3] y) { p = MatMul(x, w) y = Mul(p, s) }", w=W)
    trainer, x = stolon.Trainer(model, lambda outputs, _: np.mean(outputs["y"] ** 2)), noise(6, 5)
    scores = trainer.evaluate([{"s": [1], "x": x[:1]}, {"s": [1], "x": x[1:]}])
    assert scores["loss"] == pytest.approx(np.mean((x @ W) ** 2), 1e-5)


def ratios(n):
    return n / (n + 2) + n.shape[0] / 7


@pytest.mark.parametrize("formula", [ratios, np.log, np.mean, np.std, np.linalg.norm])
def test_floats_made_of_integers_are_as_wide_as_the_weights(formula):
    def loss(outputs, batch):
        return np.sum(outputs["y"] * formula(batch["n"]))

    model = parse("g (double[N] x) => (double[N] y) { y = Mul(x, w) }", w=np.ones(1))
    batch = {"x": np.ones(3), "n": np.array([3, 7, 2**24 + 1])}
    with stolon.Trainer(model, loss, trainable="w") as trainer:
        assert trainer.step(batch) == pytest.approx(loss({"y": batch["x"]}, batch), rel=1e-13)

"""The work of a soak: models and trainers that meet new shapes in every round, with all results checked."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from itertools import count
from typing import Any, NamedTuple

import numpy as np

import stolon
from benchmarks.stress.mixed_runs import FOREVER, LOOKUP, TABLE, Stress, from_text
from stolon.core.dtypes import Array

Dice = np.random.Generator
Example = tuple[dict[str, Any], list[Array]]  # feeds, and the outputs that they must give
WEIGHTS = TABLE / 16
NIBBLES = (TABLE.T + 8).astype(np.uint8)  # the same weights, in four bits
LEARNING_RATE = 0.1


class Subject(NamedTuple):
    model: bytes
    example: Callable[[Dice], Example]


def subject(text: str, **weights: Any) -> Callable[[Callable[[Dice], Example]], Subject]:
    return lambda example: Subject(from_text(text, **weights).SerializeToString(), example)


def times(a: Array, b: Array) -> Any:
    """`a @ b` without BLAS, whose idle threads would spin on the cores that the models need."""
    return np.einsum("...ij,...jk->...ik", a, b)


def noise(dice: Dice, *most: int, last: tuple[int, ...] = ()) -> Array:
    """Its leading sizes are random too, from 1 to `most`."""
    return dice.standard_normal([*(dice.integers(size) + 1 for size in most), *last], np.float32)


@subject(
    """g (float[B,T,64] x, int64[B] i) => (float[B,T,64] y, float[B,64] rows) {
    q = MatMul(x, w)  k = Transpose<perm=[0,2,1]>(x)  scores = MatMul(q, k)  p = Softmax(scores)
    mixed = MatMul(p, x)  h = Relu(mixed)  y = MatMul(h, w)  rows = Gather(w, i) }""",
    w=WEIGHTS,
)
def attention(dice: Dice) -> Example:
    x = noise(dice, 24, 80, last=(64,)) / 4
    indices, weights = dice.integers(64, size=len(x)), np.exp(times(times(x, WEIGHTS), x.mT))
    mixed = times(weights / weights.sum(-1, keepdims=True), x)
    return {"x": x, "i": indices}, [times(np.maximum(mixed, 0), WEIGHTS), WEIGHTS[indices]]


@subject(
    """g (float[A,B] x, int64 n) => (float[K] y, int64[R] counted) {
    mask = Greater(x, half)  places = NonZero(mask)  pairs = Transpose(places)
    kept = GatherND(x, pairs)  y = Mul(kept, half)  counted = Range(zero, n, one) }""",
    half=np.float32(0.5),
    zero=np.int64(0),
    one=np.int64(1),
)
def sizes_from_data(dice: Dice) -> Example:
    x, n = noise(dice, 90, 90), dice.integers(5000)
    return {"x": x, "n": n}, [x[x > 0.5] / 2, np.arange(n)]


@subject(
    """g (float[A,B] x, int64 n) => (float[A,B] y, float[N,A,B] history) {
    first = Abs(x)
    y, history = Loop(n, "", first) <body = b (int64 turn, bool c, float[A,B] s) =>
        (bool d, float[A,B] t, float[A,B] seen) {
        d = Identity(c)  seen = Identity(s)  top = ReduceMax<keepdims=0>(s)  large = Greater(top, two)
        t = If(large) <then_branch = p () => (float[A,B] u) { u = Div(s, two) },
                       else_branch = q () => (float[A,B] v) { v = Neg(s) }> }> }""",
    two=np.float32(2),
)
def control_flow(dice: Dice) -> Example:
    states = [abs(x := noise(dice, 60, 60))]
    for _ in range(turns := int(dice.integers(1, 5))):
        states.append(states[-1] / 2 if states[-1].max() > 2 else -states[-1])
    return {"x": x, "n": turns}, [states[-1], np.stack(states[:-1])]


@subject("g (float[A,B,C] x, int64[K] axes) => (float[?,?,?] y) { a = Abs(x)  y = ReduceMax(a, axes) }")
def axes_as_inputs(dice: Dice) -> Example:
    x, axes = noise(dice, 20, 20, 20), np.sort(dice.choice(3, dice.integers(1, 3), replace=False))
    return {"x": x, "axes": axes}, [abs(x).max(tuple(axes), keepdims=True)]


@subject(
    """g (float[N,8] x) => (float[N,1] y) {
    sizes = Abs(x)
    y = ai.onnx.ml.TreeEnsembleRegressor <
        n_targets = 1, nodes_treeids = [0, 0, 0, 0, 0, 1, 1, 1], nodes_nodeids = [0, 1, 2, 3, 4, 0, 1, 2],
        nodes_modes = ["BRANCH_LEQ", "LEAF", "BRANCH_LEQ", "LEAF", "LEAF", "BRANCH_LEQ", "LEAF", "LEAF"],
        nodes_featureids = [5, 0, 2, 0, 0, 7, 0, 0], nodes_values = [0.5, 0.0, 1.0, 0.0, 0.0, 0.75, 0.0, 0.0],
        nodes_truenodeids = [1, 0, 3, 0, 0, 1, 0, 0], nodes_falsenodeids = [2, 0, 4, 0, 0, 2, 0, 0],
        target_treeids = [0, 0, 0, 1, 1], target_nodeids = [1, 3, 4, 1, 2], target_ids = [0, 0, 0, 0, 0],
        target_weights = [1.0, 2.0, 3.0, 10.0, 20.0]> (sizes) }"""
)
def trees(dice: Dice) -> Example:
    sizes = abs(x := noise(dice, 3000, last=(8,)))
    first = np.where(sizes[:, 5] <= 0.5, 1, np.where(sizes[:, 2] <= 1, 2, 3))
    return {"x": x}, [(first + np.where(sizes[:, 7] <= 0.75, 10, 20))[:, None].astype(np.float32)]


@subject(
    """g (float[B,T,64] x) => (float[B,T,64] y) {
    h = com.microsoft.MatMulNBits <K = 64, N = 64, block_size = 32> (x, nibbles, scales)  r = Relu(h)
    y = com.microsoft.MatMulNBits <K = 64, N = 64, block_size = 32> (r, nibbles, scales) }""",
    nibbles=(NIBBLES[:, ::2] | NIBBLES[:, 1::2] << 4).reshape(64, 2, 16),
    scales=np.full(128, 1 / 16, np.float32),
)
def packed_weights(dice: Dice) -> Example:
    x = noise(dice, 24, 80, last=(64,))
    return {"x": x}, [times(np.maximum(times(x, WEIGHTS), 0), WEIGHTS)]


SUBJECTS = (attention, sizes_from_data, control_flow, axes_as_inputs, trees, packed_weights)
STRIDED = from_text(
    "g (float[N] x, int64[1] step) => (float[K] y) { y = Slice(x, zero, end, zero, step) }",
    zero=np.array([0]),
    end=np.array([FOREVER]),
).SerializeToString()
LINEAR = from_text("g (float[B,T,64] x) => (float[B,T,64] y) { y = MatMul(x, w) }", w=WEIGHTS)


class Work:
    """Each of `settings` is options of `load`. A wrong result is an `AssertionError`."""

    def __init__(self, settings: list[Mapping[str, Any]], seed: int) -> None:
        self._settings, self._dice, self._rounds = settings, np.random.default_rng(seed), count()
        self._open = ExitStack()
        keep = self._open.enter_context
        self._models = [{x: keep(stolon.load(x.model, **each)) for x in SUBJECTS} for each in settings]
        self._local = [each for each in settings if "stages" not in each]
        self._runtimes = [keep(stolon.Runtime(**each)) for each in self._local]
        self._stresses = [Stress(runtime) for runtime in self._runtimes]
        self._trainers = [keep(_trainer(each)) for each in self._local]
        self._strided = keep(stolon.load(STRIDED, threads=1))
        self.results = 0

    def close(self) -> None:
        self._open.close()

    def do_a_round(self) -> None:
        number = next(self._rounds)
        for models in self._models:
            for kind, model in models.items():
                self._run_three_ways(model, kind)
            self._fail(models)
        for stress in self._stresses:
            tally = stress.run(24, threads=3, seed=int(self._dice.integers(2**32)))
            assert tally == {"right": 24}, tally
            self.results += 24
        for trainer in self._trainers:
            self._train(trainer)
        self._load_and_close(number)
        self._compile(number)

    def _run_three_ways(self, model: stolon.Model, kind: Subject) -> None:
        feeds, expected = zip(*(kind.example(self._dice) for _ in range(8)), strict=True)
        futures = [model.submit(each) for each in feeds[:2]]
        others = [*map(model.run, feeds[2:5]), *model.map(feeds[5:])]
        for outputs, wanted in zip([*(x.result() for x in futures), *others], expected, strict=True):
            self._check(outputs, wanted)

    def _fail(self, models: Mapping[Subject, stolon.Model]) -> None:
        feeds, _ = attention.example(self._dice)
        for wrong in ({"i": feeds["i"] + 64}, {"x": feeds["x"][..., 1:]}):
            must_raise(stolon.InputError, models[attention].run, feeds | wrong)
            must_raise(stolon.InputError, list, models[attention].map([feeds, feeds | wrong, feeds]))
        endless = {"x": noise(self._dice, 4, 4), "n": FOREVER}
        must_raise(stolon.Timeout, models[control_flow].run, endless, None, 0.002)
        models[control_flow].submit(endless).cancel()

    def _train(self, trainer: stolon.Trainer) -> None:
        inputs = [noise(self._dice, 8, 80, last=(64,)) for _ in range(3)]
        targets = [self._dice.standard_normal(x.shape, np.float32) for x in inputs]
        batches: list[dict[str, Any]] = [
            {"x": x, "target": target} for x, target in zip(inputs, targets, strict=True)
        ]
        weights, losses = trainer.weights()["w"], []
        for batch in batches:
            errors = (times(batch["x"], weights) - batch["target"]).reshape(-1, 64)
            losses.append(np.mean(errors**2))
            weights = weights - LEARNING_RATE * 2 / errors.size * times(batch["x"].reshape(-1, 64).T, errors)
        seen = np.array([trainer.step(batches[0]), *trainer.fit(batches[1:], progress=False)], np.float32)
        self._check({"losses": seen, **trainer.weights()}, [np.array(losses), weights])

    def _load_and_close(self, number: int) -> None:
        turn, setting = divmod(number, len(self._settings))
        kind, options = SUBJECTS[turn % len(SUBJECTS)], self._settings[setting]
        if options in self._local or turn % 5 == 0:  # stages take seconds to start
            with stolon.load(kind.model, **options) as model:
                self._run_three_ways(model, kind)
        if options in self._local:
            runtime = self._runtimes[self._local.index(options)]
            self._run_three_ways(runtime.load(kind.model, name="guest"), kind)
            runtime.unload("guest")
            with _trainer(options) as trainer:
                self._train(trainer)
        must_raise(stolon.ModelError, stolon.load, kind.model[: len(kind.model) // 2])

    def _compile(self, number: int) -> None:
        """A new variant, and at times a new model. Not on OpenCL, since PoCL keeps old kernels mapped."""
        x, step = noise(self._dice, 10_000), number + 1
        self._check(self._strided.run({"x": x, "step": np.array([step])}), [x[::step]])
        if number % 4 == 0:
            table, indices = self._dice.permutation(TABLE), self._dice.integers(64, size=9)
            with stolon.load(from_text(LOOKUP, table=table), threads=1) as model:
                self._check(model.run({"i": indices}), [times(table[indices], table)])

    def _check(self, outputs: Mapping[str, Array], expected: list[Array]) -> None:
        for (name, result), wanted in zip(outputs.items(), expected, strict=True):
            np.testing.assert_allclose(result, wanted, 1e-4, 1e-4, err_msg=name, strict=True)
        self.results += 1


def _trainer(options: Mapping[str, Any]) -> stolon.Trainer:
    return stolon.Trainer(LINEAR, "mse", stolon.SGD(lr=LEARNING_RATE), **options)


def must_raise(error: type[Exception], function: Callable[..., object], *arguments: object) -> None:
    with suppress(error):
        function(*arguments)
        raise AssertionError(f"{function} did not raise {error.__name__}")

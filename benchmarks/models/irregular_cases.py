"""Models whose work is not large matmuls: trees, pipelines, loops and selection. They stay in the zoo."""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from benchmarks.models.cases import Feeds, noise
from benchmarks.models.zoo import built
from stolon.core.dtypes import Array

FEATURES = 20


def table(rows: int, classes: int = 2) -> tuple[Array, Array]:
    random = np.random.default_rng(1)
    x = noise(random, rows, FEATURES)
    score = np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2] + x[:, 3:9].sum(1) / 3 + random.normal(0, 0.3, rows)
    return x, np.digitize(score, np.quantile(score, np.linspace(0, 1, classes + 1)[1:-1]))


def texts(count: int) -> Array:
    words = np.random.default_rng(1).zipf(1.3, (count, 30)) % 5000
    return np.array([" ".join(f"w{word}" for word in row) for row in words], dtype=object)


@cache
def fitted_forest() -> Any:
    from sklearn.ensemble import RandomForestClassifier

    return RandomForestClassifier(101, random_state=0).fit(*table(10_000))  # odd, so that no vote is tied


@cache
def fitted_booster(trees: int = 300) -> Any:
    import lightgbm

    return lightgbm.LGBMRegressor(n_estimators=trees, verbose=-1).fit(*table(10_000, 50))


def convert(estimator: Any, example: Array, target: Path, **options: object) -> None:
    from skl2onnx import to_onnx

    onnx.save(to_onnx(estimator, example, options={"zipmap": False, **options}), target)


def boosted(trees: int, target: Path) -> None:
    from onnxmltools import convert_lightgbm
    from onnxmltools.convert.common.data_types import FloatTensorType

    types = [("X", FloatTensorType([None, FEATURES]))]
    onnx.save(convert_lightgbm(fitted_booster(trees), initial_types=types), target)


def logistic(target: Path) -> None:
    from sklearn import linear_model, pipeline, preprocessing

    steps = pipeline.make_pipeline(preprocessing.StandardScaler(), linear_model.LogisticRegression())
    convert(steps.fit(*table(2000, 5)), table(1)[0], target)


def tfidf(target: Path) -> None:
    from sklearn import feature_extraction, linear_model, pipeline

    steps = pipeline.make_pipeline(
        feature_extraction.text.TfidfVectorizer(), linear_model.LogisticRegression()
    )
    convert(steps.fit(texts(2000), table(2000)[1]), texts(1), target, tfidfvectorizer__locale="C.UTF-8")


def written(text: str, target: Path, **weights: Array) -> None:
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 17]>\n{text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
    onnx.save(model, target)


# A detector's last steps: the best 1,000 of its boxes, less those that overlap a better one.
SUPPRESS = """g (float[1,N,4] boxes, float[1,N] scores) => (float[K,4] kept)
    <int64[1] k = {1000}, int64[1] most = {300}, float[1] overlap = {0.5}, float[1] least = {0.1},
     int64 zero = {0}, int64 two = {2}, int64[1] one = {1}> {
    s = Sigmoid(scores)  top, at = TopK(s, k)  row = Gather(at, zero)  best = Gather<axis=1>(boxes, row)
    classes = Unsqueeze(top, one)
    chosen = NonMaxSuppression<center_point_box=1>(best, classes, most, overlap, least)
    which = Gather<axis=1>(chosen, two)  all = Gather(best, zero)  kept = Gather(all, which) }"""

# A greedy decoder: each turn picks a token and branches on it.
DECODE = """g (int64 turns, float[1,128] start) => (int64[T,1] tokens)
    <bool go = {1}, int64[1] half = {128}> {
    last, tokens = Loop(turns, go, start) <body =
        step (int64 i, bool c, float[1,128] h) => (bool d, float[1,128] next, int64[1] token) {
            logits = MatMul(h, out)  token = ArgMax<axis=1, keepdims=0>(logits)
            e = Gather(embedding, token)  low = Less(token, half)
            next = If(low) <
                then_branch = a () => (float[1,128] p) { m = MatMul(h, mix)  s = Add(m, e)  p = Tanh(s) },
                else_branch = b () => (float[1,128] q) { r = Sub(e, h)  q = Tanh(r) }>
            d = Identity(c) }> }"""

APPEND = """g (int64 turns, float[1,128] start) => (float[T,128] y) <bool go = {1}> {
    none = SequenceEmpty()
    last, all = Loop(turns, go, start, none) <body =
        step (int64 i, bool c, float[1,128] h, seq(float[1,128]) s)
          => (bool d, float[1,128] n, seq(float[1,128]) t) {
            n = Tanh(h)  t = SequenceInsert(s, n)  d = Identity(c) }>
    y = ConcatFromSequence<axis=0>(all) }"""

OPERATORS = {
    "top-k": "(float[K] y, int64[K] at) <int64[1] k = {100}> { y, at = TopK(x, k) }",
    "sort": "(float[N] y, int64[N] at) { k = Shape(x)  y, at = TopK(x, k) }",
    "nonzero": "(int64[1,K] y) { kept = Relu(x)  y = NonZero(kept) }",
    "compress": "(float[K] y) <float zero = {0}> { kept = Greater(x, zero)  y = Compress(x, kept) }",
    "unique": "(float[K] y, int64[K] first, int64[N] group, int64[K] n) { y, first, group, n = Unique(x) }",
}


def decoder_loop(target: Path) -> None:
    draw = partial(noise, np.random.default_rng(2))
    written(DECODE, target, out=draw(128, 256), embedding=draw(256, 128), mix=draw(128, 128) / 32)


def scripted(target: Path) -> None:
    import_module("benchmarks.models.scripted").EXPORTS[target.stem](target)


MODELS: dict[str, Callable[[Path], None]] = {
    "forest": lambda target: convert(fitted_forest(), table(1)[0], target),
    "boosted": partial(boosted, 300),
    "boosted-tenfold": partial(boosted, 3000),
    "logistic": logistic,
    "tfidf": tfidf,
    "suppress": partial(written, SUPPRESS),
    "decoder-loop": decoder_loop,
    "append": partial(written, APPEND),
    **{name: partial(written, f"g (float[N] x) => {rest}") for name, rest in OPERATORS.items()},
    **dict.fromkeys(("ssdlite", "faster-rcnn", "scripted-cat", "scripted-list"), scripted),
}


def irregular_path(name: str) -> Path:
    return built(f"{name}.onnx", MODELS[name])


def normal(*shape: int) -> Array:
    return noise(np.random.default_rng(0), *shape)


def rows(count: int) -> Feeds:
    return {"X": normal(count, FEATURES)}


def turns(count: int) -> Feeds:
    return {"turns": np.array(count), "start": normal(1, 128)}


def boxes(count: int) -> Feeds:
    return {
        "boxes": np.abs(normal(1, count, 4)) * np.array([300, 300, 60, 60], "f"),
        "scores": normal(1, count),
    }


def picture() -> Feeds:
    """Coloured rectangles, and some noise so that no two places have the same score."""
    random = np.random.default_rng(0)
    image = np.zeros((3, 320, 320), np.float32)
    for top, left, height, width in random.integers((0, 0, 20, 20), (280, 280, 160, 160), (30, 4)):
        image[:, top : top + height, left : left + width] = random.random((3, 1, 1))
    return {"image": 0.8 * image + 0.2 * random.random(image.shape, np.float32)}


def source_sentence() -> Feeds:
    return {"source": np.random.default_rng(0).integers(2, 1000, 40), "most": np.array(200)}

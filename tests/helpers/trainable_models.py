"""Two tiny models to train, and their batches."""

import numpy as np

from tests.helpers.models import assert_close, parse

RANDOM = np.random.default_rng(0)


def noise(*shape, dtype=np.float32):
    return RANDOM.standard_normal(shape).astype(dtype)


W, B = noise(5, 3), noise(3)
LINEAR = parse("g (float[N,5] x) => (float[N,3] y) { p = MatMul(x, w)  y = Add(p, b) }", w=W, b=B)
TWO_LAYERS = parse(
    """g (float[N,5] x) => (float[N,3] y, float[N,3] other) {
        ["/body/MatMul"] h = MatMul(x, first)
        n = BatchNormalization(h, gamma, beta, mean, variance)
        s = Mul(n, half)
        ["/head/MatMul"] y = MatMul(s, second)
        other = Add(y, unused) }""",
    **{name: noise(3) for name in ("gamma", "beta", "mean", "unused")},
    first=W,
    variance=np.ones(3, np.float32),
    half=np.float32([0.5]),
    second=noise(3, 3),
)
X = noise(6, 5)
LABELS = np.array([0, 2, -100, 1, 1, 0])
BATCH = {"x": X, "target": LABELS}
BATCHES = [{"x": noise(4 + i % 2, 5), "target": RANDOM.integers(0, 3, 4 + i % 2)} for i in range(7)]


def assert_weights(actual, expected, tolerance=1e-5):
    assert actual.keys() == expected.keys()
    assert_close(actual.values(), [expected[name].astype(np.float32) for name in actual], tolerance)

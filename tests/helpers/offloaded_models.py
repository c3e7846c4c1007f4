"""Models whose weights or activations exceed a small memory limit."""

from itertools import pairwise

import numpy as np

from tests.helpers.models import parse

MIB = 1 << 20


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def chain(widths, seed=0):
    layers = list(enumerate(pairwise(widths)))
    nodes = " ".join(f"p{i} = MatMul(h{i}, w{i})  h{i + 1} = Tanh(p{i})" for i, _ in layers)
    weights = {f"w{i}": noise(*shape, seed=seed + i) / shape[0] ** 0.5 for i, shape in layers}
    return parse(
        f"g (float[N,{widths[0]}] h0) => (float[N,{widths[-1]}] h{len(layers)}) {{ {nodes} }}", **weights
    )


DEEP, WIDE = chain([256] * 17), chain([512, 4100, 16])  # 4 MiB in sixteen matrices, and 8 MiB in one
TABLE = parse(
    "g (int64[N] i) => (float[N,64] y) { rows = Gather(table, i)  y = Neg(rows) }", table=noise(20_000, 64)
)
# Every layer's result is needed again at the end, and no row is independent of the others.
U_SHAPED = parse(
    "g (float[N,64] h0) => (float[N,64] u0) {"
    + " ".join(f"p{i} = MatMul(h{i}, w)  h{i + 1} = Softmax<axis=0>(p{i})" for i in range(8))
    + " u8 = MatMul(h8, w) "
    + " ".join(f"q{i} = Add(u{i + 1}, h{i + 1})  u{i} = MatMul(q{i}, w)" for i in reversed(range(8)))
    + "}",
    w=noise(64, 64) / 8,
)


def shapes_of(feeds):
    return {name: array.shape for name, array in feeds.items()}

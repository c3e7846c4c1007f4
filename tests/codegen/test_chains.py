"""Random stacks of windows and matmuls, chained, give the bits of separate kernels.

`STOLON_RANDOM_STACKS=2000 pytest tests/codegen/test_chains.py` runs more of them.
"""

import os
import random

import numpy as np
import pytest

from stolon.codegen.cpu.chains import joining, kernel
from tests.helpers.fences import fenced, guarded_memory
from tests.helpers.kernels import WIDTHS, families
from tests.helpers.models import assert_close, load_for, parse, run_interpreter

STACKS = int(os.environ.get("STOLON_RANDOM_STACKS", "30"))


class Stack:
    """Layers over `x`, whose spatial sizes are `extents` or larger."""

    def __init__(self, seed):
        self.pick, self.numbers = random.Random(seed), np.random.default_rng(seed)
        rank = self.pick.choice([1, 2, 2, 2, 3])
        self.extents = [self.pick.randint(1, (150, 40, 9)[rank - 1]) for _ in range(rank)]
        self.channels = self.pick.choice([1, 3, 8, 16, 20, 32])
        self.shape, self.is_free = [self.channels, *self.extents], self.pick.random() < 0.5
        self.lines, self.weights, self.made = [], {}, [("x", self.shape)]
        for _ in range(self.pick.randint(2, 5)):
            self.pick.choice([self.conv, self.conv, self.pointwise, self.depthwise, self.pool, self.gate])()

    def model(self):
        sizes = [f"s{axis}" if axis and self.is_free else size for axis, size in enumerate(self.shape)]
        body = "\n".join([*self.lines, f"y = Identity({self.made[-1][0]})"])
        return parse(
            f"g (float[N,{','.join(map(str, sizes))}] x) => (float[] y) {{ {body} }}", **self.weights
        )

    def feeds(self, batch, extra):
        extents = [size + extra * self.is_free for size in self.shape[1:]]
        return {"x": self.numbers.standard_normal((batch, self.shape[0], *extents), np.float32)}

    def conv(self):
        groups = self.pick.choice([1, 1, 1, 2]) if self.channels % 2 == 0 else 1
        self.convolve(groups * self.pick.choice([1, 2, 4, 12, 16, 32, 40]), groups, *self.window())

    def pointwise(self):
        self.convolve(self.pick.choice([8, 16, 24, 80]), 1, [1] * len(self.extents), "")
        same = [name for name, shape in self.made[:-1] if shape == self.made[-1][1]]
        if same and not self.is_free:
            self.add(f"Add({{}}, {same[-1]})")

    def depthwise(self):
        self.convolve(self.channels, self.channels, *self.window())

    def pool(self):
        sizes, attributes = self.window(gaps=[1])
        self.add(f"{self.pick.choice(['MaxPool', 'AveragePool'])}<kernel_shape={sizes}{attributes}>({{}})")

    def gate(self):
        source = self.made[-1][0]
        self.lines += [f"m{len(self.made)} = GlobalAveragePool({source})"]
        self.add(f"Mul({{}}, m{len(self.made)})")

    def convolve(self, filters, groups, sizes, attributes):
        shape = (filters, self.channels // groups, *sizes)
        self.weights[name := f"w{len(self.made)}"] = self.numbers.standard_normal(shape, np.float32) / float(
            np.prod(shape[1:]) ** 0.5
        )
        self.channels = filters
        self.add(f"Conv<group={groups}{attributes}>({{}}, {name})")
        if self.pick.random() < 0.6:
            self.add("LeakyRelu({})")

    def window(self, gaps=(1, 1, 1, 2)):
        axes, plain = [], self.pick.random() < 0.4
        for extent in self.extents:
            size, gap = 3 if plain else self.pick.choice([1, 2, 3, 5, 11]), self.pick.choice(gaps)
            low, high = (self.pick.randrange(size) for _ in range(2))
            if (span := (size - 1) * gap + 1) > low + extent + high:
                size, span, low, high = 1, 1, 0, 0
            stride = 1 if plain else self.pick.choice([1, 1, 2, 3])
            axes.append((size, stride, gap, low, high, (low + extent + high - span) // stride + 1))
        sizes, strides, dilations, lows, highs, self.extents = map(list, zip(*axes, strict=True))
        return sizes, f", strides={strides}, dilations={dilations}, pads={lows + highs}"

    def add(self, node):
        self.lines.append(f"v{len(self.made)} = {node.format(self.made[-1][0])}")
        self.made.append((f"v{len(self.made)}", [self.channels, *self.extents]))


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(STACKS))
def test_a_chain_gives_the_bits_of_its_layers(seed, monkeypatch, tmp_path):
    stack, target = Stack(seed), WIDTHS[sorted(WIDTHS)[-1 - seed % len(WIDTHS)]]
    model, runs = stack.model(), [stack.feeds(1, 0), stack.feeds(3, 5), stack.feeds(0, 0)]
    monkeypatch.setattr(joining, "MOST_REPEATED", 1 << 20)
    monkeypatch.setattr(kernel, "LINKS_SHARE", stack.pick.choice([0, 1 / 64, 3 / 8]))
    results = []
    for smallest_link, threads in [(1 << 60, 1), (0, stack.pick.choice([1, 2, 7]))]:
        monkeypatch.setattr(joining, "SMALLEST_LINK", smallest_link)
        monkeypatch.setenv("STOLON_CACHE_DIR", str(tmp_path / str(smallest_link)))
        with guarded_memory(seed % 2), load_for(model, [target], threads) as loaded:
            results.append([loaded.run({"x": fenced(feeds["x"], seed % 2)})["y"].copy() for feeds in runs])
    for feeds, apart, together in zip(runs, *results, strict=True):
        assert_close([apart], run_interpreter(model, feeds), 1e-4)
        np.testing.assert_array_equal(together, apart)


def bottleneck(side, channels, shared=False):
    text = f"""g (float[1,{channels},{side},{side}] x) => (float[] y{", float[] r" if shared else ""}) {{
        e = Conv(x, wide) r = Relu(e) d = Conv<group={4 * channels}, pads=[1,1,1,1]>(r, taps) s = Relu(d)
        p = Conv(s, narrow) q = Add(p, x) y = GlobalMaxPool(q) }}"""
    shapes = {"wide": (4 * channels, channels, 1, 1), "narrow": (channels, 4 * channels, 1, 1)}
    shapes["taps"] = (4 * channels, 1, 3, 3)
    random = np.random.default_rng(0)
    return parse(text, **{name: random.random(shape, np.float32) for name, shape in shapes.items()})


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (bottleneck(64, 24), ["chain"]),
        (bottleneck(14, 24), ["conv", "depthwise", "conv"]),  # it stays in the cache anyway
        (bottleneck(64, 256), ["conv", "depthwise", "conv"]),  # the weights would not
        (bottleneck(64, 24, shared=True), ["conv", "chain"]),
    ],
)
def test_only_large_private_tensors_between_light_layers_are_chained(model, expected):
    assert [x for x in families(model) if x not in ("pointwise", "reduction")] == expected

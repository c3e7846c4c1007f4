"""Rewrites against the graph as it was lowered, on the spellings and numbers that could tell them apart."""

import random

import numpy as np
import pytest

from tests.helpers.interpreter import interpret
from tests.helpers.models import assert_close, optimised, parse, run_compiled, run_interpreter
from tests.helpers.verifier import verify


@pytest.mark.parametrize(
    "rounding",
    [
        "y = Floor(q)",
        "t = Transpose(q) i = Cast<to=7>(t) y = Cast<to=1>(i)",
        "d = Add(q, q) y = Floor(d)",
        "r = Round(q) y = Equal(q, r)",
    ],
)
def test_a_quotient_by_a_root_is_exact_where_it_is_rounded(rounding):
    """The rows of a square grid's cells. 41 * (1 / 41) is less than 1."""
    model = parse(
        f"g (float[n] x) => (y) {{ n = Shape(x) c = Cast<to=1>(n) s = Sqrt(c) q = Div(x, s) {rounding} }}"
    )
    feeds = {"x": np.arange(41 * 41, dtype=np.float32)}
    assert_close(run_compiled(model, feeds, threads=1), run_interpreter(model, feeds), 0)


def test_a_norm_divides_once_for_each_row():
    graph = optimised(parse("g (float[4, 8] x) => (y) { r = ReduceL2(x, k) y = Div(x, r) }", k=[1]))
    assert [node.output.shape for node in graph.nodes if node.op == "div"] == [(4, 1)]


class Quantised:
    """A product or a gather of operands that are dequantised at some granularity, and then perhaps viewed."""

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.nodes, self.weights, self.feeds = [], {}, {}

    def node(self, op, *inputs):
        self.nodes.append(f"y{len(self.nodes)} = {op}({', '.join(inputs)})")
        return f"y{len(self.nodes) - 1}"

    def tensor(self, array, is_fed=False):
        name = f"x{len(self.weights) + len(self.feeds)}"
        (self.feeds if is_fed else self.weights)[name] = np.asarray(array)
        return name

    def size(self):
        return self.random.choice([1, 2, 2, 3, 4])

    def operand(self, shape, is_fed):
        pick = self.random.choice
        view, order = pick([None, "Transpose", "Reshape"]), self.numbers.permutation(len(shape)).tolist()
        stored = {
            None: shape,
            "Transpose": tuple(shape[order.index(axis)] for axis in range(len(shape))),
            "Reshape": pick([shape[::-1], (1, *shape), (shape[0], int(np.prod(shape[1:])))]),
        }[view]
        axis, block = self.random.randrange(len(stored)), pick([0, 0, 0, 2])
        blocks = (*stored[:axis], (stored[axis] + 1) // 2, *stored[axis + 1 :])
        spread, dtype = blocks if block else pick([(), (stored[axis],)]), pick([np.int8, np.uint8])
        y = self.node(
            f"DequantizeLinear<axis={axis}, block_size={block}>",
            self.tensor(self.numbers.integers(0, 256, stored).astype(dtype), is_fed),
            self.tensor(self.numbers.uniform(0.01, 0.02, spread).astype(np.float32)),
            self.tensor(self.numbers.integers(0, 256, spread).astype(dtype)),
        )
        if view == "Transpose":
            return self.node(f"Transpose<perm={order}>", y)
        return self.node(view, y, self.tensor(shape)) if view else y

    def matmul(self):
        depth, is_left = self.size(), self.random.random() < 0.7
        left, right = (2, self.size(), depth), (*self.random.choice([(), (1,), (2,)]), depth, self.size())
        return self.node("MatMul", self.operand(left, is_left), self.operand(right, not is_left))

    def conv(self):
        groups, depth, pads = self.random.randint(1, 3), self.size(), self.numbers.integers(0, 3, 4).tolist()
        x = self.operand((2, groups * depth, 4, 5), True)
        weights = self.operand((groups * self.size(), depth, 3, 2), False)
        return self.node(f"Conv<group={groups}, pads={pads}, strides=[2, 1], dilations=[1, 2]>", x, weights)

    def gather(self):
        shape, axis = (self.size(), self.size(), self.size()), self.random.randrange(3)
        index = self.numbers.integers(-shape[axis], shape[axis], self.random.choice([(), (3,), (2, 1)]))
        return self.node(f"Gather<axis={axis}>", self.operand(shape, False), self.tensor(index, True))

    def model(self):
        y = self.random.choice([self.matmul, self.conv, self.gather])()
        inputs = (f"{x.dtype}{list(x.shape) or ''} {name}" for name, x in self.feeds.items())
        return parse(f"g ({', '.join(inputs)}) => ({y}) {{ {' '.join(self.nodes)} }}", **self.weights)


def test_dequantisation_moves_without_changing_results():
    integer_products = 0
    for seed in range(120):
        sketch = Quantised(seed)
        graph = optimised(model := sketch.model())
        verify(graph)
        found = interpret(graph, list(sketch.feeds.values()))
        np.testing.assert_allclose(found, run_interpreter(model, sketch.feeds), atol=1e-4, err_msg=str(seed))
        integer_products += any(x.op in ("dot", "conv") and x.output.dtype == np.int32 for x in graph.nodes)
    assert integer_products >= 10


def quantised_bottleneck(clip):
    """Two QDQ convolutions, whose results are quantised, added and quantised again."""
    numbers = np.random.default_rng(0)
    text = f"""g (uint8[2,8,5,6] x) => (y) {{
        real = DequantizeLinear(x, sx, zx) wa = DequantizeLinear(qa, sw) wb = DequantizeLinear(qb, sw)
        a = Conv<pads=[1,1,1,1]>(real, wa, bias) b = Conv(real, wb)
        qy = QuantizeLinear(a, sa, za) da = DequantizeLinear(qy, sa, za) sum = Add(da, b)
        both = Add(sum, real) c = {clip} y = QuantizeLinear(c, sy, zy) }}"""
    scales = {"sx": 0.021, "sw": 0.0043, "sa": 0.093, "sy": 0.057, "low": -1.3, "high": 6}
    return parse(
        text,
        qa=numbers.integers(-128, 128, (8, 8, 3, 3), np.int8),
        qb=numbers.integers(-128, 128, (8, 8, 1, 1), np.int8),
        bias=numbers.standard_normal(8, np.float32),
        **{name: np.float32(scale) for name, scale in scales.items()},
        zx=np.uint8(131),
        za=np.uint8(90),
        zy=np.int8(-7),
    )


@pytest.mark.parametrize(
    "clip", ["Identity(both)", "Relu(both)", "Clip(both, low, high)", "Clip(both, high, low)"]
)
def test_scales_are_multiplied_out_between_integer_layers(clip):
    model, feeds = (
        quantised_bottleneck(clip),
        {"x": np.random.default_rng(1).integers(0, 256, (2, 8, 5, 6), np.uint8)},
    )
    assert "div" not in [node.op for node in optimised(model).nodes]
    (found,), (expected,) = run_compiled(model, feeds), run_interpreter(model, feeds)
    np.testing.assert_array_equal(found, expected)  # none of these lies within a rounding of a tie


def test_a_quantised_sum_without_a_matmul_keeps_the_roundings_of_the_model():
    text = """g (uint8[N] a, uint8[N] b) => (y) {
        p = DequantizeLinear(a, s) q = DequantizeLinear(b, s) t = Add(p, q) y = QuantizeLinear(t, twice) }"""
    model, (a, b) = parse(text, s=np.float32(0.1), twice=np.float32(0.2)), np.indices((256, 256), np.uint8)
    feeds = {"a": a.ravel(), "b": b.ravel()}  # every other sum is a tie
    assert_close(run_compiled(model, feeds), run_interpreter(model, feeds), 0)


@pytest.mark.parametrize(("corner", "op"), [(0.5, "gather"), (np.inf, "dot")])
def test_a_one_hot_product_is_a_gather_unless_zeros_would_meet_an_infinity(corner, op):
    table = np.random.default_rng(0).standard_normal((5, 3), np.float32)
    table[0, 0] = corner
    text = "g (int32[N,1] x) => (y) { e = Equal(x, classes) h = Cast<to=1>(e) y = MatMul(h, table) }"
    model, feeds = (
        parse(text, classes=np.arange(5, dtype=np.int32), table=table),
        {"x": np.int32([[4], [-1], [0], [5]])},
    )
    assert {"gather", "dot"} & {node.op for node in optimised(model).nodes} == {op}
    assert_close(run_compiled(model, feeds), run_interpreter(model, feeds), 0)


def test_a_hard_swish_does_not_divide():
    text = "g (float[N] x) => (y) { a = Add(x, three) c = Clip(a, zero, six) m = Mul(x, c) y = Div(m, six) }"
    model = parse(text, three=np.float32(3), zero=np.float32(0), six=np.float32(6))
    feeds = {"x": np.float32([-np.inf, -4, -3, -1, 0, 0.3, 3, 7, np.inf, np.nan])}
    assert "div" not in [node.op for node in optimised(model).nodes]
    assert_close(run_compiled(model, feeds), run_interpreter(model, feeds), 2e-7)


def test_dead_depthwise_channels_give_no_subnormal_numbers_and_keep_an_infinity():
    taps, bias = np.float32([1, 2.0**-140, 0]).reshape(3, 1, 1), np.float32([1, 2.0**-125, 2.0**-125])
    model = parse("g (float[1,3,2] x) => (y) { y = Conv<group=3>(x, taps, bias) }", taps=taps, bias=bias)
    (y,) = run_compiled(model, {"x": np.float32([[[2, 3], [0.5, np.inf], [1, 1]]])})
    assert y.tolist() == [[[3, 4], [2.0**-101, np.inf], [0, 0]]]

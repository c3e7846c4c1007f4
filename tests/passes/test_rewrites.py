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

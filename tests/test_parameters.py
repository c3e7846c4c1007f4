"""What a user is told about weights that cannot be trained where they are."""

import numpy as np
import pytest
from support import parse

from stolon.core.errors import InputError, ModelError
from stolon.frontend.parameters import select_parameters, weights_left_out

HELD = "held = Constant<value = float[2, 2] {1, 2, 3, 4}>()"
MIXED = parse(
    f"""g (float[n, 2] x, bool c) => (y) {{
        {HELD} mask = Constant<value = float[2] {{1, 0}}>()
        [first] a = MatMul(x, held) m = Mul(a, mask) [second] b = MatMul(m, w)
        y = If(c) <
            then_branch = t () => (u) <float[2, 2] inner = {{1, 2, 3, 4}}> {{ u = Gemm(b, inner) }},
            else_branch = e () => (v) {{ v = Neg(b) }}>
    }}""",
    w=np.eye(2, dtype=np.float32),
).graph


def test_only_the_layers_weights_that_a_glob_matches_are_named():
    assert "('held', 'inner')" in weights_left_out(MIXED, "y", ["*"])
    assert "('held')" in weights_left_out(MIXED, "y", ["first"])
    assert "('held')" in weights_left_out(MIXED, "b", ["*"])
    assert weights_left_out(MIXED, "y", ["second", "mask"]) is None


def test_a_glob_that_matches_only_those_says_why_it_fails():
    with pytest.raises(
        InputError, match=r"'first' matches no initializer: weights in Constant nodes.*'held'"
    ):
        select_parameters(MIXED, "y", ["first"])


def test_a_model_with_only_those_says_why_it_fails():
    graph = parse(f"g (float[n, 2] x) => (y) {{ {HELD} y = MatMul(x, held) }}").graph
    with pytest.raises(ModelError, match=r"no float initializer: weights in Constant nodes.*'held'"):
        select_parameters(graph, "y", ["*"])

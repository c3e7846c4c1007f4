"""Combinations of operators that fusion must not change, and graphs long enough to strain it."""

import ml_dtypes
import numpy as np
import pytest

from tests.helpers.kernels import families
from tests.helpers.models import assert_close, parse, run_compiled, run_interpreter

rng = np.random.default_rng(0)


def noise(*shape):
    return rng.standard_normal(shape, dtype=np.float32)


def repeated(line, times):
    """`line` with `{a}` and `{b}` for the names before and after it, from t0 on."""
    return "\n".join(line.format(a=f"t{i}", b=f"t{i + 1}") for i in range(times))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_half_float_equals_its_stored_maximum(dtype):
    text = f"""g ({dtype.__name__}[9,9] x) => (bool[9,9] y) {{
        square = Mul(x, x)
        top = ReduceMax<keepdims=0>(square, last)
        column = Unsqueeze(top, last)
        y = Equal(square, column) }}"""
    x = noise(9, 9).astype(dtype)
    (y,) = run_compiled(parse(text, last=[1]), {"x": x})
    np.testing.assert_array_equal(y, x * x == (x * x).max(1, keepdims=True))


@pytest.mark.parametrize(
    ("source", "target", "values", "expected"),
    [
        ("double", 10, [1 + 2**-11 + 2**-40, -1 - 3 * 2**-11 + 2**-40], [1 + 2**-10, -1 - 2**-10]),
        (
            "double",
            10,
            [1e300, -np.inf, np.nan, 1e-300, 2**-25 + 2**-60],
            [np.inf, -np.inf, np.nan, 0, 2**-24],
        ),
        ("double", 16, [1 + 2**-8 + 2**-40, 1 + 2**-8], [1 + 2**-7, 1]),
        ("int32", 16, [2**30 + 2**22 + 1, 2**30 + 2**22], [2**30 + 2**23, 2**30]),
        ("int64", 16, [2**62 + 2**54 + 1, -(2**62) - 2**54 - 1, -3], [2**62 + 2**55, -(2**62) - 2**55, -3]),
    ],
)
def test_a_cast_to_a_half_float_rounds_once(source, target, values, expected):
    text = f"g ({source}[N] x) => (double[N] y) {{ half = Cast<to={target}>(x) y = Cast<to=11>(half) }}"
    (y,) = run_compiled(parse(text), {"x": np.array(values, source)})
    np.testing.assert_array_equal(y, expected)


def test_one_head_of_queries_meets_every_repeated_head():
    text = """g (float[1,5,8] q, float[2,1,6,8] k, float[2,1,6,8] v) => (float[6,5,8] y) {
        wide_k = Expand(k, wide) keys = Reshape(wide_k, merged)
        wide_v = Expand(v, wide) values = Reshape(wide_v, merged)
        columns = Transpose<perm=[0,2,1]>(keys)
        scores = MatMul(q, columns) weights = Softmax(scores) y = MatMul(weights, values) }"""
    model = parse(text, wide=[2, 3, 6, 8], merged=[6, 6, 8])
    feeds = {"q": noise(1, 5, 8), "k": noise(2, 1, 6, 8), "v": noise(2, 1, 6, 8)}
    assert_close(run_compiled(model, feeds), run_interpreter(model, feeds))


def test_a_product_that_a_long_chain_reads_is_not_run_for_each_link():
    body = repeated("{b} = Add({a}, p)", 600)
    model = parse(f"g (float[4,4] t0) => (float[4,4] t600) {{ p = MatMul(t0, t0) {body} }}")
    assert families(model).count("dot") <= 2
    feeds = {"t0": noise(4, 4)}
    assert_close(run_compiled(model, feeds), run_interpreter(model, feeds))


@pytest.mark.parametrize(
    "link", ["{b} = Gather(table, {a})", "m{a} = ReduceMax({a}, first) {b} = Expand(m{a}, length)"]
)
def test_long_chains_without_arithmetic(link):
    text = f"g (int64[3] t0) => (int64[3] t600) {{ {repeated(link, 600)} }}"
    model, feeds = parse(text, table=[1, 2, 3, 4, 5, 6, 0], first=[0], length=[3]), {"t0": np.arange(3)}
    assert_close(run_compiled(model, feeds), run_interpreter(model, feeds))


def test_a_long_tensor_of_sizes():
    text = "g (float[N] x) => (int64[256] y) { n = Shape(x) y = Mul(n, factors) }"
    (y,) = run_compiled(parse(text, factors=np.arange(256)), {"x": noise(3)})
    np.testing.assert_array_equal(y, 3 * np.arange(256))


def test_sizes_that_nest_and_share_their_parts():
    """Written out, the last size has 2**40 terms."""
    link = """even{a} = Slice({a}, zero, end, zero, two) odd{a} = Slice({a}, one, end, zero, two)
        {b} = Concat<axis=0>(even{a}, odd{a})"""
    text = f"g (float[N] t0) => (float[N] t40) {{ {repeated(link, 40)} }}"
    x = expected = noise(11)
    for _ in range(40):
        expected = np.concatenate([expected[::2], expected[1::2]])
    (y,) = run_compiled(parse(text, zero=[0], one=[1], two=[2], end=[2**62]), {"t0": x})
    np.testing.assert_array_equal(y, expected)


def test_weights_reached_through_views_that_are_too_large_to_fold():
    text = """g (float[3,300] x) => (float[3,300] y) {
        wide = Expand(w, shape) square = Reshape(wide, merged)
        flipped = Slice(square, last, first, axes, back)
        turned = Transpose(flipped) y = MatMul(x, turned) }"""
    views = {"last": [-1, -1], "first": [-999, -999], "axes": [0, 1], "back": [-1, -1]}
    model = parse(text, w=noise(3, 1, 300), shape=[3, 100, 300], merged=[300, 300], **views)
    feeds = {"x": noise(3, 300)}
    assert_close(run_compiled(model, feeds), run_interpreter(model, feeds))


@pytest.mark.parametrize("channels", [0, 1, 19])
def test_a_padded_convolution_over_a_symbolic_number_of_channels(channels):
    model = parse("g (float[1,C,6] x, float[5,C,3] w) => (float[1,5,6] y) { y = Conv<pads=[1,1]>(x, w) }")
    feeds = {"x": noise(1, channels, 6), "w": noise(5, channels, 3)}
    assert_close(run_compiled(model, feeds), run_interpreter(model, feeds))


def test_lanes_past_the_end_are_not_checked_as_indices():
    text = "g (int64[N] i, float[4] table) => (float[N] y) { j = Sub(i, far) y = Gather(table, j) }"
    (y,) = run_compiled(
        parse(text, far=1000), {"i": np.array([1003, 1000, 999]), "table": (table := noise(4))}
    )
    np.testing.assert_array_equal(y, table[[3, 0, -1]])

"""Half floats are carried as float32, and rounded where ONNX Runtime rounds them."""

import ml_dtypes
import numpy as np
import pytest
from onnxruntime.capi._pybind_state import get_all_opkernel_def

import stolon
from stolon.frontend import halves
from tests.helpers.models import assert_close, optimised, parse, run_compiled, run_onnxruntime

f16, f32 = np.float16, np.float32
LARGE = f16([[300, 45.25]])  # the first square overflows float16, and the second is rounded by it
INEXACT = f32([[2049, 70000]])

# Each takes the squares `a`, and leaves the root of `b` equal to x.
CARRIERS = [
    "b = Identity(a)",
    "b = Cast<to=10>(a)",
    "t = Transpose(a) f = Flatten(t) b = Transpose(f)",
    "t = Concat<axis=0>(x, a) i = Constant<value_ints=[1]>() b = Gather(t, i)",
    "zero = Constant<value=float16{0}>() b = Clip(a, zero)",
    "b = Max(a, x)",
    "c = Less(x, a) b = Where(c, a, x)",
    "b = ReduceSum(a, first)",
    "k = Constant<value_ints=[2]>() b, i = TopK(a, k)",
    "u = Unique<sorted=0>(a) b = Unsqueeze(u, first)",
    "s = Constant<value_ints=[1,2,1,1]>() m = Reshape(a, s) b = Det(m)",
    "w = Cast<to=1>(a) n = Abs(w) b = Cast<to=10>(n)",
]


@pytest.mark.parametrize("steps", CARRIERS)
def test_an_intermediate_may_pass_the_largest_half(run, steps):
    text = f"g (float16[1,2] x) => (float16[1,2] y) {{ a = Mul(x, x) {steps} y = Sqrt(b) }}"
    assert_close(run(parse(text, first=[0]), {"x": LARGE}), [LARGE], 0)


@pytest.mark.parametrize(
    "steps",
    [
        "b = LogCumSumExp<axis=0>(a)",
        "b = ReduceLogSumExp(a, first)",
        "b = CumSum(a, first)",
        "i = ArgMax<axis=0>(both) b = GatherElements(both, i)",
        "h = Hardmax<axis=0>(both) m = Mul(h, both) b = ReduceSum(m, first)",
    ],
)
def test_reductions_see_more_than_the_largest_half(run, steps):
    text = f"""g (float16[1,2] x) => (float16[1,2] y) {{
        a = Mul(x, x) less = Sub(a, x) both = Concat<axis=0>(less, a) {steps} y = Sqrt(b) }}"""
    assert_close(run(parse(text, opset=28, first=[0]), {"x": LARGE}), [LARGE], 0)


def test_folded_constants_and_attributes_keep_their_digits(run):
    model = parse(
        """g (float16[1,2] x) => (float16[1,2] y, float16[1,2] z) {
            square = Mul(k, k) y = Div(square, x)
            n = Neg(x) tiny = LeakyRelu<alpha=1e-9>(n) z = Mul(tiny, square) }""",
        k=f16(300),
    )
    wide = LARGE.astype(f32)
    assert_close(run(model, {"x": LARGE}), [f16(9e4 / wide), f16(-wide * f32(1e-9) * 9e4)], 1e-3)


def test_bfloat16_is_carried_too(run):
    model = parse("g (bfloat16[1] x, bfloat16[1] e) => (bfloat16[1] y) { s = Add(x, e) y = Sub(s, x) }")
    x, small = (np.array([number], ml_dtypes.bfloat16) for number in (1024, 1))
    assert_close(run(model, {"x": x, "e": small}), [small], 0)


# What follows `a = Cast(x)`, and whether `y` then shows that `a` was rounded.
AFTER_A_CAST = [
    ("y = Cast<to=1>(a)", True),
    ("t = Transpose(a) b = Transpose(t) c = Abs(b) y = Cast<to=1>(c)", True),
    ("b = Max(a, a) y = Cast<to=1>(b)", True),
    ("b = Identity(a) y = Cast<to=1>(b)", True),
    ("b = Cast<to=10>(a) y = Cast<to=1>(b)", True),
    ("w = Cast<to=1>(a) b = Abs(a) v = Cast<to=1>(b) y = Min(v, w)", True),
    ("b = Abs(a) y = Cast<to=1>(b)", False),
    ("b = Relu(a) y = Cast<to=1>(b)", False),
]


@pytest.mark.parametrize(("steps", "rounds"), AFTER_A_CAST)
def test_a_cast_rounds_where_it_does_in_onnxruntime(run, steps, rounds):
    model = parse(f"g (float[1,2] x) => (float[1,2] y) {{ a = Cast<to=10>(x) {steps} }}")
    expected = [f32([[2048, np.inf]]) if rounds else INEXACT]
    assert_close(run_onnxruntime(model, {"x": INEXACT}), expected, 0)
    assert_close(run(model, {"x": INEXACT}), expected, 0)


def test_every_operator_that_onnxruntime_runs_on_halves_is_known():
    theirs = {
        kernel.op_name
        for kernel in get_all_opkernel_def()
        if (kernel.provider, kernel.domain) == ("CPUExecutionProvider", "")
        and any("tensor(float16)" in types for types in kernel.type_constraints.values())
    }
    read_no_halves = {"ConstantOfShape", "OptionalHasElement", "SequenceAt", "Shape"}
    read_no_halves |= {"RandomNormalLike", "RandomUniformLike", "MemcpyFromHost", "MemcpyToHost"}
    assert "Transpose" in theirs
    assert theirs - halves.TAKE_16_BITS <= {"Identity", *read_no_halves}


def test_a_round_trip_inside_attention_rounds():
    model = parse("""g (float[1,2,2] q, float[1,2,2] k, float[1,2,2] v) => (float[1,2,2] y) {
        s = MatMul(q, k) h = Cast<to=10>(s) r = Cast<to=1>(h) p = Softmax(r) y = MatMul(p, v) }""")
    unit = np.eye(2, dtype=f32)[None]
    feeds = {"q": f32([[[2048, 2049], [0, 0]]]), "k": unit, "v": unit}
    assert_close(run_compiled(model, feeds), [np.full((1, 2, 2), 0.5, f32)])


def test_is_inf_asks_about_the_half(run):
    model = parse("g (float16[3] x, float16[3] d) => (bool[3] y) { s = Add(x, d) y = IsInf(s) }")
    feeds = {"x": f16([65504, 65504, -65504]), "d": f16([15, 16, -16])}
    assert_close(run(model, feeds), [np.array([False, True, True])])


def residual_stack(layers, width=128):
    """Its stream is far beyond the largest half from the first layer to the last."""
    random = np.random.default_rng(0)
    weights = {f"w{i}": f16(random.normal(size=(width, width)) / 16) for i in range(layers)}
    steps = (f"m{i} = MatMul(h{i}, w{i}) h{i + 1} = Add(h{i}, m{i})" for i in range(layers))
    text = f"""g (float16[N,{width}] x) => (float16[N,{width}] y) {{
        up = Mul(x, gain) h0 = Mul(up, gain) {" ".join(steps)}
        down = Div(h{layers}, gain) y = Div(down, gain) }}"""
    x = f16(random.normal(size=(5, width)))
    stream = x.astype(np.float64)
    for weight in weights.values():
        stream += stream @ weight
    return parse(text, gain=f16(1024), **weights), {"x": x}, [f16(stream)]


@pytest.mark.parametrize("options", [{}, {"memory_limit": "8MiB"}, {"stages": 3}], ids=str)
def test_stored_intermediates_are_float32(options):
    model, feeds, expected = residual_stack(6)
    assert_close(run_compiled(model, feeds, **options), expected, 1e-3)


@pytest.mark.parametrize("placement", [None, {"m[13]": "cpu"}], ids=["whole", "split"])
def test_a_gpu_carries_float32(gpu, placement):
    model, feeds, expected = residual_stack(6)
    assert_close(run_compiled(model, feeds, device=gpu, placement=placement), expected, 1e-3)


@pytest.mark.parametrize("reader", ["Abs(h)", "Max(h, h)"])
def test_stages_round_what_the_whole_model_does(reader):
    model = parse(f"""g (float[1,2] x) => (float[1,2] y) {{
        h = Cast<to=10>(x) a = Abs(h) b = {reader} c = Add(a, b) y = Cast<to=1>(c) }}""")
    whole = run_compiled(model, {"x": INEXACT})
    assert np.isinf(whole[0][0, 1]) == reader.startswith("Max")
    assert_close(run_compiled(model, {"x": INEXACT}, stages=4), whole, 0)


def test_weights_stay_in_16_bits():
    random = np.random.default_rng(0)
    weights = {name: f16(random.normal(size=(256, 256))) for name in ("table", "positions", "matrix")}
    model = parse(
        """g (int64[256] ids) => (float16[256,256] y) {
            e = Gather(table, ids) p = Add(e, positions) t = Transpose(matrix) m = MatMul(p, t)
            d = DequantizeLinear(levels, scale) y = MatMul(m, d) }""",
        levels=random.integers(-99, 99, (256, 256), np.int8),
        scale=f16(0.0123),
        **weights,
    )
    with stolon.load(model) as loaded:
        assert loaded.summary().weight_bytes < 4 * 256 * 256 * 2 * 1.05


def test_no_arithmetic_is_left_on_halves():
    model, *_ = residual_stack(2)
    on_halves = {node.op for node in optimised(model).nodes if node.output.dtype == f16}
    assert on_halves <= {"cast", "constant", "input"}

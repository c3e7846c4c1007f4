"""Each kernel family against ONNX Runtime, at every vector width that this machine can run."""

import math

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

from stolon.backends.cpu.target import named_target, runnable_targets
from stolon.loading.onnx_compiler import OnnxCompiler
from stolon.program.program import Specialisation
from stolon.storage.source import Source
from tests.helpers.fences import fenced, guarded_memory
from tests.helpers.kernels import WIDTHS, families
from tests.helpers.models import assert_close, load_for, parse, run_interpreter, run_onnxruntime

rng = np.random.default_rng(0)


def noise(*shape):
    return rng.standard_normal(shape, dtype=np.float32)


@pytest.fixture(params=sorted(WIDTHS), ids=lambda width: f"{width * 8}bit")
def load(request):
    return lambda model, threads=2: load_for(model, [WIDTHS[request.param]], threads)


def check(loaded, model, **feeds):
    assert_close(loaded.run(feeds).values(), run_onnxruntime(model, feeds))


def dense_layer(depth, columns):
    text = f"""g (float[B,S,{depth}] x, float[B,S,{columns}] r) => (float[B,S,{columns}] y) {{
        p = MatMul(x, w) q = Add(p, b) a = Gelu(q) y = Add(a, r) }}"""
    return parse(text, w=noise(depth, columns) / 8, b=noise(columns))


ATTENTION = """g (float[B,H,Q,24] q, float[B,H,K,24] k, float[B,H,K,20] v, float[B,1,Q,K] mask)
    => (float[B,H,Q,20] y) {
    t = Transpose<perm=[0,1,3,2]>(k) s = MatMul(q, t) d = Div(s, root) m = Add(d, mask)
    p = Softmax(m) y = MatMul(p, v) }"""


@pytest.mark.parametrize(("depth", "columns"), [(3, 2), (70, 1), (40, 70), (1100, 64)])
def test_product_with_an_epilogue(load, depth, columns):
    model = dense_layer(depth, columns)
    loaded = load(model)
    for rows in (0, 1, 2, 3, 4, 5, 6, 7, 60, 200):
        check(loaded, model, x=noise(2, rows, depth), r=noise(2, rows, columns))


def test_product_of_two_inputs(load):
    model = parse("""g (float[B,1,M,K] a, float[C,N,K] b) => (float[B,C,M,N] y) {
        t = Transpose<perm=[0,2,1]>(b) y = MatMul(a, t) }""")
    loaded = load(model)
    for m, k, n in [(1, 1, 1), (7, 33, 65), (150, 2100, 17)]:
        check(loaded, model, a=noise(2, 1, m, k), b=noise(3, n, k))


def between_fences(load, model, feeds):
    """The results, which are the same bits on one thread as on three."""
    results = []
    for at_start, threads in [(True, 1), (False, 3)]:
        with guarded_memory(at_start), load(model, threads) as loaded:
            outputs = loaded.run({name: fenced(array, at_start) for name, array in feeds.items()})
            results.append([array.copy() for array in outputs.values()])
    for first, second in zip(*results, strict=True):
        np.testing.assert_array_equal(first, second)
    return results[0]


@pytest.mark.sweep
@pytest.mark.parametrize(("inputs", "outputs"), [(64, 448), (790, 70), (33, 1100), (256, 10), ("K", "N")])
def test_the_three_products_of_a_trained_layer(load, inputs, outputs):
    x, w, g = f"M,{inputs}", f"{inputs},{outputs}", f"M,{outputs}"
    model = parse(f"""g (float[{x}] x, float[{w}] w, float[{g}] g)
        => (float[{g}] y, float[{x}] dx, float[{w}] dw) {{
        xt = Transpose(x) wt = Transpose(w) y = MatMul(x, w) dx = MatMul(g, wt) dw = MatMul(xt, g) }}""")
    inputs, outputs = (401, 531) if inputs == "K" else (inputs, outputs)
    for rows in (0, 1, 7, 72, 73, 700):
        x, w, g = (np.rint(noise(*s) * 3) for s in [(rows, inputs), (inputs, outputs), (rows, outputs)])
        results = between_fences(load, model, {"x": x, "w": w, "g": g})
        for result, exact in zip(results, (x @ w, g @ w.T, x.T @ g), strict=True):
            np.testing.assert_array_equal(result, exact)


def test_a_narrow_product_is_shared_out_whatever_its_height(load):
    model = parse("g (float[M,5] x, float[5,3] w) => (float[M,3] y) { y = MatMul(x, w) }")
    with guarded_memory(), load(model) as loaded:
        for rows in range(100):
            x, w = np.rint(noise(rows, 5) * 3), np.rint(noise(5, 3) * 3)
            np.testing.assert_array_equal(loaded.run({"x": fenced(x), "w": fenced(w)})["y"], x @ w)


@pytest.mark.parametrize("columns", [10, 128, 384, 400])
def test_column_sums(load, columns):
    model = parse(
        f"""g (float[B,S,{columns}] g, float[B,S,{columns}] x, float[B,S,1] r) => (float[{columns}] y) {{
            h = Mul(x, r) p = Mul(g, h) y = ReduceSum<keepdims=0>(p, axes) }}""",
        axes=[0, 1],
    )
    for length in (0, 1, 9, 1500):
        g, x, r = (np.rint(noise(3, length, size) * 3) for size in (columns, columns, 1))
        (result,) = between_fences(load, model, {"g": g, "x": x, "r": r})
        np.testing.assert_array_equal(result, (g * x * r).sum((0, 1)))


@pytest.mark.parametrize(
    ("wide", "narrow"),
    [("float", "uint8"), ("int32", "int8"), ("int32", "int16"), ("int16", "uint8"), ("int64", "int32")],
)
def test_a_narrowed_row_whose_last_vector_has_one_lane(load, wide, narrow):
    model = parse(f"""g ({wide}[17,3] x, {wide}[3,17] r) => ({narrow}[3,17] y) {{
        t = Transpose(x) s = Add(t, r) y = Cast<to={getattr(TensorProto, narrow.upper())}>(s) }}""")
    dtype = np.float32 if wide == "float" else wide
    x, r = (rng.integers(1, 60, shape).astype(dtype) for shape in [(17, 3), (3, 17)])
    (result,) = between_fences(load, model, {"x": x, "r": r})
    np.testing.assert_array_equal(result, x.T + r)


def test_cheap_values_are_computed_again_rather_than_kept_through_a_product(load):
    model = parse(
        """g (float[N,32] x) => (float[N,32] y) { h = MatMul(x, w) u = Neg(h) e = Erf(u) a = Mul(h, e)
            b = MatMul(a, w) c = Mul(b, e) d = Mul(c, u) y = Add(d, h) }""",
        w=noise(32, 32) / 6,
    )
    assert families(model) == ["dot", "pointwise", "dot"]
    check(load(model), model, x=noise(9, 32))


def test_a_result_with_several_readers_is_stored_as_a_reshape_needs_it(load):
    model = parse(
        """g (float[B,3,S,8] p, float[B,3,8,16] v) => (float[B,S,5] y, float[B,3,S,16] z) {
            c = MatMul(p, v) t = Transpose<perm=[0,2,1,3]>(c) r = Reshape(t, merged) y = MatMul(r, w)
            z = Abs(c) }""",
        w=noise(48, 5),
        merged=[0, 0, 48],
    )
    assert families(model) == ["dot", "dot", "pointwise"]
    check(load(model), model, p=noise(2, 3, 7, 8), v=noise(2, 3, 8, 16))


@pytest.mark.sweep
@pytest.mark.parametrize("narrow", [np.float16, ml_dtypes.bfloat16])
def test_weights_that_fit_16_bits_give_the_same_bits(load, narrow):
    exact = noise(256, 128).astype(narrow).astype(np.float32)
    spoiled = exact.copy()
    spoiled[0, -1] = np.float32(0.1)
    text = "g (float[N,256] x) => (float[N,128] y) { y = MatMul(x, w) }"
    small, large = load(parse(text, w=exact)), load(parse(text, w=spoiled))
    for rows in (1, 40):
        x = noise(rows, 256)
        np.testing.assert_array_equal(small.run({"x": x})["y"][:, :-1], large.run({"x": x})["y"][:, :-1])
    if narrow is not np.float16:  # float16 needs a conversion instruction
        assert small.summary().weight_bytes < 0.55 * large.summary().weight_bytes


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("channels", "filters", "size", "attributes"),
    [
        (3, 20, 7, "strides=[2,2], pads=[3,3,3,3]"),
        (20, 70, 3, "pads=[1,0,2,1], dilations=[1,2]"),
        (80, 48, 3, "pads=[1,1,1,1]"),
        (32, 24, 1, "strides=[2,1]"),
        (20, 1, 3, "pads=[1,1,1,1]"),
        (24, 18, 3, "group=3, pads=[1,1,1,1]"),
        (21, 21, 3, "group=21, pads=[1,1,1,1], strides=[1,2]"),
        (16, 16, 11, "group=16, pads=[5,5,5,5]"),
    ],
)
def test_convolution_then_pool(load, channels, filters, size, attributes):
    groups = int(attributes.split("group=")[1].split(",")[0]) if "group" in attributes else 1
    model = parse(
        f"""g (float[N,{channels},H,W] x)
        => (float[N,{filters},A,B] y, float[N,{filters},C,D] z) {{
            c = Conv<{attributes}>(x, w, b) y = Relu(c)
            z = MaxPool<kernel_shape=[2,3], pads=[1,1,0,1]>(y) }}""",
        w=noise(filters, channels // groups, size, size),
        b=noise(filters),
    )
    loaded = load(model)
    for shape in [(1, channels, 5, 6), (2, channels, 19, 23)]:
        check(loaded, model, x=noise(*shape))


def test_attention(load):
    model = parse(ATTENTION, root=np.float32(24**0.5))
    loaded = load(model)
    for queries, keys in [(1, 1), (1, 130), (3, 17), (17, 5), (70, 250)]:
        mask = np.where(rng.random((2, 1, queries, keys)) < 0.3, -np.inf, 0).astype(np.float32)
        mask[..., : keys // 2], mask[..., -1] = -np.inf, 0  # whole blocks of keys are hidden, but never all
        q, k, v = noise(2, 3, queries, 24) * 3, noise(2, 3, keys, 24), noise(2, 3, keys, 20)
        check(loaded, model, q=q, k=k, v=v, mask=mask)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_norms_and_softmax_along_any_axis(load, axis):
    model = parse(f"""g (float[A,B,C] x) => (float[A,B,C] y, float[A,B,C] z) {{
        y = Softmax<axis={axis}>(x) z = MeanVarianceNormalization<axes=[{axis}]>(x) }}""")
    loaded = load(model)
    for shape in [(5, 6, 7), (9, 33, 64), (4, 5, 5000)]:
        feeds = {"x": noise(*shape)}
        assert_close(loaded.run(feeds).values(), run_onnxruntime(model, feeds), 1e-4)


@pytest.mark.parametrize("axis", [0, 1])
def test_zeros_after_a_row_change_no_bit_of_its_sum(load, axis):
    model = parse("g (float[M,N] x) => (float[K] y) { y = ReduceSum<keepdims=0>(x, axes) }", axes=[axis])
    loaded, rows = load(model), noise(40, 300)
    padded = (np.pad(rows, [(0, 0), (0, zeros)]) for zeros in (0, 1, 2, 3, 16, 32, 48, 5000))
    first, *others = (loaded.run({"x": x if axis else x.T})["y"] for x in padded)
    for sums in others:
        np.testing.assert_array_equal(sums, first)


def test_a_long_sum_stays_accurate(load):
    loaded = load(parse("g (float[N] x) => (float y) { y = ReduceSum<keepdims=0>(x) }"))
    assert loaded.run({"x": np.full(5_000_000, 0.1, np.float32)})["y"] == pytest.approx(500_000, rel=2e-5)


def rounding_error(result, exact):
    """Relative, in units of 2^-24. One float32 sum of n random terms has about 0.3 times the root of n."""
    return np.linalg.norm(result - exact) / np.linalg.norm(exact) * 2**24


@pytest.mark.sweep
@pytest.mark.parametrize("constant", [True, False])
@pytest.mark.parametrize("depth", [577, 4096])
def test_a_deep_product_stays_accurate_and_has_the_same_bits_at_any_height(load, depth, constant):
    x, weights = noise(80, depth), {"w": noise(depth, 192)}
    fed = "" if constant else f", float[{depth},192] w"
    text = f"g (float[N,{depth}] x {fed}) => (float[N,192] y) {{ y = MatMul(x, w) }}"
    loaded, feeds = (load(parse(text, **weights)), {}) if constant else (load(parse(text)), weights)
    whole = loaded.run({"x": x, **feeds})["y"]
    assert rounding_error(whole, x.astype(np.float64) @ weights["w"]) < 4.5
    for rows in range(1, 8):
        np.testing.assert_array_equal(loaded.run({"x": x[-rows:], **feeds})["y"], whole[-rows:])


def test_a_convolution_with_many_taps_stays_accurate(load):
    text = "g (float[1,40,H,W] x) => (float[1,64,A,B] y) { y = Conv<strides=[2,2]>(x, w) }"
    model, feeds = parse(text, w=noise(64, 40, 7, 7)), {"x": noise(1, 40, 19, 19)}
    assert rounding_error(load(model).run(feeds)["y"], *run_interpreter(model, feeds)) < 4.5


FUNCTIONS = {
    "Exp": np.exp,
    "Log": np.log,
    "Tanh": np.tanh,
    "Sin": np.sin,
    "Cos": np.cos,
    "Erf": np.vectorize(math.erf),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_are_within_a_few_units_in_the_last_place(load, name):
    any_bits = rng.integers(0, 2**32, 50_000, dtype=np.uint32).view(np.float32)
    special = np.float32([0, -0.0, np.inf, -np.inf, np.nan, 88.7, 88.8, -103.5, 1e-45, 1, np.pi, np.pi / 2])
    x = np.concatenate([any_bits, noise(50_000) * 4, np.linspace(-110, 110, 9999, dtype=np.float32), special])
    y = load(parse(f"g (float[N] x) => (float[N] y) {{ y = {name}(x) }}")).run({"x": x})["y"]
    with np.errstate(all="ignore"):
        expected = FUNCTIONS[name](x.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(y, expected, rtol=4 * 2.0**-23, atol=5e-39 if name == "Sigmoid" else 3e-45)


@pytest.mark.parametrize(("code", "narrow"), [(10, np.float16), (16, ml_dtypes.bfloat16)])
def test_16_bit_floats_round_to_nearest_even(load, code, narrow):
    every = np.arange(2**16, dtype=np.uint16).view(narrow).astype(np.float32)
    with np.errstate(all="ignore"):
        x = np.concatenate([every, every[1:] / 2 + every[:-1] / 2, np.float32([65519.9, 65520, 1e-8])])
        expected = x.astype(narrow).astype(np.float32)
    model = parse(f"g (float[N] x) => (float[N] y) {{ h = Cast<to={code}>(x) y = Cast<to=1>(h) }}")
    np.testing.assert_array_equal(load(model).run({"x": x})["y"], expected)


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_the_bits_of_a_16_bit_float_are_read_as_they_are(load, name):
    model = parse(f"g ({name}[N] x) => (uint16[N] y) {{ y = BitCast<to=4>(x) }}", opset=26)
    bits = np.arange(1 << 16, dtype=np.uint16)
    np.testing.assert_array_equal(load(model).run({"x": bits.view(name)})["y"], bits)


def test_layers_fuse_into_single_kernels():
    assert families(dense_layer(32, 32)) == ["dot"]
    assert families(parse(ATTENTION, root=np.float32(5)))[-1:] == ["attention"]
    assert "dot" not in families(parse(ATTENTION, root=np.float32(5)))
    spelled_out = """g (float[N,64] x) => (float[N,64] y) { m = ReduceMean<axes=[-1]>(x) d = Sub(x, m)
        s = Mul(d, d) v = ReduceMean<axes=[-1]>(s) r = Sqrt(v) y = Div(d, r) }"""
    assert families(parse(spelled_out, opset=13)) == ["reduction"]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("level", "machine", "instruction"),
    [("x86-64-v4", 62, "%zmm"), ("x86-64-v3", 62, "%ymm"), ("armv8-a", 183, "fmla")],
)
def test_code_is_generated_for_other_processors(level, machine, instruction):
    convolution = parse(
        """g (float[N,16,H,W] x) => (float[N,16,H,W] y) {
            c = Conv<pads=[1,1,1,1]>(x, w) d = Conv<group=16, pads=[1,1,1,1]>(c, v) y = Softmax(d) }""",
        w=noise(16, 16, 3, 3),
        v=noise(16, 1, 3, 3),
    )
    for model in (dense_layer(64, 64), parse(ATTENTION, root=np.float32(5)), convolution):
        source, target = Source(model.SerializeToString()), named_target(level)
        program = OnnxCompiler(source).compile(Specialisation({}), target, lambda _: 0, lambda *_: None)
        for image in (*program.objects, program.driver):
            assert (image[:4], image[18]) == (b"\x7fELF", machine)
        assert instruction in OnnxCompiler(source).assembly(target, "*")


@pytest.mark.sweep
@pytest.mark.parametrize(
    "types", [(np.uint8, np.int8), (np.int8, np.int8), (np.uint8, np.uint8), (np.int8, np.uint8)]
)
@pytest.mark.parametrize("constant", [True, False])
def test_byte_products_are_exact_at_their_extremes(load, types, constant):
    def extremes(dtype, *shape):
        return rng.choice([np.iinfo(dtype).min, np.iinfo(dtype).max, 1], shape).astype(dtype)

    left, right = (np.dtype(dtype).name for dtype in types)
    weights = {"w": extremes(types[1], 37, 70), "f": extremes(types[1], 6, 5, 3, 3)}
    fed = "" if constant else f", {right}[37,70] w, {right}[6,5,3,3] f"
    text = f"""g ({left}[N,37] a, {left}[1,10,H,W] x {fed}) => (int32[N,70] y, int32[1,6,H,W] z) {{
        y = MatMulInteger(a, w) z = ConvInteger<group=2, pads=[1,1,1,1]>(x, f) }}"""
    model = parse(text, **weights if constant else {})
    feeds = {"a": extremes(types[0], 13, 37), "x": extremes(types[0], 1, 10, 5, 9)} | (
        {} if constant else weights
    )
    outputs = load(model).run(feeds)
    np.testing.assert_array_equal(outputs["y"], feeds["a"].astype(np.int64) @ weights["w"])
    assert_close(outputs.values(), run_interpreter(model, feeds))


def winograd_layer(sizes, dilation=1, channels=72):
    free, pads = ",".join("HW"[: len(sizes)]), [size // 2 * dilation for size in sizes] * 2
    text = f"""g (float[N,{channels},{free}] x) => (float[N,100,{free}] y) {{
        c = Conv<pads={pads}, dilations={[dilation] * len(sizes)}>(x, w, b) y = Neg(c) }}"""
    return parse(text, w=noise(100, channels, *sizes), b=noise(100))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("sizes", "dilation"), [((3, 3), 1), ((3, 3), 2), ((1, 5), 1), ((3,), 3), ((5,), 1), ((7,), 2)]
)
def test_winograd(load, sizes, dilation):
    model = winograd_layer(sizes, dilation)
    assert "winograd" in families(model)
    loaded = load(model)
    for spatial in [(1, 1), (7, 9), (21, 150)]:
        check(loaded, model, x=noise(2, 72, *spatial[-len(sizes) :]))


@pytest.mark.parametrize(("gap", "family"), [(2, "winograd"), (36, "conv"), (1 << 20, "conv")])
def test_a_dilation_that_leaves_patches_mostly_empty_is_not_for_winograd(gap, family):
    text = f"""g (float[1,32,32,32] x) => (y) {{
        y = Conv<dilations=[{gap},{gap}], pads=[{gap},{gap},{gap},{gap}]>(x, w) }}"""
    assert family in families(parse(text, w=noise(32, 32, 3, 3)))


def test_winograd_keeps_infinity_and_nan_where_they_belong(load):
    model, x = winograd_layer((3, 3)), noise(1, 72, 13, 14)
    x[0, 3, 0, 0], x[0, 5, 6, 7], x[0, 71, 12, 3] = np.inf, -np.inf, np.nan
    (expected,) = run_interpreter(model, {"x": x})
    assert np.isinf(expected).any()
    assert_close(load(model).run({"x": x}).values(), [expected])


def test_subnormal_weights_count_unless_others_dwarf_them(load):
    text = "g (float[N,8] x) => (float[N,4] y) { y = MatMul(x, w) }"
    tiny = np.full((8, 4), 2.0**-140, np.float32)
    assert (
        load(parse(text, w=tiny)).run({"x": np.full((1, 8), 2.0**100, np.float32)})["y"] == 2.0**-37
    ).all()
    tiny[0] = 1
    x = np.float32([[3, *[1] * 7], [3, *[1] * 6, -np.inf]])
    assert load(parse(text, w=tiny)).run({"x": x})["y"].tolist() == [[3] * 4, [-np.inf] * 4]


@pytest.mark.sweep
@pytest.mark.parametrize("heads", [1, 5])
def test_projections_write_their_heads_apart_for_attention(load, heads):
    width = heads * 32
    projections = " ".join(
        f"{n}0 = MatMul(x, {n}w) {n}1 = Add({n}0, b) {n}2 = Reshape({n}1, split) "
        f"{n} = Transpose<perm={order}>({n}2)"
        for n, order in [("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3])]
    )
    model = parse(
        f"""g (float[B,S,40] x) => (float[B,{heads},S,32] y) {{
            {projections} s = MatMul(q, k) p = Softmax(s) y = MatMul(p, v) }}""",
        **{f"{n}w": noise(40, width) / 12 for n in "qkv"},
        b=noise(width) / 2,
        split=[0, 0, heads, 32],
    )
    assert families(model) == ["dot", "dot", "dot", "attention"]
    loaded = load(model)
    for batch, length in [(1, 1), (2, 2), (3, 71)]:
        check(loaded, model, x=noise(batch, length, 40))


@pytest.mark.sweep
@pytest.mark.parametrize("left", ["Transpose(p)", "Reshape<allowzero=1>(p, wide)"])
def test_a_depth_of_whole_chunks_may_be_0(load, left):
    model = parse(
        f"""g (float[N,3072,16] a, float[N,3072,16] b) => (float[16,16] y) {{
        p = Reshape(a, tall) q = Reshape(b, tall) size = Shape(p) wide = Gather(size, swap)
        t = {left} y = MatMul(t, q) }}""",
        tall=[-1, 16],
        swap=[1, 0],
    )
    loaded = load(model)
    for batch in (1, 0):
        feeds = {"a": noise(batch, 3072, 16), "b": noise(batch, 3072, 16)}
        outputs = loaded.run({name: fenced(array, False) for name, array in feeds.items()})
        assert_close(outputs.values(), run_interpreter(model, feeds))


def test_a_shared_mask_is_there_though_its_first_reader_is_empty():
    def attention(x):
        return f"""n{x} = Shape<end=1>({x}) h{x} = Concat<axis=0>(n{x}, sides) m{x} = Expand(mask, h{x})
            t{x} = Transpose<perm=[0,2,1]>({x}) s{x} = MatMul({x}, t{x}) u{x} = Add(s{x}, m{x})
            e{x} = Softmax(u{x}) y{x} = MatMul(e{x}, {x})"""

    inputs = "float[A,5,8] a, float[B,5,8] b, float[1,5,5] mask"
    model = parse(f"g ({inputs}) => (ya, yb) {{ {attention('a')} {attention('b')} }}", sides=[5, 5])
    with guarded_memory(), load_for(model, runnable_targets(), 1) as loaded:
        for first in (2, 0):
            feeds = {"a": noise(first, 5, 8), "b": noise(3, 5, 8), "mask": noise(1, 5, 5)}
            assert_close(loaded.run(feeds).values(), run_interpreter(model, feeds))


def test_an_empty_broadcast_reads_nothing_whatever_it_is_reshaped_to():
    model = parse(
        """g (float[N] x, float[M,N] rows, float[M,K] like, float[K,2] w) => (float[M,2] y) {
        a = Shape(rows) b = Shape(like) wide = Expand(x, a) other = Reshape<allowzero=1>(wide, b)
        scaled = Neg(other) y = MatMul(scaled, w) }"""
    )
    depth = 1 << 24
    feeds = {
        "x": noise(3),
        "rows": noise(0, 3),
        "like": noise(0, depth),
        "w": np.zeros((depth, 2), np.float32),
    }
    assert load_for(model, runnable_targets(), 1).run(feeds)["y"].shape == (0, 2)


@pytest.mark.parametrize("queries", [3, 20, 52, 68, 130])
def test_attention_gives_the_same_bits_however_many_threads_share_its_queries(load, queries):
    model = parse(ATTENTION, root=np.float32(5))
    shapes = {
        "q": (1, 2, queries, 24),
        "k": (1, 2, 100, 24),
        "v": (1, 2, 100, 20),
        "mask": (1, 1, queries, 100),
    }
    feeds = {name: noise(*shape) for name, shape in shapes.items()}
    alone, *shared = (load(model, threads).run(feeds)["y"] for threads in (1, 3, 16))
    for result in shared:
        np.testing.assert_array_equal(result, alone)

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import stolon
from tests.helpers.models import assert_close, optimised, run_onnxruntime
from tests.helpers.sketches import assert_agrees, assert_gives, noise, outputs, sketch

U8, I8 = np.uint8, np.int8
TENTH = np.float32(0.1)


def levels(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def scales(*shape):
    return np.random.default_rng(shape).uniform(0.01, 0.03, shape).astype(np.float32)


def test_quantising_rounds_ties_to_even_before_the_zero_point_and_saturates(run):
    x = np.float32([0.5, 1.5, 2.5, -0.5, -1.5, 1e20, -1e20, np.inf, -np.inf])
    expected = U8([3, 5, 5, 3, 1, 255, 0, 255, 0])
    assert_gives(run, "y = QuantizeLinear(x, s, z)", {"x": x}, expected, s=np.float32(1), z=U8(3))


def test_quantising_divides_rather_than_multiplying_by_the_inverse(run):
    x = (np.arange(255, dtype=np.float32) + 0.5) * np.float32(0.3)
    assert_gives(
        run, "y = QuantizeLinear(x, s)", {"x": x}, U8(np.rint(x / np.float32(0.3))), s=np.float32(0.3)
    )


@pytest.mark.parametrize("dtype", [U8, I8, np.int16, np.uint16])
@pytest.mark.parametrize(
    ("attributes", "shape"),
    [
        ("axis=1", ()),
        ("axis=0", (3,)),
        ("axis=-2", (8,)),
        ("axis=1, block_size=4", (3, 2, 5)),
        ("axis=2, block_size=2", (3, 8, 3)),
    ],
)
def test_granularities(run, dtype, attributes, shape):
    nodes = f"y = QuantizeLinear<{attributes}>(x, s, z) y1 = DequantizeLinear<{attributes}>(y, s, z)"
    assert_agrees(run, nodes, {"x": noise(3, 8, 5)}, s=scales(*shape), z=levels(dtype, *shape))


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [
        (ml_dtypes.int4, [-8, -1, 0, 3, 7]),
        (ml_dtypes.uint4, [0, 0, 0, 3, 15]),
        (ml_dtypes.int2, [-2, -1, 0, 1, 1]),
        (ml_dtypes.float8_e4m3fn, [-448, -1.25, 0.25, 3, 448]),
    ],
)
def test_narrow_types_saturate(run, dtype, expected):
    nodes = "q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)"
    x = np.float32([-1e4, -2.5, 0.5, 6, 1e4])
    assert_gives(run, nodes, {"x": x}, np.float32(expected) * 2, 25, s=np.float32(2), z=np.zeros((), dtype))


@pytest.mark.parametrize("x", [noise(3, 7, 50), abs(noise(40)), -abs(noise(2, 9)), 0 * noise(2, 3), noise()])
def test_dynamic_quantisation(run, x):
    feeds = {"x": np.asarray(x)}
    model = sketch("y, y1, y2 = DynamicQuantizeLinear(x)", feeds)
    assert_close(run(model, feeds), run_onnxruntime(model, feeds), tolerance=0)


@pytest.mark.parametrize(("left", "right"), [(U8, I8), (U8, U8), (I8, I8), (I8, U8)])
@pytest.mark.parametrize(
    ("a", "a_zero", "b", "b_zero"),
    [
        ((2, 5, 67), (), (67, 19), ()),
        ((5, 67), (5,), (67, 19), (19,)),
        ((2, 5, 9), (2, 5, 1), (2, 9, 4), (2, 1, 4)),
        ((9,), (1,), (9, 4), (4,)),
        ((3, 9), (), (9,), ()),
    ],
)
def test_integer_products_are_exact(run, left, right, a, a_zero, b, b_zero):
    x, xz, w, wz = levels(left, *a), levels(left, *a_zero), levels(right, *b), levels(right, *b_zero)
    by_row = xz[:, None] if xz.ndim == 1 and x.ndim > 1 else xz
    expected = (x.astype(np.int32) - by_row) @ (w.astype(np.int32) - wz)
    assert_gives(run, "y = MatMulInteger(x, w, xz, wz)", {"x": x, "xz": xz}, expected, w=w, wz=wz)


def test_extreme_bytes_do_not_saturate(run):
    x, w = np.full((2, 64), 255, U8), np.full((64, 3), -128, I8)
    assert_gives(run, "y = MatMulInteger(x, w)", {"x": x}, np.full((2, 3), -64 * 255 * 128, np.int32), w=w)


@pytest.mark.parametrize(("left", "right"), [(U8, I8), (I8, U8)])
@pytest.mark.parametrize("groups", [1, 2, 6])
@pytest.mark.parametrize(
    "geometry", ["pads=[1,0,2,1], dilations=[2,1]", 'auto_pad="SAME_UPPER", strides=[2,2]']
)
def test_integer_convolutions_are_exact(run, left, right, groups, geometry):
    x, w, wz = levels(left, 2, 6, 7, 8), levels(right, 6, 6 // groups, 3, 2), levels(right, 6)
    attributes = f"<group={groups}, {geometry}>"
    centred = {"x": np.float32(x) - 9, "w": np.float32(w) - wz[:, None, None, None]}
    (expected,) = outputs(run_onnxruntime, f"y = Conv{attributes}(x, w)", centred)
    nodes = f"y = ConvInteger{attributes}(x, w, xz, wz)"
    assert_gives(run, nodes, {"x": x}, np.int32(expected), w=w, xz=left(9), wz=wz)


def test_linear_products(run):
    shared = {"s": TENTH, "z": U8(120), "ws": scales(4), "wz": U8([128] * 4), "ys": np.float32(0.7)}
    nodes = "y = QLinearMatMul(x, s, z, w, ws, wz, ys, z)"
    assert_agrees(run, nodes, {"x": levels(U8, 2, 5, 16)}, w=levels(U8, 16, 4), **shared)
    nodes = "y = QLinearConv<pads=[1,1,1,1]>(x, s, z, w, ws, wz, ys, z, b)"
    bias = np.int32([1000, -2000, 0, 5])
    assert_agrees(run, nodes, {"x": levels(U8, 2, 3, 6, 5)}, w=levels(U8, 4, 3, 3, 3), b=bias, **shared)


@pytest.mark.parametrize(
    ("product", "x", "w", "axis", "dtype"),
    [
        ("y = MatMul(a, b)", (2, 5, 16), (16, 6), 1, np.int32),
        ("y = Gemm<transB=1>(a, b)", (5, 16), (6, 16), 0, np.int32),
        ("f = Flatten<axis=2>(a) t = Transpose(b) y = MatMul(f, t)", (2, 5, 16), (6, 16), 0, np.int32),
        ("y = Conv<pads=[1,1,1,1]>(a, b)", (2, 3, 5, 5), (6, 3, 3, 3), 0, np.int32),
        # Scales along the summed axis cannot be taken out of the sum.
        ("y = MatMul(a, b)", (5, 6), (6, 6), 0, np.float32),
        ("y = Conv(a, b)", (1, 6, 5, 5), (6, 6, 3, 3), 1, np.float32),
    ],
)
def test_the_qdq_form_multiplies_bytes(run, product, x, w, axis, dtype):
    nodes = f"a = DequantizeLinear(x, s, z) b = DequantizeLinear<axis={axis}>(w, ws, wz) {product}"
    feeds = {"x": levels(U8, *x)}
    model = sketch(nodes, feeds, s=TENTH, z=U8(100), w=levels(I8, *w), ws=scales(6), wz=levels(I8, 6))
    model.graph.input[0].type.tensor_type.shape.dim[-1].dim_value = x[-1]
    assert_close(run(model, feeds), run_onnxruntime(model, feeds))
    assert {node.output.dtype for node in optimised(model).nodes if node.op in ("dot", "conv")} == {
        np.dtype(dtype)
    }


@pytest.mark.parametrize("fed", [False, True])
def test_scales_whose_product_is_subnormal(run, fed):
    nodes = """a = DequantizeLinear(x, s) b = DequantizeLinear(w, ws) y = MatMul(a, b)
        y1 = com.microsoft.MatMulIntegerToFloat(x, w, s, ws) y2 = QLinearMatMul(x, s, z, w, ws, z, ys, z)"""
    given = {"s": np.array(3e-22, np.float32)}
    constants = {
        "w": np.full((64, 2), 250, U8),
        "ws": np.float32(1.2e-23),
        "ys": np.float32(1e-40),
        "z": U8(0),
    }
    feeds = {"x": np.full((3, 64), 250, U8)} | (given if fed else {})
    model = sketch(nodes, feeds, **constants, **({} if fed else given))
    model.graph.output[1].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    exact = np.full((3, 2), 64 * 250 * 250 * 3e-22 * 1.2e-23)
    assert_close(run(model, feeds), [np.float32(exact), np.float32(exact), U8(np.round(exact / 1e-40))])


@pytest.mark.parametrize(
    ("attributes", "shape"),
    [("axis=0", ()), ("axis=0", (9,)), ("axis=1", (8,)), ("axis=1, block_size=4", (9, 2))],
)
def test_a_table_is_gathered_as_bytes(run, attributes, shape):
    feeds = {"x": np.int64([[0, 8, -2], [3, 3, 1]])}
    nodes = f"t = DequantizeLinear<{attributes}>(w, s, z) y = Gather(t, x)"
    model = sketch(nodes, feeds, w=levels(I8, 9, 8), s=scales(*shape), z=levels(I8, *shape))
    assert_close(run(model, feeds), run_onnxruntime(model, feeds))
    assert max(node.output.array.nbytes for node in optimised(model).nodes if node.op == "constant") == 9 * 8


def test_scales_that_do_not_fit_are_refused(run):
    with pytest.raises(stolon.ModelError, match="a parameter for each index"):
        outputs(run, "y = DequantizeLinear(w, s)", {"x": noise(1)}, w=levels(I8, 2, 3), s=scales(2))


GGUF_BYTES = {"q4_0": 18, "q4_1": 20, "q5_0": 22, "q5_1": 24, "q8_0": 34, "q8_1": 36}
GGUF_BYTES |= {"q2_k": 84, "q3_k": 110, "q4_k": 144, "q5_k": 176, "q6_k": 210}


@pytest.mark.parametrize(("name", "size"), GGUF_BYTES.items())
def test_packed_formats(run, name, size):
    feeds = {"x": levels(U8, 6 * size)}
    width = 512 if name.endswith("k") else 64
    model = sketch(f'y = DequantizePacked<format="gguf:{name}", shape=[3,{width}]>(x)', feeds, 29)
    with np.errstate(invalid="ignore"):  # random bytes make some scales NaN
        (expected,) = ReferenceEvaluator(model).run(None, feeds)
    np.testing.assert_allclose(run(model, feeds)[0], expected, rtol=1e-6)

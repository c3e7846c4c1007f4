"""Gradients against finite differences in float64, and compiled against the interpreter."""

import os
from functools import partial

import numpy as np
import pytest

import stolon
from stolon.core.dtypes import F64, is_float
from stolon.frontend.lowering import lower
from stolon.frontend.model_file import ModelFile
from stolon.ir import ops
from stolon.ir.graph import Builder
from stolon.ir.primitives import PRIMITIVES, classical, elementwise, noise, sequences, sources, text
from stolon.passes.autodiff import RULES, gradients
from stolon.passes.pipeline import optimise, simplified
from stolon.storage.source import Source
from tests.helpers import random_graphs, random_steps
from tests.helpers.gradients import compiled_gradients, differentiated, probed, settled
from tests.helpers.interpreter import interpret
from tests.helpers.models import assert_close, parse
from tests.helpers.verifier import verify

GRAPHS = int(os.environ.get("STOLON_RANDOM_GRAPHS", "12"))


def assert_slopes(graph, inputs):
    """Along a random direction for each input."""
    verify(graph)
    _, *found = interpret(graph, inputs)
    rng, step = np.random.default_rng(0), 1e-6
    floats = [index for index, x in enumerate(inputs) if is_float(x.dtype)]
    for index, gradient in zip(floats, found, strict=True):
        x = inputs[index]
        assert (gradient.dtype, gradient.shape) == (x.dtype, x.shape)
        direction = rng.normal(size=x.shape)
        ahead, behind = (
            interpret(graph, [*inputs[:index], np.asarray(x + h * direction), *inputs[index + 1 :]])[0]
            for h in (step, -step)
        )
        expected = pytest.approx((ahead - behind) / (2 * step), rel=1e-5, abs=1e-7 * max(1, abs(ahead)))
        assert np.sum(gradient * direction) == expected, f"input {index}"


def case(nodes, *shapes, opset=21, dtype="double", free="", **weights):
    """Inputs a, b, c... with random feeds. Those named in `free` have symbolic sizes, but on axis 1."""
    rng, feeds, declared = np.random.default_rng(1), {}, []
    for name, shape in zip("abcdef", shapes, strict=False):
        array = shape if isinstance(shape, np.ndarray) else rng.normal(size=shape)
        feeds[name] = array.astype({"double": "f8", "float": "f4", "float16": "f2"}[dtype])
        sizes = [f"{name}{i}" if name in free and i != 1 else str(n) for i, n in enumerate(array.shape)]
        declared.append(f"{dtype}[{','.join(sizes)}] {name}" if sizes else f"{dtype} {name}")
    return parse(f"g ({', '.join(declared)}) => (y) {{ {nodes} }}", opset, **weights), feeds


INSIDE = np.array([-0.8, -0.3, 0.1, 0.6])
POSITIVE = np.array([0.4, 1.3, 2.2, 3.1])
ZEROS = np.array([[2.0, 0, 3, 4], [0, 5, 0, 2], [1, 2, 3, 4]])
TWICE = np.array([[0, 2, 2, 1], [2, 2, 0, 1]])
UNARY = """Neg Abs Exp Erf Sigmoid Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Atanh Reciprocal Relu
    Elu Selu LeakyRelu Celu HardSigmoid HardSwish Softsign Softplus Mish Gelu Softmax LogSoftmax
    Floor Ceil Round Sign"""
REDUCTIONS = "Sum Prod Max Min Mean L1 L2 SumSquare LogSumExp"

FORMULAS = {
    **{op: partial(case, f"y = {op}(a)", INSIDE) for op in UNARY.split()},
    **{op: partial(case, f"y = {op}(a)", POSITIVE + 1) for op in ("Log", "Sqrt", "Acosh")},
    **{
        op: partial(case, f"y = {op}(a, b)", (2, 1, 4), (3, 1))
        for op in ("Add", "Sub", "Mul", "Div", "Max", "Min")
    },
    **{
        f"Reduce{op}": partial(case, f"y = Reduce{op}(a, k)", (3, 4, 2), k=[0, 2], free="a")
        for op in REDUCTIONS.split()
    },
    **{
        f"scatter {how}": partial(
            case, f'y = ScatterElements<reduction="{how}">(a, k, b)', (3, 4), (2, 4), k=TWICE
        )
        for how in ("add", "mul", "max", "min")
    },
    "scatter": partial(case, "y = ScatterND(a, k, b)", (3, 4), (2, 4), k=[[2], [0]]),
    "scatter of zeros": partial(
        case, 'y = ScatterElements<reduction="mul">(a, k, b)', ZEROS, ZEROS[1:], k=TWICE
    ),
    "remainder": partial(case, "y = Mod<fmod=1>(a, b)", (3, 4), (4,)),
    "power": partial(case, "y = Pow(a, b)", POSITIVE, (3, 1)),
    "power of a negative": partial(case, "y = Pow(a, k)", INSIDE, k=[5.0, -2, 0, 4]),
    "power of zero": partial(case, "y = Pow(a, k)", np.zeros(3), k=[0.0, 1, 4]),
    "where": partial(case, "m = Less(a, b) y = Where(m, b, c)", (3, 4), (4,), (3, 1)),
    "clip": partial(case, "y = Clip(a, b, c)", INSIDE, np.array(-0.5), np.array(0.5)),
    "through integers": partial(case, "i = Cast<to=7>(a) f = Cast<to=11>(i) y = Mul(f, a)", POSITIVE),
    "unused input": partial(case, "y = Exp(a)", (2,), (3,)),
    "tied": partial(case, "p = Gather(a, k) t = Transpose(a) y = MatMul(p, t)", (3, 4), k=TWICE),
    "product with zeros": partial(case, "y = ReduceProd(a, k)", ZEROS, k=[1]),
    "running sum": partial(case, "y = CumSum<reverse=1, exclusive=1>(a, k)", (3, 4), k=0, free="a"),
    "running product": partial(case, "y = CumProd(a, k)", ZEROS, k=1, opset=26),
    "running log": partial(case, "y = LogCumSumExp<axis=1>(a)", ZEROS * 300, opset=28),
    "singular determinant": partial(case, "y = Det(a)", np.arange(9).reshape(3, 3)),
    "tied log softmax": partial(case, "y = LogSoftmax(a)", np.array([[1.0, 3, 3], [0, 0, 0]])),
    "softplus at zero": partial(case, "y = Softplus(a)", np.array([0.0, 800, -800])),
    "dropped softmax row": partial(
        case,
        "m = Add(a, k) p = Softmax(m) n = IsNaN(p) y = Where(n, z, p)",
        (2, 3),
        k=[[0], [-np.inf]],
        z=0.0,
    ),
    "overflowing elu": partial(case, "y = Elu(a)", np.array([800.0, -800])),
    "top k": partial(case, "y, i = TopK<axis=0>(a, k)", (5, 3), k=[2], free="a"),
    "compress": partial(case, "m = Greater(a, z) y = Compress(a, m)", (7,), z=0.0, free="a"),
    "unique": partial(case, "y = Unique(a)", (7,), free="a"),
    "regions": partial(
        case, "y = RoiAlign<output_width=2>(a, b, k)", (1, 5, 4, 6), np.array([[0.7, 0.9, 5.2, 3.1]]), k=[0]
    ),
    "expand": partial(case, "e = Expand(a, k) y = Transpose<perm=[2, 0, 1]>(e)", (3, 1), k=[2, 3, 4]),
    "split": partial(case, "p, q, r = Split<num_outputs=3, axis=1>(a) y = Mul(p, r)", (2, 6), free="a"),
    "overlapping slices": partial(
        case,
        "p = Slice(a, i, j) q = Slice(a, k, l) y = Mul(p, q)",
        (5, 2),
        i=[1],
        j=[99],
        k=[0],
        l=[-1],
        free="a",
    ),
    "stepped slice": partial(
        case,
        "y = Slice(a, i, j, k, l)",
        (7, 5, 4),
        i=[-1, 1, 2],
        j=[0, 9, -9],
        k=[0, 1, 2],
        l=[-2, 3, -1],
        free="a",
    ),
    "rows": partial(case, "p = Gather(a, i) q = Gather(a, j) y = Mul(p, q)", (3, 2), i=0, j=-1),
    "concat": partial(case, "y = Concat<axis=0>(a, b, a)", (2, 3), (1, 3), free="ab"),
    "pad": partial(case, "y = Pad(a, k, b)", (3, 4), (), k=[1, -1, 2, 1], free="a"),
    "reflect": partial(case, 'y = Pad<mode="reflect">(a, k)', (3, 4), k=[1, 2, 2, 1]),
    "elements": partial(case, "y = GatherElements(a, k)", (3, 4), k=-TWICE),
    "losses": partial(
        case, "y = SoftmaxCrossEntropyLoss<ignore_index=1>(a, k, b)", (2, 4, 4), POSITIVE, k=TWICE
    ),
}


def conv(attributes, x, w, op="Conv", free="a"):
    return partial(case, f"y = {op}<{attributes}>(a, b)", x, w, free=free)


def pool(op, attributes, x):
    return partial(case, f"y = {op}<{attributes}>(a)", x, free="a")


def recurrent(op, gates, attributes, operands="a, b, c, d", *more, **weights):
    ways = 2 if "bidirectional" in attributes else 1
    shapes = (4, 2, 3), (ways, gates * 5, 3), (ways, gates * 5, 5), (ways, gates * 10), *more
    nodes = f"s, h = {op}<hidden_size=5, {attributes}>({operands}) y = Add(s, h)"
    return partial(case, nodes, *shapes, free="a", **weights)


KERNELS = {
    "shared weight": partial(case, "y = MatMul(a, b)", (2, 3, 4), (4, 5), free="a"),
    "broadcast batches": partial(case, "y = MatMul(a, b)", (2, 1, 3, 4), (5, 4, 2)),
    "vectors": partial(case, "p = MatMul(a, b) y = MatMul(c, p)", (3, 4), (4,), (3,)),
    "gemm": partial(case, "y = Gemm<transA=1, transB=1, alpha=0.5>(a, b, c)", (4, 3), (5, 4), (5,)),
    "einsum": partial(case, 'y = Einsum<equation="bii,jik->kb">(a, b)', (2, 3, 3), (4, 3, 5)),
    "layer norm": partial(case, "y = LayerNormalization<stash_type=11>(a, b, c)", (2, 3, 5), (5,), (5,)),
    "instance norm": partial(case, "y = InstanceNormalization(a, b, c)", (2, 3, 5), (3,), (3,), free="a"),
    "batch norm": partial(
        case, "y = BatchNormalization(a, b, c, d, e)", (2, 4, 3), (4,), (4,), (4,), POSITIVE
    ),
    "determinants": partial(case, "y = Det(a)", (2, 3, 3), free="a"),
    "resize": partial(case, 'y = Resize<mode="linear">(a, , , k)', (1, 2, 3, 4), k=[1, 2, 5, 7]),
    "conv": conv("pads=[1, 1, 1, 1]", (2, 9, 5, 6), (4, 9, 3, 3)),
    "strided conv": conv("strides=[2, 2], pads=[3, 3, 3, 3]", (2, 3, 9, 8), (4, 3, 7, 7)),
    "strided 1x1": conv("strides=[2, 3]", (2, 8, 6, 7), (5, 8, 1, 1)),
    "dilated conv": conv("strides=[2, 4], dilations=[3, 2], pads=[0, 5, 2, 1]", (1, 2, 11, 9), (3, 2, 3, 4)),
    "same conv": conv('strides=[2, 3], auto_pad="SAME_LOWER"', (2, 2, 6, 7), (3, 2, 3, 4)),
    "grouped conv": conv("group=2, strides=[2]", (2, 6, 10), (4, 3, 3)),
    "depthwise": conv("group=5, strides=[2, 1], pads=[1, 1, 1, 1]", (2, 5, 6, 7), (5, 1, 3, 3)),
    "depth multiplier": conv("group=3", (2, 3, 5, 4), (6, 1, 2, 3)),
    "3-d conv": conv("strides=[1, 2, 2], pads=[1, 0, 1, 1, 0, 0]", (1, 2, 3, 5, 4), (3, 2, 2, 3, 2), free=""),
    "transposed conv": conv("strides=[2, 2], pads=[1, 0, 1, 1]", (2, 3, 3, 4), (3, 2, 3, 4), "ConvTranspose"),
    "max pool": pool("MaxPool", "kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]", (2, 3, 7, 6)),
    "dilated pool": pool("MaxPool", "kernel_shape=[2], strides=[3], dilations=[2], ceil_mode=1", (2, 3, 10)),
    "mean pool": pool(
        "AveragePool", 'kernel_shape=[3, 2], strides=[2, 2], auto_pad="SAME_UPPER"', (2, 3, 7, 6)
    ),
    "patches": conv("strides=[3, 2], pads=[1, 0, 0, 1]", (2, 3, 7, 5), (4, 3, 3, 2)),
    "max tiles": pool("MaxPool", "kernel_shape=[2, 3], strides=[2, 3], ceil_mode=1", (2, 3, 5, 6)),
    "mean tiles": pool("AveragePool", "kernel_shape=[2, 3], strides=[2, 3], pads=[1, 0, 0, 0]", (2, 3, 6, 7)),
    "rnn": recurrent("RNN", 1, 'direction="reverse", activations=["Relu"]'),
    "gru": recurrent("GRU", 3, "linear_before_reset=0"),
    "gru, reset after": recurrent("GRU", 3, "linear_before_reset=1", "a, b, c, d, k", k=np.int32([3, 1])),
    "lstm": recurrent("LSTM", 4, 'direction="bidirectional"', "a, b, c, d, , e, e, f", (2, 2, 5), (2, 15)),
}


@pytest.mark.parametrize("name", FORMULAS | KERNELS)
def test_finite_differences(name):
    assert_slopes(*settled(*(FORMULAS | KERNELS)[name]()))


@pytest.mark.sweep
@pytest.mark.parametrize("name", KERNELS)
def test_compiled(name):
    model, feeds = KERNELS[name](dtype="float")
    assert_close(*compiled_gradients(model, [feeds]), interpret(*settled(model, feeds)), 1e-4)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["gemm", "strided conv", "max pool", "lstm"])
def test_compiled_in_half_floats(name):
    model, feeds = KERNELS[name](dtype="float16")
    _, *exact = interpret(*settled(KERNELS[name]()[0], {key: x.astype(F64) for key, x in feeds.items()}))
    assert_close(compiled_gradients(model, [feeds])[0][1:], map(np.float16, exact), 1e-2)


def attention(b, q, k, v, bias, scale, *, nan_to_zero):
    hidden = np.zeros((1, 1, 3, 5), bool)
    hidden[..., 0, 1:], hidden[..., 2, :] = True, nan_to_zero
    steps = ("mul", 1, 1), ("tanh", 0, 0), ("add", 0, 1), ("where", 2, 2)
    others = scale, bias, b.constant(hidden), b.constant(np.full((1,) * 4, -np.inf))
    return b.emit("attention", q, k, v, *others, steps=steps, nan_to_zero=nan_to_zero)


SHARED_HEADS = (2, 2, 3, 4), (2, 1, 4, 5), (2, 1, 5, 6), (1, 2, 3, 5), (1, 1, 1, 1)
BUILT = {
    "attention": (partial(attention, nan_to_zero=False), SHARED_HEADS),
    "attention with an empty row": (partial(attention, nan_to_zero=True), SHARED_HEADS),
}


def built(name):
    (function, shapes), builder = BUILT[name], Builder()
    xs = [builder.input(F64, shape) for shape in shapes]
    loss = probed([function(builder, *xs)])
    rng = np.random.default_rng(0)
    return builder.finish([loss, *gradients(loss, xs)]), [rng.normal(size=shape) for shape in shapes]


@pytest.mark.parametrize("name", BUILT)
def test_finite_differences_of_fused_primitives(name):
    assert_slopes(*built(name))


def test_a_packed_matmul_passes_its_gradient_through_the_weights():
    constants = {"w": np.arange(32, dtype=np.uint8).reshape(2, 2, 8), "s": np.float32([1, 2, 3, 4])}
    nodes = "y = com.microsoft.MatMulNBits<K=20, N=2, block_size=16, accuracy_level=4>(a, w, s)"
    model, feeds = case(nodes, np.eye(20), dtype="float", **constants)
    graph, inputs = settled(model, feeds, finish=lambda graph: graph)
    (weights,), (y,) = interpret(graph, inputs), graph.outputs  # of the identity
    assert y.op == "packed_dot"
    loss = ops.reduce(y * y.builder.constant([1, 10], y.dtype), "add", [0, 1], keepdims=False)
    found = interpret(y.builder.finish(gradients(loss, graph.inputs)), inputs)
    assert_close(found, [np.tile(weights @ np.float32([1, 10]), (20, 1))])


def test_dequantize_is_linear_in_its_scale():
    levels = np.arange(6, dtype=np.int8).reshape(2, 3)
    model, feeds = case("y = DequantizeLinear(k, a, z)", (3,), dtype="float", k=levels, z=np.int8([1, 2, 3]))
    graph, inputs = settled(model, feeds, finish=lambda graph: graph)
    loss = probed(graph.outputs)
    assert "dequantize" in [node.op for node in graph.nodes]
    found = interpret(loss.builder.finish(gradients(loss, graph.inputs)), inputs)
    assert_close(found, [np.float32(((levels - [1, 2, 3]) * np.cos(levels.astype(F64))).sum(0))])


WITHOUT_A_RULE = {
    "has no float operand": [x.name for x in (*sources.PRIMITIVES, *noise.PRIMITIVES)],
    "has no float result": ["not", "and", "or", "xor", "shl", "shr", "eq", "lt", "le"],
    "gives positions": [
        *("smallest", "sort_rows", "earlier_equal", "ranks"),
        *("pack_bits", "count_bits", "locate_bits", "suppress_boxes", "list_boxes"),
    ],
    "is flat": elementwise.ROUNDINGS,
    "reads bits or text": ["bitcast", *(x.name for x in text.PRIMITIVES)],
    "only the backward pass has it": ["windows", "cofactors", "attention_gradient"],
    "only generation has it": ["append_to_pages", "paged_attention"],
    "is refused": [
        "if",
        "loop",
        "scan",
        "fallback",
        *(x.name for x in (*sequences.PRIMITIVES, *classical.PRIMITIVES)),
    ],
}


def test_every_primitive_has_a_tested_rule_or_a_reason():
    assert sorted([*RULES, *(name for names in WITHOUT_A_RULE.values() for name in names)]) == sorted(
        PRIMITIVES
    )
    graphs = [settled(*make(), finish=simplified)[0] for make in (FORMULAS | KERNELS).values()]
    tested = {node.op for graph in graphs for node in graph.nodes} | {"attention", "dequantize", "packed_dot"}
    assert not RULES.keys() - tested


def slopes(nodes, *arrays, **options):
    """Of each element of `y`, were the loss their plain sum."""
    graph, inputs = settled(*case(nodes, *map(np.array, arrays), **options), finish=simplified)
    (y,) = graph.outputs
    loss = ops.reduce(y, "add", range(y.rank), keepdims=False)
    return [x.tolist() for x in interpret(y.builder.finish(gradients(loss, graph.inputs)), inputs)]


def test_kinks_follow_pytorch():
    assert slopes("y = Relu(a)", [-1, 0, 1]) == [[0, 0, 1]]
    assert slopes("y = LeakyRelu<alpha=0.5>(a)", [-1, 0, 1]) == [[0.5, 0.5, 1]]
    assert slopes("y = Abs(a)", [-1, 0, 1]) == [[-1, 0, 1]]
    assert slopes("y = Sign(a)", [-1, 0, 1]) == [[0, 0, 0]]
    assert slopes("y = Clip(a, k, l)", [-1, 0, 6, 7], k=0.0, l=6.0) == [[0, 1, 1, 0]]
    assert slopes("y = Max(a, b)", [1, 2, 3], [2, 2, 2]) == [[0, 0.5, 1], [1, 0.5, 0]]
    assert slopes("y = ReduceMin(a)", [1, 2, 1]) == [[0.5, 0, 0.5]]
    assert slopes("y = ReduceL2(a)", [0, 0]) == [[0, 0]]
    assert slopes("y = MaxPool<kernel_shape=[3], pads=[1, 1]>(a)", [[[0, 0, 0, 0]]]) == [[[[2, 1, 1, 0]]]]


def test_a_sample_on_a_pixels_centre_has_the_slope_towards_the_next_pixel():
    """A spatial transformer starts there, and so do a deformable convolution's offsets."""
    image = np.add.outer(np.arange(3) ** 2, 10 * np.arange(3) ** 2)[None, None]
    _, by_grid = slopes("y = GridSample<align_corners=1>(a, b)", image, np.zeros((1, 1, 1, 2)))
    assert np.ravel(by_grid).tolist() == [30, 3]
    *_, by_offset = slopes("y = DeformConv(a, b, c)", image, np.ones((1, 1, 1, 1)), np.zeros((1, 2, 3, 3)))
    assert np.array(by_offset)[0, :, 1, 1].tolist() == [3, 30]


@pytest.mark.parametrize("p", [1, 2])
def test_a_normalised_row_of_zeros_has_no_gradient(p):
    assert slopes(f"y = LpNormalization<p={p}>(a)", [0, 0]) == [[0, 0]]


def test_half_floats_accumulate_in_float32():
    model = "p = Mul(a, b) y = Cast<to=1>(p)"
    assert slopes(model, np.ones(5000), 1, dtype="float16")[1] == 5000  # in float16, ones add up to 2048


ATTENTION = """t = Transpose<perm=[0, 1, 3, 2]>(b) s = MatMul(a, t) z = Mul(s, k) m = Add(z, d)
    p = Softmax(m) y = MatMul(p, c)"""


def test_attention_stays_fused_in_the_forward_pass():
    shapes = (2, 2, 7, 16), (2, 2, 9, 16), (2, 2, 9, 16), (2, 7, 9)
    model, feeds = case(ATTENTION, *shapes, dtype="float", k=np.float32(0.25))
    forward = [
        node.op for node in optimise(settled(model, feeds)[0]).nodes if "gradient" not in node.origin.name
    ]
    assert (forward.count("attention"), forward.count("dot")) == (1, 0)
    _, *exact = interpret(*settled(*case(ATTENTION, *shapes, k=0.25)))
    assert_close(compiled_gradients(model, [feeds])[0][1:], map(np.float32, exact), 1e-4)


@pytest.mark.parametrize("depth", [4, 16], ids=["general", "fused"])
@pytest.mark.parametrize("hidden", [False, np.float32(-np.inf)], ids=["boolean", "additive"])
def test_a_query_that_sees_no_key_adds_no_gradient(depth, hidden):
    mask = np.full((3, 5), hidden)
    mask[1:] = 1
    model, feeds = case(
        "y = Attention(a, b, c, k)", *((1, 2, n, depth) for n in (3, 5, 5)), dtype="float", opset=23, k=mask
    )
    spelled = """t = Transpose<perm=[0, 1, 3, 2]>(b) s = MatMul(a, t) z = Mul(s, k) p = Softmax(z)
        o = MatMul(p, c) y = Mul(o, sees)"""
    shapes = (x.shape for x in feeds.values())
    _, *exact = interpret(*settled(*case(spelled, *shapes, k=depth**-0.5, sees=[[0.0], [1], [1]])))
    assert_close(compiled_gradients(model, [feeds])[0][1:], map(np.float32, exact), 1e-4)


@pytest.mark.parametrize(
    "nodes",
    [
        "r = MatMul(p, c) o = Concat<axis=1>(r, p)",
        "q = Mul(p, d) o = MatMul(q, c)",
        "q = Where(kept, p, zero) r = Div(q, half) o = MatMul(r, c)",
        'o = Einsum<equation="kd,qk->qd">(c, p)',
        "e = ReduceSum(c, last) o = MatMul(p, e)",
    ],
    ids=["read twice", "gated", "dropped", "einsum", "pooled"],
)
def test_nor_does_one_whose_softmax_is_not_fused(nodes):
    constants = {"zero": 0.0, "half": 0.5, "last": [1], "kept": np.arange(5) != 1}

    def gradients_with(first_row):
        mask = [[first_row] * 5, [0, 0, -np.inf, 0, 0], [0] * 5]
        text = f"s = MatMul(a, b) z = Add(s, mask) p = Softmax(z) {nodes} y = Where(sees, o, zero)"
        shapes, sees = [(3, 4), (4, 5), (5, 4), (1, 5)], [[False], [True], [True]]
        return interpret(*settled(*case(text, *shapes, mask=mask, sees=sees, **constants)))[1:]

    assert_close(gradients_with(-np.inf), gradients_with(0))


@pytest.mark.parametrize(
    ("nodes", "dtype"),
    [
        ("y = Attention(a, b, c, k)", "double"),
        ('o, "", "", p = Attention<qk_matmul_output_mode=3>(a, b, c, k) y = Concat<axis=3>(o, p)', "float"),
    ],
)
def test_nor_does_one_of_an_attention_node_that_is_not_fused(nodes, dtype):
    shapes, mask = [(1, 2, n, 4) for n in (3, 5, 5)], np.repeat([[False], [True], [True]], 5, 1)
    model, feeds = case(nodes, *shapes, dtype=dtype, opset=23, k=mask)
    _, by_queries, *others = compiled_gradients(model, [feeds])[0]
    assert not by_queries[:, :, 0].any()
    assert np.isfinite(others).all()


def test_frozen_operands_and_splits_cost_nothing():
    nodes = """h = MatMul(k, l) t = Transpose(a) p = MatMul(h, t)
        q, r = Split<num_outputs=2, axis=2>(p) y = Mul(q, r)"""
    graph = optimise(settled(*case(nodes, (6, 4), k=np.ones((2, 3, 5)), l=np.ones((5, 4))))[0])
    backward = [node for node in graph.nodes if node.origin.name.endswith(" (gradient)")]
    assert [node.output.shape[-2:] for node in backward if node.op == "dot"] == [(6, 4)]
    assert not {"pad", "reduce"} & {node.op for node in backward}


@pytest.mark.parametrize(
    ("nodes", "culprit"),
    [
        ("q = QuantizeLinear(a, k) y = DequantizeLinear(q, k)", "QuantizeLinear node .* quantises"),
        ("q = QuantizeLinear(a, k) d = DequantizeLinear(q, k) y = Add(a, d)", "QuantizeLinear node"),
        ("q = QuantizeLinear<output_dtype=22>(a, k) y = DequantizeLinear(q, k)", "QuantizeLinear node"),
        ("q = Cast<to=17>(a) y = Cast<to=1>(q)", "Cast node .* quantises"),
        ("q, s, z = DynamicQuantizeLinear(a) y = DequantizeLinear(q, s, z)", "DynamicQuantizeLinear node"),
        (
            """s = ReduceSum(a) m = Less(s, k)
            y = If(m) <then_branch = t () => (u) { u = Exp(a) }, else_branch = e () => (v) { v = Neg(a) }>""",
            "If node .* has no gradient",
        ),
    ],
)
def test_an_operator_with_no_gradient_is_named(nodes, culprit):
    model, _ = case(nodes, (3,), dtype="float", k=np.float32(0.1))
    file = ModelFile(Source(model.SerializeToString()))
    with pytest.raises(stolon.ModelError, match=f"{culprit}.*Freezing the weights before it"):
        differentiated(lower(file, file.signature().inputs))


@pytest.mark.parametrize(
    ("use", "expected"),
    [("m = Greater(d, k) y = Where(m, a, k)", [0, 1]), ("f = Floor(d) y = Mul(f, a)", [0, 2])],
)
def test_a_quantiser_that_no_gradient_would_pass_is_allowed(use, expected):
    nodes = f"q = QuantizeLinear(a, k) d = DequantizeLinear(q, k) {use}"
    assert slopes(nodes, [0.1, 2.5], dtype="float", k=np.float32(0.5)) == [expected]


def test_the_sum_of_an_inputs_gradients_is_credited_to_its_first_reader():
    graph, _ = settled(*case("p = Gather(a, k) q = Exp(a) y = Concat<axis=0>(p, q)", (3, 2), k=[0, 2]))
    assert graph.outputs[1].node.origin == ("p (gradient)", "Gather")


def test_a_long_chain_needs_no_recursion():
    builder = Builder()
    y = x = builder.input(F64, ())
    for _ in range(3000):
        y = -y
    assert interpret(builder.finish(gradients(y, [x])), [np.array(2.0)]) == [1]


def random_case(seed, dtype, monkeypatch):
    monkeypatch.setattr(random_graphs, "DTYPES", (dtype,))
    monkeypatch.setattr(random_steps, "DTYPES", (dtype,))
    # These make integers, from which the other steps would go on in float32.
    rough = random_steps.compare, random_steps.arg_extreme
    sketch = random_graphs.Sketch(seed, [step for step in random_steps.STEPS if step not in rough])
    return sketch.model(), sketch.feeds if sketch.symbols else sketch.feeds[:1]


@pytest.mark.parametrize("seed", range(GRAPHS))
def test_finite_differences_of_a_random_graph(seed, monkeypatch):
    model, runs = random_case(seed, "float64", monkeypatch)
    for feeds in runs:
        assert_slopes(*settled(model, feeds))


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(GRAPHS))
def test_compiled_random_graph(seed, monkeypatch):
    model, runs = random_case(seed, "float32", monkeypatch)
    for feeds, found in zip(runs, compiled_gradients(model, runs), strict=True):
        for got, wanted in zip(found[1:], interpret(*settled(model, feeds))[1:], strict=True):
            np.testing.assert_allclose(got, wanted, atol=1e-3 * np.abs(wanted).max(initial=1), strict=True)

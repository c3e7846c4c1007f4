"""Small sound models for `mutations.py` to damage, each with its feeds."""

import warnings
from collections import defaultdict
from functools import cache
from typing import NamedTuple

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

from tests.helpers.models import parse


class Original(NamedTuple):
    model: onnx.ModelProto
    feeds: dict


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def octets(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def original(nodes, feeds, functions="", **weights):
    """The outputs are `y`, `y1` and so on. Their types are left to be found."""
    model = parse(f"g () => () {{ {nodes} }} {functions}".replace("ms.", "com.microsoft."), **weights)
    model.opset_import.add(domain="local", version=1)
    for name, array in feeds.items():
        code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, code, array.shape))
    results = (name for node in model.graph.node for name in node.output if name.startswith("y"))
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in results)
    return Original(model, feeds)


SCALES = {"s": np.float32(0.0213), "t": np.float32(0.0371), "z": np.uint8(117)}
HEADER = '<domain: "local", opset_import: ["" : 21, "local" : 1]>'

ORIGINALS = {
    "image": original(
        """c = Conv <pads = [1, 1, 1, 1], strides = [1, 1], dilations = [1, 1], group = 1> (x, w, b)
        p = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (c)
        r = Resize <mode = "linear"> (p, "", scales)
        m = ReduceMean <keepdims = 0> (r, axes)
        y = Softmax <axis = 1> (m)""",
        {"x": normal(2, 2, 5, 5)},
        w=normal(3, 2, 3, 3),
        b=normal(3),
        scales=np.float32([1, 1, 2, 2]),
        axes=[2, 3],
    ),
    "decoder": original(
        """d = Conv <group = 4, pads = [1, 1, 1, 1]> (x, w)
        u = ConvTranspose <strides = [2, 2], output_padding = [1, 0]> (d, v)
        n = InstanceNormalization(u, g, g)
        y = AveragePool <kernel_shape = [3, 2], ceil_mode = 1, pads = [1, 0, 1, 0]> (n)""",
        {"x": normal(1, 4, 4, 3)},
        w=normal(4, 1, 3, 3),
        v=normal(4, 2, 2, 3),
        g=normal(2),
    ),
    "text": original(
        """e = Gather <axis = 0> (w, x)
        n = LayerNormalization <axis = -1, epsilon = 1e-5> (e, scale)
        t = Transpose <perm = [0, 2, 1]> (n)
        s = MatMul(n, t)
        a = Softmax <axis = -1> (s)
        y = MatMul(a, e)""",
        {"x": np.int64([[0, 1, 2], [3, 4, 0]])},
        w=normal(5, 4),
        scale=normal(4),
    ),
    "views": original(
        """r = Reshape(x, shape)
        s = Slice(r, starts, ends)
        t = Tile(s, ends)
        p = Pad <mode = "reflect"> (t, pads)
        a, b = Split <axis = 1, num_outputs = 2> (p)
        c = Concat <axis = 0> (a, b)
        v, y1 = TopK <axis = 0> (c, k)
        y = Cast <to = 6> (v)""",
        {"x": 9 * normal(2, 6)},
        shape=[3, -1],
        starts=[0, 1],
        ends=[2, 3],
        pads=[1, 1, 1, 1],
        k=[2],
    ),
    "indices": original(
        """p = Greater(x, zero) n = NonZero(p) at = Transpose(n) v = GatherND(x, at)
        c = CumSum(v, axis) s = ScatterND <reduction = "add"> (x, at, c)
        y = GatherElements <axis = 1> (s, picks)""",
        {"x": normal(3, 4)},
        zero=np.float32(0),
        axis=0,
        picks=[[0, 3], [-1, 2], [1, 1]],
    ),
    "sizes": original(
        """s = Shape(x) n = Gather(s, one) r = Range(zero, n, one) f = Cast <to = 1> (r) e = Expand(f, s)
        h = Div(s, halves) o = ConstantOfShape(h) y1 = Unsqueeze(o, axes) y = Gemm <transB = 1> (x, e)""",
        {"x": normal(4, 6)},
        zero=0,
        one=1,
        halves=[2, 2],
        axes=[0],
    ),
    "recurrent": original(
        """a, y1 = LSTM <hidden_size = 2> (x, w, r, b, lengths) s = Squeeze(a, axes)
        y = GRU <hidden_size = 1, direction = "bidirectional"> (s, u, v)""",
        {"x": normal(3, 2, 4), "lengths": np.int32([3, 2])},
        w=normal(1, 8, 4),
        r=normal(1, 8, 2),
        b=normal(1, 16),
        axes=[1],
        u=normal(2, 3, 2),
        v=normal(2, 3, 1),
    ),
    "branch": original(
        """w = Constant <value = float[3] {1, 2, 3}> () m = ReduceMax <keepdims = 0> (x) c = Less(m, bar)
        y = If (c) <
            then_branch = a () => (float[3] t) { t = Add(x, w) },
            else_branch = b () => (float[3] e) { e = LeakyRelu <alpha = 0.5> (x) }
        >""",
        {"x": normal(3)},
        bar=np.float32(1),
    ),
    "loops": original(
        """y, rows = Loop (trips, go, x) <body = b (int64 i, bool c, float[N] v) => (bool d, float[N] u, r) {
            d = Identity(c) u = MatMul(v, w) r = Gather(w, i)
        }>
        y1, y2 = Scan (x, rows) <num_scan_inputs = 1, body = s (float[N] sum, float[N] row) => (new, out) {
            new = Add(sum, row) out = Tanh(new)
        }>""",
        {"x": normal(3)},
        trips=3,
        go=True,
        w=normal(3, 3),
    ),
    "functions": original(
        "a = local.Twice <slope = 0.5> (x, w) y = local.Layer(a, w)",
        {"x": normal(2, 3)},
        f"""{HEADER} Layer <slope: float = 0.1> (a, b) => (c) {{
            p = MatMul(a, b) c = LeakyRelu <alpha: float = @slope> (p)
        }}
        {HEADER} Twice <slope> (a, b) => (c) {{
            h = local.Layer <slope: float = @slope> (a, b) c = local.Layer(h, b)
        }}""",
        w=normal(3, 3),
    ),
    "sequences": original(
        """s = SplitToSequence <axis = 1> (x, parts) t = SequenceInsert(s, x, at) u = SequenceErase(t)
        m = SequenceMap (u) <body = b (float[A, B] e) => (float[A, B] r) { r = Neg(e) }>
        y = ConcatFromSequence <axis = 1> (m) y1 = SequenceAt(t, at)""",
        {"x": normal(2, 5)},
        parts=[2, 3],
        at=1,
    ),
    "quantised": original(
        """q = QuantizeLinear(x, s, z) c = QLinearConv <pads = [1, 1, 1, 1]> (q, s, z, w, s, z, t, z)
        a = ms.QLinearAdd(c, t, z, q, s, z, t, z)
        p = ms.QLinearAveragePool <kernel_shape = [2, 2]> (a, t, z, s, z)
        f = Flatten(p) y1 = ms.QGemm <transB = 1> (f, t, z, m, s, z) y = DequantizeLinear(f, t, z)""",
        {"x": normal(1, 2, 3, 3)},
        w=octets(2, 2, 3, 3),
        m=octets(3, 8),
        **SCALES,
    ),
    "packed": original(
        """e = ms.GatherBlockQuantized <bits = 4, block_size = 16> (table, x, steps)
        y = ms.MatMulNBits <K = 32, N = 5, bits = 4, block_size = 16> (e, w, scales, zeros)
        y1 = ms.DynamicQuantizeMatMul(e, m, s, z)""",
        {"x": np.int64([[0, 6], [-2, 3]])},
        table=octets(7, 16),
        steps=normal(7, 2),
        w=octets(5, 2, 8),
        scales=normal(5, 2),
        zeros=octets(5, 1),
        m=octets(32, 3),
        **SCALES,
    ),
    "fused encoder": original(
        """e, lengths = ms.EmbedLayerNormalization(x, "", words, places, "", g, g, mask)
        a = ms.Attention <num_heads = 2> (e, w, b, lengths)
        n = ms.SkipLayerNormalization(a, e, g, g) y = ms.BiasGelu(n, g)""",
        {"x": np.int32([[1, 4, 2], [0, 3, 3]]), "mask": np.int32([[1, 1, 0], [1, 1, 1]])},
        words=normal(5, 8),
        places=normal(6, 8),
        g=normal(8),
        w=normal(8, 24),
        b=normal(24),
    ),
    "fused decoder": original(
        """y, y1, y2 = ms.GroupQueryAttention <num_heads = 2, kv_num_heads = 1, do_rotary = 1>
            (x, "", "", past, past, last, total, cos, cos)
        r = ms.RotaryEmbedding(x, at, cos, cos) y3 = ms.MultiHeadAttention <num_heads = 4> (r, x, x)""",
        {
            "x": normal(1, 1, 64),
            "past": normal(1, 1, 3, 16),
            "last": np.int32([3]),
            "total": np.array(4, np.int32),
        },
        cos=normal(6, 8),
        at=[2],
    ),
}


@cache
def standard_cases():
    """The onnx package's small node cases, in a list for each operator."""
    with warnings.catch_warnings(action="ignore"):  # they overflow on purpose
        cases = sorted(load_model_tests(kind="node"), key=lambda case: case.name)
    by_operator = defaultdict(list)
    for case in cases:
        names = [info.name for info in case.model.graph.input]
        feeds = dict(zip(names, map(_plain, case.data_sets[0][0]), strict=True))
        if "expanded" not in case.name and all(getattr(x, "size", 0) <= 4096 for x in feeds.values()):
            by_operator[case.model.graph.node[-1].op_type].append(Original(case.model, feeds))
    return list(by_operator.values())


def _plain(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return value if value is None or isinstance(value, list) else np.asarray(value)

"""Small sound models for `mutations.py` to damage, each with its feeds."""

import warnings
from collections import defaultdict
from functools import cache
from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

from tests.helpers.ml_nodes import model_of, tensor
from tests.helpers.models import parse


class Original(NamedTuple):
    model: onnx.ModelProto
    feeds: dict


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def octets(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def original(nodes, feeds, functions="", opset=21, **weights):
    """The outputs are `y`, `y1` and so on. Their types are left to be found."""
    model = parse(f"g () => () {{ {nodes} }} {functions}".replace("ms.", "com.microsoft."), opset, **weights)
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


def named_trees(op_type, votes, depth, dtype=np.float32, **attributes):
    """Three full trees. Small ones are scanned and larger ones walked, which are different kernels."""
    trees, ids = np.divmod(np.arange(3 * (2 ** (depth + 1) - 1)), 2 ** (depth + 1) - 1)
    is_leaf, x = ids >= 2**depth - 1, normal(37, 4).astype(dtype)
    x[::5, 1] = np.nan
    attributes |= {
        "nodes_treeids": trees,
        "nodes_nodeids": ids,
        "nodes_modes": np.where(
            is_leaf, "LEAF", np.resize(["BRANCH_LEQ", "BRANCH_GT", "BRANCH_EQ"], len(ids))
        ),
        "nodes_featureids": (ids + trees) % 4,
        "nodes_values": normal(len(ids)),
        "nodes_truenodeids": np.where(is_leaf, 0, 2 * ids + 1),
        "nodes_falsenodeids": np.where(is_leaf, 0, 2 * ids + 2),
        "nodes_missing_value_tracks_true": ids % 2,
        f"{votes}_treeids": trees[is_leaf].repeat(2),
        f"{votes}_nodeids": ids[is_leaf].repeat(2),
        f"{votes}_ids": np.arange(2 * is_leaf.sum()) % 3,
        f"{votes}_weights": normal(2 * is_leaf.sum()),
    }
    return Original(model_of(op_type, x, **attributes), {"x": x})


def indexed_trees(depth, dtype, **attributes):
    """Two full trees, whose roots test for membership."""
    branches, x = 2**depth - 1, (2 * normal(37, 4)).round().astype(dtype)
    trees, ids = np.divmod(np.arange(2 * branches), branches)
    for side, child in {"true": 2 * ids + 1, "false": 2 * ids + 2}.items():
        is_leaf = child >= branches
        positions = np.where(is_leaf, trees * (branches + 1) + child - branches, trees * branches + child)
        attributes |= {f"nodes_{side}nodeids": positions, f"nodes_{side}leafs": is_leaf.astype(int)}
    attributes |= {
        "n_targets": 3,
        "tree_roots": [0, branches],
        "nodes_modes": tensor(np.where(ids, ids % 6, 6), np.uint8),
        "nodes_featureids": (ids + trees) % 4,
        "nodes_splits": tensor(normal(len(ids)), dtype),
        "membership_values": tensor([1, 2, np.nan, -1, 0, 3, np.nan], dtype),
        "leaf_targetids": np.arange(2 * branches + 2) % 3,
        "leaf_weights": tensor(normal(2 * branches + 2), dtype),
    }
    return Original(model_of("TreeEnsemble", x, 5, **attributes), {"x": x})


TREES = {
    "small regressor": named_trees("TreeEnsembleRegressor", "target", 2, n_targets=3, base_values=normal(3)),
    "deep regressor": named_trees(
        "TreeEnsembleRegressor", "target", 6, n_targets=3, aggregate_function="MAX"
    ),
    "small classifier": named_trees(
        "TreeEnsembleClassifier", "class", 1, np.float64, classlabels_strings=["a", "b", "c"]
    ),
    "deep classifier": named_trees(
        "TreeEnsembleClassifier", "class", 5, classlabels_int64s=[4, 5, 6], post_transform="SOFTMAX"
    ),
    "small ensemble": indexed_trees(2, np.float64, aggregate_function=1, post_transform=0),
    "deep ensemble": indexed_trees(6, np.float32, aggregate_function=0, post_transform=0),
}


def n_bits(rows, bits, block, more="", operands="", depth=64, columns=19, **weights):
    blocks = -(-depth // block)
    return original(
        f"""y = ms.MatMulNBits <K = {depth}, N = {columns}, bits = {bits}, block_size = {block} {more}>
            (x, w, scales {operands})""",
        {"x": normal(rows, depth)},
        w=octets(columns, blocks, block * bits // 8),
        scales=normal(columns, blocks),
        **weights,
    )


def gguf(name, elements, size):
    """The payload's bytes are small, so that its scales are finite."""
    return original(
        f"""w = DequantizePacked <format = "gguf:{name}", shape = [3, {elements}]> (payload)
        t = Transpose(w) y = MatMul(x, t)""",
        {"x": normal(2, elements)},
        opset=29,
        payload=octets(3 * size) % 60,
    )


PACKED = {
    "four bits": n_bits(1, 4, 32, operands=", zeros", zeros=octets(19, 1)),
    "eight bits": n_bits(9, 8, 16, operands=', "", "", bias', depth=40, bias=normal(19)),
    "two bits": n_bits(3, 2, 32),
    "float zero points": n_bits(2, 4, 16, operands=", zeros", zeros=normal(19, 4)),
    "integer products": n_bits(5, 4, 32, ", accuracy_level = 4"),
    "rows out of order": n_bits(
        2, 4, 32, operands=", zeros, g_idx", zeros=octets(19, 1), g_idx=np.arange(64, dtype=np.int32) % 2
    ),
    "tied table": original(
        """flat = Reshape(w, shape)
        e = ms.GatherBlockQuantized <bits = 4, block_size = 32, gather_axis = 0, quantize_axis = 1>
            (flat, x, scales, zeros)
        y = ms.MatMulNBits <K = 64, N = 19, bits = 4, block_size = 32> (e, w, scales, zeros)""",
        {"x": np.int64([[0, 18, -19]])},
        w=octets(19, 2, 16),
        shape=[19, 32],
        scales=normal(19, 2),
        zeros=octets(19, 1),
    ),
    "table of nibbles": original(
        """y = ms.GatherBlockQuantized <block_size = 16, gather_axis = 0, quantize_axis = 1>
            (table, x, scales, zeros)""",
        {"x": np.int32([6, 0, -1])},
        table=(octets(7, 32) % 8).astype(ml_dtypes.int4),
        scales=normal(7, 2),
        zeros=(octets(7, 2) % 8).astype(ml_dtypes.int4),
    ),
    "blocks of nibbles": original(
        "d = DequantizeLinear <axis = 0, block_size = 32> (w, scales, zeros) y = MatMul(x, d)",
        {"x": normal(3, 64)},
        w=(octets(64, 18) % 16).astype(ml_dtypes.uint4),
        scales=normal(2, 18),
        zeros=(octets(2, 18) % 16).astype(ml_dtypes.uint4),
    ),
    "blocks of bytes": original(
        """d = DequantizeLinear <axis = 1, block_size = 16> (w, scales)
        e = Gather(d, x) y = Gemm <transB = 1> (e, d)""",
        {"x": np.int64([4, -5])},
        w=octets(5, 40).view(np.int8),
        scales=normal(5, 3),
    ),
    "bitsandbytes": original(
        "y = ms.MatMulBnb4 <K = 24, N = 5, block_size = 16, quant_type = 1> (x, w, scales)",
        {"x": normal(2, 24)},
        w=octets(60),
        scales=normal(8),
    ),
}
# ONNX Runtime lacks their operator.
GGUF = {"q4_0": gguf("q4_0", 32, 18), "q5_1": gguf("q5_1", 32, 24), "q6_k": gguf("q6_k", 256, 210)}

# Each has too many turns to be unrolled, or a condition that is computed.
CONTROL_FLOW = {
    "growing loop": original(
        """y, y1 = Loop (trips, go, x) <body = b (int64 i, bool c, float[] v) => (bool d, float[] u, r) {
            d = Identity(c) at = Unsqueeze(i, axes) e = Gather(w, at) u = Concat <axis = 0> (v, e)
            r = Gather(u, i)
        }>""",
        {"x": normal(3), "trips": np.array(20)},
        go=True,
        axes=[0],
        w=normal(20),
    ),
    "shrinking loop": original(
        """y = Loop (trips, go, x) <body = b (int64 i, bool c, float[] v) => (bool d, float[] u) {
            u = Slice(v, starts, ends) n = Size(u) d = Greater(n, least)
        }>""",
        {"x": normal(24)},
        trips=40,
        go=True,
        starts=[1],
        ends=[99],
        least=2,
    ),
    "nested loops": original(
        """y = Loop (trips, go, x) <body = a (int64 i, bool c, float[] v) => (bool d, float[] u) {
            d = Identity(c)
            u = Loop (i, go, v) <body = b (int64 j, bool e, float[] s) => (bool f, float[] t) {
                f = Identity(e) at = Unsqueeze(j, axes) new = Gather(w, at) t = ScatterElements(s, at, new)
            }>
        }>""",
        {"x": normal(17), "trips": np.array(18)},
        go=True,
        axes=[0],
        w=normal(17),
    ),
    "list in a loop": original(
        """empty = SequenceEmpty <dtype = 1> ()
        all = Loop (trips, go, empty) <body = b (int64 i, bool c, seq(float[]) old)
            => (bool d, seq(float[]) new) { d = Identity(c) r = Gather(x, i) new = SequenceInsert(old, r) }>
        y = ConcatFromSequence <axis = 0, new_axis = 1> (all) y1 = SequenceAt(all, at)""",
        {"x": normal(18, 3), "trips": np.array(18)},
        go=True,
        at=-2,
    ),
    "scan": original(
        """y, y1 = Scan (start, x, picks) <
            num_scan_inputs = 2, scan_input_axes = [1, 0], scan_input_directions = [1, 0],
            scan_output_axes = [1], scan_output_directions = [1],
            body = b (float[] old, float[] column, int64[] pick) => (new, out) {
                row = Gather(w, pick) p = MatMul(old, w) new = Sum(p, row, column) out = Tanh(new)
            }>""",
        {"x": normal(3, 19), "picks": np.arange(19) % 3},
        start=normal(3),
        w=normal(3, 3) / 3,
    ),
    "branches of two sizes": original(
        """m = ReduceMax <keepdims = 0> (x) c = Greater(m, bar)
        z = If (c) <
            then_branch = a () => (float[] t) { t = Tile(x, repeats) },
            else_branch = b () => (float[] e) { e = Gather(x, picks) }
        >
        y = Gather(z, picks)""",
        {"x": normal(5)},
        bar=np.float32(-1),
        repeats=[2],
        picks=[4, -5],
    ),
}

SELECTION = {
    "few of many": original(
        "y, y1 = TopK <axis = 0, largest = 0> (x, k)", {"x": normal(21, 5).round()}, k=[3]
    ),
    "many of many": original("y, y1 = TopK <axis = -1> (x, k)", {"x": normal(2, 150)}, k=[37]),
    "unique": original("y, y1, y2, y3 = Unique <sorted = 1> (x)", {"x": octets(45).astype(np.int64) % 9}),
    "unique rows": original("y, y1 = Unique <axis = 0, sorted = 1> (x)", {"x": normal(19, 2).round()}),
    "compress": original(
        "y = Compress <axis = 1> (x, keep) y1 = NonZero(y)",
        {"x": normal(3, 70).round(), "keep": octets(70) > 99},
    ),
    "boxes": original(
        """y = NonMaxSuppression <center_point_box = 0> (x, scores, most, overlap, least)
        picks = Gather <axis = 1> (y, last) y1 = Gather <axis = 1> (x, picks)""",
        {"x": normal(2, 21, 4), "scores": normal(2, 3, 21)},
        most=[5],
        overlap=np.float32([0.3]),
        least=np.float32([0]),
        last=2,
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

"""The com.microsoft operators, against ONNX Runtime."""

import re

import numpy as np
import onnx
import pytest

import stolon
from tests.helpers.contrib_nodes import U8, agree, assert_halves_agree, model_of, normal, octets
from tests.helpers.models import assert_close, optimised, run_onnxruntime

FLOAT, INT32 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT32


def assert_one_attention(model):
    kinds = [node.op for node in optimised(model).nodes]
    assert (kinds.count("attention"), kinds.count("exp")) == (1, 0)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = ms.Gelu(x)",
        "y = ms.BiasGelu(x, b)",
        "y = ms.FastGelu(x, b) y1 = ms.FastGelu(x)",
        "y = ms.QuickGelu(x) y1 = ms.QuickGelu<alpha=1.0>(x)",
        "y, y1 = SimplifiedLayerNormalization<epsilon=0.1>(x, g)",
        'y, "", "", y1 = ms.SkipLayerNormalization<epsilon=0.1>(x, skip, g, b, g)',
        "y = ms.SkipLayerNormalization(x, x, g)",
        'y, "", "", y1 = ms.SkipSimplifiedLayerNormalization(x, skip, g, b)',
    ],
)
def test_layers(run, nodes):
    agree(run, nodes, {"x": normal(2, 3, 8), "skip": normal(1, 3, 8)}, g=normal(8), b=normal(8, seed=1))


@pytest.mark.parametrize("inputs", ["x, s, w, p, t, g, g, m", 'x, "", w, p, "", g, g, "", at'])
def test_embeddings(run, inputs):
    feeds = {
        "x": [[1, 4, 2], [0, 3, 3]],
        "s": [[0, 1, 1], [0, 0, 1]],
        "m": [[1, 1, 0], [1, 1, 1]],
        "at": [[2, 0, 5]],
    }
    feeds = {name: np.int32(value) for name, value in feeds.items()}
    tables = {"w": normal(5, 8), "p": normal(6, 8), "t": normal(2, 8), "g": normal(8)}
    agree(run, f"y, y1, y2 = ms.EmbedLayerNormalization({inputs})", feeds, [FLOAT, INT32, FLOAT], **tables)


@pytest.mark.parametrize("segments", [True, False])
def test_quantised_embeddings(run, segments):
    feeds = {"x": [[1, 4, 2], [0, 3, 3]], "s": [[0, 1, 1], [0, 0, 1]], "m": [[1, 1, 0], [1, 1, 1]]}
    feeds = {name: np.int32(value) for name, value in feeds.items()}
    tables = {"w": octets(5, 8), "p": octets(6, 8), "t": octets(2, 8), "g": octets(8), "b": octets(8, seed=1)}
    for index, name in enumerate("wptgb"):
        tables |= {f"{name}s": np.float32(0.01 + index / 100), f"{name}z": U8(100 + 9 * index)}
    inputs = "x, s, w, p, t, g, b, m, ws, ps, ts, gs, bs, wz, pz, tz, gz, bz"
    inputs = inputs if segments else re.sub(r"\b(s|t|ts|tz)\b", '""', inputs)
    agree(run, f"y, y1 = ms.QEmbedLayerNormalization({inputs})", feeds, [FLOAT, INT32], **tables)


def test_gemm_fast_gelu_is_its_two_halves(run):
    feeds, constants = {"x": normal(2, 3, 4)}, {"w": normal(4, 5), "b": normal(5)}
    expected = run_onnxruntime(model_of("p = MatMul(x, w) y = ms.FastGelu(p, b)", feeds, **constants), feeds)
    assert_close(run(model_of("y = ms.GemmFastGelu(x, w, b)", feeds, **constants), feeds), expected)


def test_forerunners_of_standard_operators(run):
    nodes = """y = ms.GridSample<mode="bilinear", padding_mode="border">(x, grid) y1 = ms.Trilu<upper=0>(x)
        y2 = ms.GatherND(x, at) y3 = ms.ExpandDims(x, axis) y4 = ms.Range(start, limit)
        y5 = ms.TransposeMatMul<transB=1>(x, x)"""
    constants = {
        "at": np.int64([[1, 2]]),
        "axis": np.int32(-2),
        "start": np.float32(2),
        "limit": np.float32(6),
    }
    agree(run, nodes, {"x": normal(2, 3, 4, 5), "grid": normal(2, 3, 3, 2)}, **constants)


@pytest.mark.parametrize(
    ("attributes", "a", "b"),
    [
        ("alpha=0.5, transB=1", (2, 3, 4), (5, 4)),
        ("transA=1", (4,), (4, 5)),
        ("transBatchA=1, transBatchB=1, transA=1", (4, 2, 6, 3), (4, 2, 6, 5)),
    ],
)
def test_fused_matmul(run, attributes, a, b):
    agree(run, f"y = ms.FusedMatMul<{attributes}>(x, b)", {"x": normal(*a), "b": normal(*b)})


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("zeros", ['""', "packed", "real"])
def test_n_bit_weights(run, bits, zeros):
    nodes = f'y = ms.MatMulNBits<K=40, N=5, bits={bits}, block_size=16>(x, w, s, {zeros}, "", b)'
    given = {"packed": octets(5, -(-3 * bits // 8)), "real": normal(5, 3, seed=1)}
    w, s, b, feeds = octets(5, 3, 2 * bits), normal(5, 3), normal(5), {"x": normal(2, 3, 40)}
    if zeros != "real":
        agree(run, nodes, feeds, w=w, s=s, b=b, **given)
        return
    # ONNX Runtime takes zero points that are floats at only some widths.
    levels = ((w[..., None] >> U8(range(0, 8, bits))) & (2**bits - 1)).reshape(5, 3, 16)
    weights = ((levels - given["real"][..., None]) * s[..., None]).reshape(5, 48)[:, :40]
    assert_close(run(model_of(nodes, feeds, w=w, s=s, b=b, **given), feeds), [feeds["x"] @ weights.T + b])


@pytest.mark.parametrize(("kind", "k", "n"), [(0, 32, 4), (1, 32, 4), (1, 21, 5)])
def test_bitsandbytes_weights(run, kind, k, n):
    node = f"ms.MatMulBnb4<K={k}, N={n}, block_size=16, quant_type={kind}>"
    feeds = {"x": np.eye(k, dtype=np.float32)[None]}
    constants = {"w": octets(-(-k * n // 2)), "s": normal(-(-k * n // 16))}
    agree(run, f"y = {node}(x, w, s)", feeds, **constants)


@pytest.mark.parametrize(("size", "spare_bytes"), [(512, 0), (511, 1 << 22)])
def test_large_bitsandbytes_weights_become_a_constant(monkeypatch, size, spare_bytes):
    """With whole blocks, the weights earn all that folding them spends, so a model may be of any size."""
    monkeypatch.setattr("stolon.ir.folding.MOST_FOLDED_BYTES", spare_bytes)
    nodes = f"y = ms.MatMulBnb4<K={size}, N={size}, block_size=64, quant_type=1>(x, w, s)"
    model = model_of(nodes, {"x": normal(1, 2, size)}, w=octets(-(-(size**2) // 2)), s=normal(4096))
    (product,) = (node for node in optimised(model).nodes if node.op == "dot")
    assert product.inputs[1].op == "constant"


def test_bitsandbytes_weights_with_half_floats(run):
    nodes = "y = ms.MatMulBnb4<K=32, N=4, block_size=16, quant_type=1>(x, w, s)"
    assert_halves_agree(run, nodes, {"x": normal(2, 3, 32)}, w=octets(64), s=normal(8))


def test_n_bit_weights_in_shuffled_blocks(run):
    nodes = 'y = ms.MatMulNBits<K=32, N=5, block_size=16>(x, w, s, "", g)'
    constants = {"w": octets(5, 2, 8), "s": normal(10), "g": np.int32([0, 1] * 16)}
    agree(run, nodes, {"x": normal(3, 32)}, **constants)


def test_large_n_bit_weights_stay_a_packed_constant():
    nodes = "y = ms.MatMulNBits<K=512, N=512, block_size=32>(x, w, s, z)"
    model = model_of(nodes, {"x": normal(1, 512)}, w=octets(512, 16, 16), s=normal(512, 16), z=octets(512, 8))
    (product,) = (node for node in optimised(model).nodes if node.op == "packed_dot")
    assert product.inputs[1].array.nbytes == 512 * 512 // 2


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("zeros", ["", ", z"])
def test_gathering_from_blocks(run, bits, zeros):
    nodes = f"y = ms.GatherBlockQuantized<bits={bits}, block_size=16>(w, x, s{zeros})"
    constants = {"w": octets(7, 6 * bits), "s": normal(7, 3), "z": octets(7, -(-3 * bits // 8))}
    agree(run, nodes, {"x": np.int64([[0, 6], [-2, 3]])}, [FLOAT], **constants)


QUANTISED = {
    "s": np.float32(0.0213),
    "t": np.float32(0.0371),
    "fine": np.float32(1 / 256),
    "columns": normal(6),
}
QUANTISED |= {"z": U8(117), "nought": U8(0), "m": octets(5, 6), "bias": np.int32([9000] * 5)}


@pytest.mark.parametrize(
    "nodes",
    [
        "y = ms.QLinearAdd(x, s, z, b, t, z, t, z)",
        "y = ms.QLinearMul(x, s, z, b, s, nought, t, z)",
        "y = ms.QLinearSigmoid(x, s, z, fine, nought)",
        "y = ms.QLinearLeakyRelu<alpha=0.3>(x, s, z, t, z)",
        "y = ms.QLinearSoftmax<opset=13, axis=1>(x, s, z, fine, nought)",
        "y = ms.QLinearSoftmax<opset=11, axis=2>(x, s, z, fine, nought)",
        "y = ms.QLinearSoftmax<opset=11>(x, s, z, fine, nought)",
        "y = ms.QLinearGlobalAveragePool<channels_last=1>(x, s, z, t, z)",
        "y = ms.QLinearAveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(x, s, z, t, z)",
        "y = ms.QLinearConcat<axis=1>(t, z, x, s, z, b, t, z)",
        "c = Less(x, b) y = ms.QLinearWhere(c, x, s, z, b, t, z, t, z)",
        "y = ms.QGemm<transB=1, alpha=0.1>(m, s, z, m, s, z, bias, t, z)",
    ],
)
def test_quantised_operators(run, nodes):
    agree(run, nodes, {"x": octets(2, 3, 4, 5), "b": octets(2, 3, 4, 5, seed=1)}, **QUANTISED)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = ms.QGemm<transA=1>(m, s, z, m, t, z)",
        "y = ms.MatMulIntegerToFloat(x, m, s, t, z, z, columns)",
        "f = ms.DequantizeLinear(x, s, z) y = ms.DynamicQuantizeMatMul(f, m, t, z, columns)",
    ],
)
def test_quantised_products_that_give_floats(run, nodes):
    agree(run, nodes, {"x": octets(2, 4, 5)}, [FLOAT], **QUANTISED)


MASKS = [
    np.int32([7, 5]),
    np.int32([7, 6, 0, 2]),
    np.int32([7, 5, 0, 4, 8, 0, 7, 14]),
    np.int32([[1], [0]]),
    np.int32([[0]]),
    np.int32([[1] * 7, [1, 0, 1, 1, 1, 0, 0]]),
    np.int32([[0] * 7, [0] * 5 + [1] * 2]),
    np.int32(normal(2, 4, 7) > -1),
]


@pytest.mark.sweep
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("causal", [0, 1])
def test_attention(run, mask, causal):
    nodes = (
        f"y, y1 = ms.Attention<num_heads=2, unidirectional={causal}, mask_filter_value=-30.0>(x, w, b, m, p)"
    )
    feeds = {"x": normal(2, 4, 6), "m": mask, "p": normal(2, 2, 2, 3, 4)}
    assert_one_attention(agree(run, nodes, feeds, w=normal(6, 24) / 3, b=normal(24)))


@pytest.mark.parametrize(("columns", "dtype"), [((), U8), ((24,), np.int8)])
def test_quantised_attention(run, columns, dtype):
    nodes = "y, y1 = ms.QAttention<num_heads=2, unidirectional=1>(x, w, b, s, ws, m, z, wz, p)"
    feeds = {"x": octets(2, 4, 6), "m": MASKS[0], "p": normal(2, 2, 2, 3, 4)}
    weights = {"w": (octets(6, 24) // 4).astype(dtype), "b": normal(24), "s": np.float32(0.01), "z": U8(120)}
    weights |= {"ws": np.abs(normal(*columns)) / 50, "wz": (octets(*columns) // 4).astype(dtype)}
    assert_one_attention(agree(run, nodes, feeds, [FLOAT, FLOAT], **weights))


@pytest.mark.parametrize(
    ("options", "operands", "columns", "dtype"),
    [
        ('direction="forward"', '"", "", "", "", ""', (), np.int8),
        ('direction="bidirectional", clip=2.0', 'b, "", h, h, p', (32,), U8),
        ('direction="reverse", input_forget=1', 'b, lengths, h, "", ""', (), U8),
    ],
)
def test_dynamically_quantised_lstm(run, options, operands, columns, dtype):
    ways = 2 if "bidirectional" in options else 1
    weights = {
        "w": octets(ways, 5, 32) // 4,
        "r": octets(ways, 8, 32) // 4,
        "z": np.full((ways, *columns), 30),
    }
    weights = {name: (x - 30 * (dtype != U8)).astype(dtype) for name, x in weights.items()}
    weights |= {"b": normal(ways, 64), "p": normal(ways, 24), "s": np.abs(normal(ways, *columns)) / 50}
    feeds = {"x": normal(4, 3, 5), "h": normal(ways, 3, 8), "lengths": np.int32([4, 4, 4])}
    nodes = f"y, y1, y2 = ms.DynamicQuantizeLSTM<hidden_size=8, {options}>(x, w, r, {operands}, s, z, s, z)"
    agree(run, nodes, feeds, **weights)


def test_attention_with_wider_values(run):
    nodes = 'y = ms.Attention<num_heads=2, qkv_hidden_sizes=[4,4,10], scale=0.1>(x, w, b, "", "", e)'
    agree(run, nodes, {"x": normal(2, 4, 6), "e": normal(1, 2, 4, 4)}, w=normal(6, 18), b=normal(18))


@pytest.mark.sweep
@pytest.mark.parametrize(
    "nodes",
    [
        "y = ms.MultiHeadAttention<num_heads=2, scale=0.3>(x, k, v, b)",
        "y = ms.MultiHeadAttention<num_heads=2, unidirectional=1>(x, k, v)",
        "y = ms.MultiHeadAttention<num_heads=2>(x, pk, pv, b)",
        "y, y1, y2 = ms.MultiHeadAttention<num_heads=2, unidirectional=1>(x, k, v, b, m, e, pk, pv)",
    ],
)
def test_multi_head_attention(run, nodes):
    feeds = {name: normal(2, 4, 8, seed=seed) for seed, name in enumerate("xkv")}
    feeds |= {
        "pk": normal(2, 2, 3, 4),
        "pv": normal(2, 2, 3, 4, seed=1),
        "m": MASKS[5],
        "e": normal(2, 1, 4, 7),
    }
    assert_one_attention(agree(run, nodes, feeds, b=normal(24)))


@pytest.mark.parametrize(("new", "beams"), [(3, ""), (3, ", beams"), (1, ", beams")])
def test_a_cache_with_room_to_spare_and_the_scores(run, new, beams):
    feeds = {name: normal(4, new, 8, seed=seed) for seed, name in enumerate("xkv")}
    feeds |= {"pk": normal(4, 2, 9, 4), "pv": normal(4, 2, 9, 4, seed=1), "past": np.int32([4])}
    feeds["beams"] = np.int32(octets(2, 2, 9) % 2)
    inputs = f'x, k, v, "", "", "", pk, pv, past{beams}'
    agree(run, f"y, y1, y2, y3 = ms.MultiHeadAttention<num_heads=2, unidirectional=1>({inputs})", feeds)


def test_packed_heads_are_the_separate_ones(run):
    x = normal(2, 4, 2, 3, 5)
    apart = {name: x[:, :, :, i].reshape(2, 4, 10) for i, name in enumerate("xkv")}
    expected = run_onnxruntime(model_of("y = ms.MultiHeadAttention<num_heads=2>(x, k, v)", apart), apart)
    for feeds in ({"x": x}, {"x": apart["x"], "kv": x[:, :, :, 1:]}):
        model = model_of(f"y = ms.MultiHeadAttention<num_heads=2>({', '.join(feeds)})", feeds)
        assert_close(run(model, feeds), expected)


@pytest.mark.parametrize(
    ("attributes", "shape", "positions", "pairs"),
    [
        ("interleaved=0", (2, 3, 16), [4], 4),
        ("interleaved=1, scale=2.0", (2, 2, 3, 8), [[0, 5, 2], [7, 1, 1]], 4),
        ("num_heads=2, rotary_embedding_dim=4", (2, 3, 16), [[0, 5, 2], [7, 1, 1]], 2),
    ],
)
def test_rotary_embedding(run, attributes, shape, positions, pairs):
    angles, feeds = normal(9, pairs), {"x": normal(*shape), "at": np.int64(positions)}
    agree(
        run, f"y = ms.RotaryEmbedding<{attributes}>(x, at, c, s)", feeds, c=np.cos(angles), s=np.sin(angles)
    )


def decoding(attributes, inputs, new, room, lengths):
    batch, total, angles = len(lengths), max(lengths), normal(12, 8)
    feeds = {
        "x": normal(batch, new, 64),
        "k": normal(batch, new, 32),
        "v": normal(batch, new, 32, seed=1),
        "qkv": normal(batch, new, 128),
        "pk": normal(batch, 2, room, 16),
        "pv": normal(batch, 2, room, 16, seed=1),
        "last": np.int32(lengths) - 1,
        "total": np.array(total, np.int32),
        "at": np.int64(octets(batch, new) % 7),
        "e": normal(batch, 1, new, total),
    }
    nodes = f"y, y1, y2 = ms.GroupQueryAttention<num_heads=4, kv_num_heads=2, {attributes}>({inputs})"
    return model_of(nodes, feeds, c=np.cos(angles), s=np.sin(angles), sinks=normal(4)), feeds


PLAIN = "x, k, v, pk, pv, last, total"


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("attributes", "inputs"),
    [
        ("scale=0.1", PLAIN),
        ("causal=0", PLAIN),
        ("do_rotary=1, local_window_size=3", 'qkv, "", "", pk, pv, last, total, c, s'),
        ("do_rotary=1, rotary_interleaved=1, softcap=2.0", f"{PLAIN}, c, s, at, e"),
        ("smooth_softmax=1", PLAIN),
        ("scale=0.0", f'{PLAIN}, "", "", "", "", sinks'),
    ],
)
@pytest.mark.parametrize(
    ("new", "room", "lengths"),
    [(5, 0, [5, 5]), (5, 0, [5, 3]), (1, 6, [7, 4]), (3, 4, [7]), (1, 9, [6, 2])],
    ids=["prompt", "padded prompt", "token", "chunk", "roomy cache"],
)
def test_group_query_attention(run, attributes, inputs, new, room, lengths):
    model, feeds = decoding(attributes, inputs, new, room, lengths)
    results = [[array.copy() for array in runner(model, feeds)] for runner in (run, run_onnxruntime)]
    for y, *caches in results:  # what stands for padding is unspecified
        for row, length in enumerate(lengths):
            y[row, length:] = caches[0][row, :, length:] = caches[1][row, :, length:] = 0
    assert_close(*results)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("attributes", "inputs"), [("do_rotary=1, local_window_size=3", "c, s"), ("do_rotary=1", "c, s, at, e")]
)
@pytest.mark.parametrize(("new", "room", "lengths"), [(5, 5, [5, 5]), (3, 7, [7]), (1, 9, [6, 2])])
def test_empty_keys_read_another_layers_cache(run, attributes, inputs, new, room, lengths):
    model, feeds = decoding(attributes, f"{PLAIN}, {inputs}", new, room, lengths)
    feeds["k"] = feeds["v"] = feeds["k"][:, :0]
    assert_close(run(model, feeds), run_onnxruntime(model, feeds))


@pytest.mark.sweep
@pytest.mark.parametrize("hidden", [-np.inf, np.finfo(np.float32).min])
@pytest.mark.parametrize("sinks", ["", ", sinks"])
def test_a_query_that_the_bias_blinds_gives_zeros(run, hidden, sinks):
    model, feeds = decoding("causal=1", f'{PLAIN}, "", "", "", e{sinks}', 3, 4, [7])
    feeds["e"][0, 0, 0, :5] = feeds["e"][0, 0, 1] = hidden  # the first sees no later keys
    found = run(model, feeds)
    assert not found[0][0, :2].any()
    assert_close(found, run_onnxruntime(model, feeds))


@pytest.mark.sweep
@pytest.mark.parametrize("keys", [3, 0])
@pytest.mark.parametrize("hidden", [-np.inf, -65504])
def test_a_blind_query_with_half_floats(run, keys, hidden):
    feeds = {"x": normal(1, 3, 32), "k": normal(1, keys, 16), "v": normal(1, keys, 16, seed=1)}
    feeds |= {
        "pk": normal(1, 2, 7, 8),
        "pv": normal(1, 2, 7, 8, seed=1),
        "e": np.zeros((1, 1, 3, 7), np.float32),
    }
    feeds["e"][0, 0, 1] = hidden
    feeds["x"][0, 1] = 0  # or the rounding of its scores beside the bias would show
    inputs = 'x, k, v, pk, pv, last, total, "", "", "", e'
    nodes = f"y, y1, y2 = ms.GroupQueryAttention<num_heads=4, kv_num_heads=2>({inputs})"
    assert_halves_agree(run, nodes, feeds, last=np.int32([6]), total=np.int32(7))


@pytest.mark.parametrize("room", [3, 5])
def test_a_windowed_cache_follows_a_whole_one(room):
    """Through a prompt, chunks and tokens. The rows that it keeps are ONNX Runtime's, in the same places."""
    options, inputs = "do_rotary=1, local_window_size=3", f'{PLAIN}, c, s, "", e'
    windowed, whole = (
        decoding(f"{options}, sliding_window_cache={on}", inputs, 1, 0, [1])[0] for on in (1, 0)
    )
    short, long, seen = [normal(1, 2, room, 16)] * 2, [normal(1, 2, 0, 16)] * 2, 0
    with stolon.load(windowed) as model:
        for new in (4, 1, 1, 2, 1, 3):
            feeds = decoding(options, inputs, new, 0, [seen := seen + new])[1]
            feeds |= {name: feeds[name] + seen / 4 for name in "kv"}
            expected, *long = run_onnxruntime(whole, feeds | {"pk": long[0], "pv": long[1]})
            feeds |= {"pk": short[0], "pv": short[1]}
            y, *short = model.run(feeds).values()
            assert_close([y], [expected])
            rows = min(seen, 3 + (seen - 3) % (room - 2))
            theirs = run_onnxruntime(windowed, feeds)[1:]
            assert_close(*([x[:, :, :rows] for x in caches] for caches in (short, theirs)))


def test_padded_chunks_of_several_sequences(run):
    model, feeds = decoding("do_rotary=1", PLAIN + ", c, s" + ', ""' * 7 + ", valid", 3, 9, [7, 4])
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.int32([3, 2]), "valid"))
    results = [[array.copy() for array in runner(model, feeds)] for runner in (run, run_onnxruntime)]
    for y, k, v in results:
        y[1, 2:] = k[1, :, 4:] = v[1, :, 4:] = 0
    assert_close(*results)


def test_group_query_attention_is_one_kernel():
    assert_one_attention(
        decoding("do_rotary=1, local_window_size=3, softcap=2.0", f"{PLAIN}, c, s, at, e", 1, 6, [7])[0]
    )


@pytest.mark.parametrize(
    ("attributes", "inputs", "cause"),
    [
        ("sliding_window_cache=1", PLAIN, "needs past_key and local_window_size"),
        ("qk_output=1", PLAIN, "qk_output"),
        ("causal=1", PLAIN + ', ""' * 7 + ", sinks, sinks", "q_norm_weight"),
    ],
)
def test_unsupported_variants_are_named(run, attributes, inputs, cause):
    with pytest.raises((stolon.ModelError, stolon.InputError), match=cause):
        run(*decoding(attributes, inputs, 1, 6, [7]))


@pytest.mark.parametrize(
    "activation",
    [
        'activation="Relu"',
        'activation="Tanh"',
        'activation="Sigmoid"',
        'activation="LeakyRelu", activation_params=[0.3]',
        'activation="Clip", activation_params=[-1.0, 2.0]',
        'activation="HardSigmoid", activation_params=[0.1, 0.4]',
    ],
)
@pytest.mark.parametrize("operands", ["x, w", "x, w, b, z"])
def test_fused_conv(run, activation, operands):
    nodes = f"y = ms.FusedConv<{activation}, pads=[1,1,1,1], group=2>({operands})"
    agree(run, nodes, {"x": normal(2, 4, 5, 5)}, w=normal(6, 2, 3, 3), b=normal(6), z=normal(2, 6, 5, 5))


@pytest.mark.parametrize(
    "activation",
    [
        'activation="Relu"',
        'activation="Softplus"',
        'activation="LeakyRelu", activation_alpha=0.3',
        'activation="HardSigmoid", activation_alpha=0.1, activation_beta=0.4',
        'activation="Selu", activation_alpha=1.5, activation_gamma=1.2',
    ],
)
def test_fused_gemm(run, activation):
    nodes = f"y = ms.FusedGemm<{activation}, transB=1, alpha=0.5>(x, w, b)"
    agree(run, nodes, {"x": normal(3, 4)}, w=normal(6, 4), b=normal(6))

"""The com.microsoft operators, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from sketches import sketch
from support import assert_close, optimised, run_onnxruntime

import stolon

U8 = np.uint8
FLOAT, INT32 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT32


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def octets(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).integers(0, 256, shape, U8)


def model_of(nodes, feeds, types=(), **constants):
    """ONNX cannot infer the types of these outputs. They are those of `x`, unless `types` has them."""
    model = sketch(nodes.replace("ms.", "com.microsoft."), feeds, **constants)
    for output, code in zip(model.graph.output, types, strict=False):
        output.type.tensor_type.elem_type = code
    return model


def agree(run, nodes, feeds, types=(), **constants):
    model = model_of(nodes, feeds, types, **constants)
    assert_close(run(model, feeds), run_onnxruntime(model, feeds))
    return model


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


def test_n_bit_weights_in_shuffled_blocks(run):
    nodes = 'y = ms.MatMulNBits<K=32, N=5, block_size=16>(x, w, s, "", g)'
    constants = {"w": octets(5, 2, 8), "s": normal(10), "g": np.int32([0, 1] * 16)}
    agree(run, nodes, {"x": normal(3, 32)}, **constants)


def test_large_n_bit_weights_become_a_constant():
    nodes = "y = ms.MatMulNBits<K=512, N=512, block_size=32>(x, w, s, z)"
    model = model_of(nodes, {"x": normal(1, 512)}, w=octets(512, 16, 16), s=normal(512, 16), z=octets(512, 8))
    (product,) = (node for node in optimised(model).nodes if node.op == "dot")
    assert product.inputs[1].op == "constant"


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
    np.int32([[1] * 7, [1, 0, 1, 1, 1, 0, 0]]),
    np.int32([[0] * 7, [0] * 5 + [1] * 2]),
    np.int32(normal(2, 4, 7) > -1),
]


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("causal", [0, 1])
def test_attention(run, mask, causal):
    nodes = (
        f"y, y1 = ms.Attention<num_heads=2, unidirectional={causal}, mask_filter_value=-30.0>(x, w, b, m, p)"
    )
    feeds = {"x": normal(2, 4, 6), "m": mask, "p": normal(2, 2, 2, 3, 4)}
    assert_one_attention(agree(run, nodes, feeds, w=normal(6, 24) / 3, b=normal(24)))


def test_attention_with_wider_values(run):
    nodes = 'y = ms.Attention<num_heads=2, qkv_hidden_sizes=[4,4,10], scale=0.1>(x, w, b, "", "", e)'
    agree(run, nodes, {"x": normal(2, 4, 6), "e": normal(1, 2, 4, 4)}, w=normal(6, 18), b=normal(18))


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
        "m": MASKS[2],
        "e": normal(2, 1, 4, 7),
    }
    assert_one_attention(agree(run, nodes, feeds, b=normal(24)))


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
        ("interleaved=1", (2, 2, 3, 8), [[0, 5, 2], [7, 1, 1]], 4),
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


def test_group_query_attention_is_one_kernel():
    assert_one_attention(
        decoding("do_rotary=1, local_window_size=3, softcap=2.0", f"{PLAIN}, c, s", 1, 6, [7])[0]
    )


@pytest.mark.parametrize(
    ("attributes", "inputs", "cause"),
    [
        ("sliding_window_cache=1", PLAIN, "sliding_window_cache"),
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

"""Weights of 2, 4 and 8 bits stay packed, and give what their float32 values give."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx
import pytest

import stolon
from stolon.backends.cpu.target import host_target, named_target, runnable_targets
from stolon.codegen.cpu.matmul.byte_tile import can_multiply_bytes
from stolon.loading.onnx_compiler import OnnxCompiler
from stolon.storage.source import Source
from tests.helpers.fences import guarded_memory
from tests.helpers.models import load_for, parse, run_interpreter, run_onnxruntime
from tests.helpers.systems import name_of_target

f32 = np.float32
every_target = pytest.mark.parametrize("target", runnable_targets(), ids=name_of_target)


def packed(levels, bits):
    per_byte = 8 // bits
    levels = np.pad(levels, [(0, 0)] * (levels.ndim - 1) + [(0, -levels.shape[-1] % per_byte)])
    return (
        (levels.reshape(*levels.shape[:-1], -1, per_byte) << np.arange(0, 8, bits)).sum(-1).astype(np.uint8)
    )


def layer(bits=4, block=32, zeros="none", depth=96, columns=50, accuracy=0):
    """A model, and its weights as float64 [depth, columns]."""
    random, blocks = np.random.default_rng(0), -(-depth // block)
    levels = random.integers(0, 1 << bits, (columns, blocks, block))
    constants = {"w": packed(levels, bits), "s": random.normal(size=(columns, blocks)).astype(f32)}
    offsets = np.full((columns, blocks), 1 << bits - 1)
    if zeros == "bytes":
        offsets = random.integers(0, 1 << bits, offsets.shape)
        constants["z"] = packed(offsets, bits)
    elif zeros != "none":
        offsets = random.uniform(0, 1 << bits, offsets.shape) if zeros == "floats" else offsets - 0.5
        offsets = constants["z"] = offsets.astype(f32)
    settings = f"K={depth}, N={columns}, bits={bits}, block_size={block}, accuracy_level={accuracy}"
    nodes = f"y = com.microsoft.MatMulNBits<{settings}>(x, {', '.join(constants)})"
    model = parse(f"g (float[batch, rows, {depth}] x) => (y) {{ {nodes} }}", **constants)
    weights = (levels - offsets[..., None]) * constants["s"][..., None].astype(np.float64)
    return model, weights.reshape(columns, -1)[:, :depth].T


def noise(rows, depth):
    return np.random.default_rng(1).normal(size=(1, rows, depth)).astype(f32)


def rounded(x, block):
    blocks = np.pad(x, [(0, 0), (0, 0), (0, -x.shape[-1] % block)]).reshape(*x.shape[:2], -1, block)
    scales = np.abs(blocks).max(-1, keepdims=True) * f32(1 / 127)
    return (np.rint(blocks * (1 / scales)) * scales.astype(np.float64)).reshape(*x.shape[:2], -1)[
        ..., : x.shape[-1]
    ]


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


LAYERS = [
    (4, 32, "none", 96, 50),
    (4, 16, "bytes", 200, 7),
    (2, 16, "floats", 41, 97),
    (8, 64, "none", 300, 48),
    (8, 256, "bytes", 512, 1),
    (2, 48, "half", 20, 64),
    (4, 16, "none", 1, 1),
]


@pytest.mark.sweep
@every_target
@pytest.mark.parametrize("accuracy", [0, 4])
@pytest.mark.parametrize("form", LAYERS, ids=str)
def test_each_form_on_each_processor(form, accuracy, target):
    (model, weights), (_, block, _, depth, _) = layer(*form, accuracy), form
    x = noise(311, depth)
    expected = (rounded(x, block) if accuracy and can_multiply_bytes(target) else x) @ weights
    with guarded_memory(), load_for(model, [target], 2) as compiled:
        whole = compiled.run({"x": x})["y"]
        assert error(whole, expected) < 2e-6
        for rows in (0, 1, 15):  # a row's result does not depend on the others
            assert np.array_equal(compiled.run({"x": x[:, :rows]})["y"], whole[:, :rows])
    assert error(run_interpreter(model, {"x": x})[0], x @ weights) < 1e-6


@every_target
@pytest.mark.parametrize(("bits", "block"), [(2, 48), (2, 256), (4, 48), (4, 256), (8, 256)])
def test_the_largest_products_do_not_overflow(bits, block, target):
    top = (1 << bits) - 1
    weights = {"w": packed(np.full((3, 1, block), top), bits), "s": np.ones((3, 1), f32)}
    settings = f"K={block}, N=3, bits={bits}, block_size={block}, accuracy_level=4"
    nodes = f"y = com.microsoft.MatMulNBits<{settings}>(x, w, s)"
    x = np.repeat(f32([[127], [-127]]), block, 1)
    with load_for(parse(f"g (float[2, {block}] x) => (y) {{ {nodes} }}", **weights), [target], 1) as compiled:
        assert np.array_equal(compiled.run({"x": x})["y"], x @ np.full((block, 3), top >> 1))


@pytest.mark.parametrize("form", LAYERS[:3], ids=str)
def test_on_a_gpu(form, gpu):
    (model, weights), x = layer(*form, accuracy=4), noise(70, form[3])
    with stolon.load(model, device=gpu) as loaded:
        for rows in (1, 70):
            assert error(loaded.run({"x": x[:, :rows]})["y"], x[:, :rows] @ weights) < 2e-6


@pytest.mark.sweep
@pytest.mark.parametrize("features", [("+neon", "+dotprod"), ("+neon",)], ids=str)
def test_arm_multiplies_bytes_if_it_has_the_dot_product(features):
    source, target = Source(layer(8, accuracy=4)[0].SerializeToString()), named_target("armv8-a")
    code = OnnxCompiler(source).assembly(replace(target, features=features), "*")
    assert ("sdot" in code) == ("+dotprod" in features)


def test_rounding_errs_no_more_than_onnxruntime():
    (model, weights), x = layer(depth=512, columns=256, accuracy=4), noise(16, 512)
    with stolon.load(model) as loaded:
        ours = loaded.run({"x": x})["y"]
    assert error(ours, x @ weights) <= 1.01 * error(run_onnxruntime(model, {"x": x})[0], x @ weights)


@pytest.mark.parametrize("accuracy", [0, 4])
def test_unusual_rows_keep_their_meaning(accuracy):
    (model, weights), x = layer(accuracy=accuracy), noise(6, 96)
    x[0, 0, 40], x[0, 1, 95], x[0, 2], x[0, 3], x[0, 4] = np.nan, np.inf, 0, x[0, 3] * 1e30, x[0, 4] * 1e-30
    with stolon.load(model) as loaded:
        (y,) = loaded.run({"x": x})["y"]
    assert np.isnan(y[0]).all()
    assert not np.isfinite(y[1]).any()
    assert not y[2].any()
    assert all(error(y[row], x[0, row] @ weights) < 0.02 for row in (3, 4, 5))


@pytest.mark.parametrize("accuracy", [0, 4])
def test_weights_larger_than_the_limit_are_read_in_pieces(accuracy):
    (model, _), feeds = layer(depth=1024, columns=4000, accuracy=accuracy), {"x": noise(3, 1024)}
    with stolon.load(model, threads=2) as free, stolon.load(model, threads=2, memory_limit="2MiB") as held:
        assert 2 << 20 < free.summary().weight_bytes < 1024 * 4100 * 5 // 8
        assert np.array_equal(held.run(feeds)["y"], free.run(feeds)["y"])


def test_rows_larger_than_the_limit_go_in_slices():
    (model, _), feeds = layer(depth=1024, accuracy=4), {"x": noise(4096, 1024)}
    with stolon.load(model, threads=2) as free, stolon.load(model, threads=2, memory_limit="3MiB") as held:
        assert np.array_equal(held.run(feeds)["y"], free.run(feeds)["y"])


def test_the_trainer_learns_through_packed_weights():
    model, weights = layer()
    model.graph.node[0].input[0] = "scaled"
    model.graph.node.insert(0, onnx.helper.make_node("Mul", ["x", "gain"], ["scaled"]))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(96, f32), "gain"))
    x = noise(5, 96)
    with stolon.Trainer(model, loss="mse", trainable=["gain"]) as trainer:
        found = trainer.gradients({"x": x, "target": np.zeros((1, 5, 50), f32)})["gain"]
    assert error(found, (x * (2 * x @ weights @ weights.T / 250)).sum((0, 1))) < 1e-5


def test_matmuls_share_the_rounding_of_their_input():
    model, _ = layer(accuracy=4)
    extra = model.graph.node.add()
    extra.CopyFrom(model.graph.node[0])
    model.graph.initializer.add().CopyFrom(onnx.numpy_helper.from_array(np.ones((50, 3), f32), "ones"))
    extra.input[2], extra.output[0] = "ones", "other"
    model.graph.output.add(name="other")
    with stolon.load(model) as loaded:
        assert loaded.summary().kernels == 2 + can_multiply_bytes(host_target())


@pytest.mark.parametrize(
    ("dtype", "low", "high", "bits", "has_zeros"),
    [(ml_dtypes.int4, -8, 8, 4, False), (ml_dtypes.uint4, 0, 16, 4, True), (np.int8, -128, 128, 8, True)],
)
def test_blocked_dequantize_before_a_matmul(dtype, low, high, bits, has_zeros):
    random = np.random.default_rng(0)
    constants = {
        "w": random.integers(low, high, (128, 192)).astype(dtype),
        "s": random.normal(size=(4, 192)).astype(f32),
        **({"z": random.integers(low, high, (4, 192)).astype(dtype)} if has_zeros else {}),
    }
    nodes = f"d = DequantizeLinear<axis=0, block_size=32>({', '.join(constants)}) y = MatMul(x, d)"
    model, feeds = parse(f"g (float[1, n, 128] x) => (y) {{ {nodes} }}", **constants), {"x": noise(9, 128)}
    with stolon.load(model) as loaded:
        assert loaded.summary().weight_bytes == 128 * 192 * bits // 8 + 4 * 192 * 4 * (1 + has_zeros)
        zeros = np.repeat(constants["z"].astype(f32), 32, 0) if has_zeros else 0
        weights = (constants["w"].astype(f32) - zeros) * np.repeat(constants["s"], 32, 0)
        assert error(loaded.run(feeds)["y"], feeds["x"].astype(np.float64) @ weights) < 1e-6


@pytest.mark.parametrize("accuracy", [0, 4])
def test_a_model_of_half_floats(accuracy):
    random = np.random.default_rng(0)
    constants = {
        "w": random.integers(0, 256, (192, 4, 16), np.uint8),
        "s": random.normal(size=192 * 4).astype(np.float16) / 8,
        "z": random.integers(0, 256, 192 * 2, np.uint8),
        "b": random.normal(size=192).astype(np.float16),
    }
    settings = f"K=128, N=192, block_size=32, accuracy_level={accuracy}"
    nodes = f'y = com.microsoft.MatMulNBits<{settings}>(x, w, s, z, "", b)'
    model = parse(f"g (float16[128] x) => (float16[192] y) {{ {nodes} }}", **constants)
    feeds = {"x": noise(1, 128)[0, 0].astype(np.float16)}
    with stolon.load(model) as loaded:
        assert loaded.summary().weight_bytes < 128 * 192
        y = loaded.run(feeds)["y"]
    assert error(y.astype(f32), run_onnxruntime(model, feeds)[0].astype(f32)) < 0.01

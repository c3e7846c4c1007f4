"""Which of a model's tensors are trained, and which of them are one weight."""

import numpy as np
import onnx
import onnxruntime
import pytest

import stolon
from stolon.storage.source import Source
from stolon.train.problem import Problem, TrainingTask
from tests.helpers.models import assert_close, parse

RANDOM = np.random.default_rng(0)
ONES, ZEROS = np.ones(8, np.float32), np.zeros(8, np.float32)


def noise(*shape):
    return RANDOM.standard_normal(shape, np.float32)


X, W, V = noise(8, 8), noise(8, 8), noise(8, 8)
BATCH = {"x": X, "target": noise(8, 8)}


def model(nodes, producer="", **weights):
    proto = parse(f"g (float[8,8] x) => (float[8,8] y) {{ {nodes} }}", **weights)
    proto.producer_name = producer
    return proto


def trainer(proto, **options):
    return stolon.Trainer(proto, "mse", stolon.AdamW(0.05), threads=1, **options)


def trained(proto, globs="*"):
    """With no compiling."""
    return set(Problem(Source(proto.SerializeToString()), TrainingTask("mse", trainable=globs)).dtypes)


def assert_trains_like(actual, expected, tmp_path):
    """And its export computes what was trained."""
    run, reference = trainer(actual), trainer(expected)
    assert [run.step(BATCH) for _ in range(4)] == pytest.approx(
        [reference.step(BATCH) for _ in range(4)], 1e-5
    )
    assert len(run.weights()) == len(reference.weights())
    run.export(tmp_path / "tuned.onnx")
    onnx.checker.check_model(tmp_path / "tuned.onnx")
    (y,) = onnxruntime.InferenceSession(tmp_path / "tuned.onnx").run(None, {"x": X})
    assert np.mean((y - BATCH["target"]) ** 2) == pytest.approx(reference.step(BATCH), 1e-5)
    return run


NORMS = "a = LayerNormalization(x, {}, {})  b = MatMul(a, w)  y = LayerNormalization(b, {}, {})"
ALIASES = "g2 = Identity(g1)  b2 = Identity(b1) "


@pytest.mark.parametrize("producer", ["", "pytorch"])
@pytest.mark.parametrize("aliased", [False, True])
def test_a_filled_tensor_is_one_weight_for_each_layer(tmp_path, producer, aliased):
    apart = NORMS.format("g1", "b1", "g2", "b2")
    nodes = ALIASES + apart if aliased else NORMS.format("g1", "b1", "g1", "b1")
    merged = model(nodes, producer, g1=ONES, b1=ZEROS, w=W)
    run = assert_trains_like(merged, model(apart, g1=ONES, b1=ZEROS, g2=ONES, b2=ZEROS, w=W), tmp_path)
    assert run.weights().keys() == {"g1", "b1", "w", *(("g2", "b2") if aliased else ("g1@1", "b1@1"))}


def test_a_glob_picks_one_of_the_merged_weights_and_the_others_stay(tmp_path):
    merged = model(ALIASES + NORMS.format("g1", "b1", "g2", "b2"), "pytorch", g1=ONES, b1=ZEROS, w=W)
    run = trainer(merged, trainable=["g1", "b2"])
    run.step(BATCH)
    run.export(tmp_path / "tuned.onnx")
    values = {
        x.name: onnx.numpy_helper.to_array(x) for x in onnx.load(tmp_path / "tuned.onnx").graph.initializer
    }
    kept = {name for name, x in values.items() if any(np.array_equal(x, old) for old in (ONES, ZEROS, W))}
    assert (values.keys() - kept, kept) == ({"g1", "b2"}, {"g2", "b1", "w"})


def test_zeroed_adapters_are_untied(tmp_path):
    nodes = "p = MatMul(x, up)  a = Add(x, p)  t = Tanh(a)  q = MatMul(t, {})  y = Add(t, q)"
    assert_trains_like(
        model(nodes.format("up"), up=0 * W), model(nodes.format("u"), up=0 * W, u=0 * W), tmp_path
    )


def test_a_norm_that_is_called_twice_keeps_its_weights():
    nodes = """["/n/Norm"] a = LayerNormalization(x, g)  b = MatMul(a, w)
        ["/n_1/Norm"] y = LayerNormalization(b, g)"""
    assert trained(model(nodes, "pytorch", g=ONES, w=W)) == {"g", "w"}


@pytest.mark.parametrize("producer", ["", "pytorch"])
def test_a_weight_that_is_tied_through_an_identity_stays_tied(producer):
    nodes = "head = Identity(w)  a = MatMul(x, w)  t = Transpose(head)  y = MatMul(a, t)"
    assert trained(model(nodes, producer, w=W)) == {"w"}


def test_a_tied_weight_that_pytorch_stored_twice_is_tied_again(tmp_path):
    folded = model("a = MatMul(x, w)  y = MatMul(a, val_3)", "pytorch", w=W, val_3=W.T)
    assert_trains_like(folded, model("a = MatMul(x, w)  t = Transpose(w)  y = MatMul(a, t)", w=W), tmp_path)


def test_layers_that_pytorch_cloned_are_untied(tmp_path):
    nodes = "a = MatMul(x, w)  t = Tanh(a)  y = MatMul(t, clone)"
    assert_trains_like(
        model("clone = Identity(w) " + nodes, "pytorch", w=W), model(nodes, w=W, clone=W), tmp_path
    )


POSITIONS, RATES = np.arange(8.0)[:, None], 100 ** -(np.arange(8) / 8)
BUFFERS = {
    "additive mask": ("y = Add(h, t)", np.triu(np.full((8, 8), -1e9), 1)),
    "infinite mask": ("s = Add(h, t)  y = Softmax(s)", np.triu(np.full((8, 8), -np.inf), 1)),
    "mask of ones": ("y = Mul(h, t)", np.tril(np.ones((8, 8)))),
    "compared": ("c = Greater(t, x)  y = Where(c, h, x)", V),
    "rotary frequencies": ("a = Mul(x, t)  c = Cos(a)  y = Mul(h, c)", RATES),
    "rotary table": ("y = Mul(h, t)", np.cos(POSITIONS * RATES)),
    "slopes": ("a = Mul(x, t)  y = Add(h, a)", 0.5 ** np.arange(1, 9)),
    "distances": ("y = Add(h, t)", -abs(POSITIONS - POSITIONS.T)),
    "the input's mean": ("a = Sub(x, t)  y = Add(h, a)", noise(8)),
    "Fourier basis": ("y = MatMul(h, t)", np.cos(POSITIONS * POSITIONS.T * np.pi / 8)),
}


@pytest.mark.parametrize("name", BUFFERS)
def test_a_buffer_is_trained_only_by_its_exact_name(name):
    nodes, values = BUFFERS[name]
    proto = model(f"h = MatMul(x, w)  {nodes}", w=W, t=np.float32(values))
    assert (trained(proto), trained(proto, globs=["*", "t"])) == ({"w"}, {"w", "t"})


@pytest.mark.parametrize(
    ("nodes", "values"),
    [
        ("y = Add(h, t)", V),
        ("y = Add(h, t)", 0 * V),
        ("y = Mul(h, t)", ONES * 1e-5),
        ("y = MatMul(h, t)", np.eye(8)),
        ("a = MatMul(h, t)  y = Sin(a)", V),
    ],
)
def test_a_weight_in_a_buffers_place_is_trained(nodes, values):
    assert trained(model(f"h = MatMul(x, w)  {nodes}", w=W, t=np.float32(values))) == {"w", "t"}


def test_a_single_factor_of_a_pytorch_module_is_a_weight_if_it_starts_at_0_or_1():
    nodes = 'h = MatMul(x, w)  a = Mul(h, "block.gate")  y = Mul(a, "block.scale")'
    numbers = {"block.gate": np.float32(0), "block.scale": np.float32(0.125)}
    assert trained(model(nodes, "pytorch", w=W, **numbers)) == {"w", "block.gate"}


def exported(proto, folded=None, calls=None, **kinds):
    """With the metadata of PyTorch's newer exporter."""
    signature = "\n".join(f"p_{name}: {kind} target='{name}'" for name, kind in kinds.items())
    proto.graph.metadata_props.add(key="pkg.torch.export.ExportedProgram.graph_signature", value=signature)
    for name, origins in (folded or {}).items():
        info = onnx.helper.make_empty_tensor_value_info(name)
        info.metadata_props.add(key="pkg.onnxscript.optimizer.folded_from", value=repr(origins))
        proto.graph.value_info.append(info)
    for node in proto.graph.node:
        if call := (calls or {}).get(node.output[0]):
            node.metadata_props.add(key="pkg.torch.onnx.fx_node", value=call)
    proto.producer_name = "pytorch"
    return proto


def test_the_exporters_metadata_outranks_the_values():
    proto = model("h = Mul(x, gate)  y = MatMul(h, val_1)", gate=np.tril(np.ones_like(W)), val_1=W)
    assert trained(exported(proto, {"val_1": ["table"]}, gate="PARAMETER", table="BUFFER")) == {"gate"}


def test_a_bias_of_zeros_that_the_exporter_dropped_is_trained(tmp_path):
    calls = {"y": "%linear = call_function[target=aten.linear.default](args = (%x, %p_w, %p_b))"}
    dropped = exported(model("y = Gemm<transB = 1>(x, w)", w=W), calls=calls, w="PARAMETER", b="PARAMETER")
    assert_trains_like(dropped, model("y = Gemm<transB = 1>(x, w, b)", w=W, b=ZEROS), tmp_path)


def test_a_parameter_that_the_exporter_repeated_over_the_batch_is_one_weight(tmp_path):
    nodes, token = "s = Add(x, token)  y = ReduceSum<keepdims = 0>(s, axes)", noise(1, 1, 8)
    folded = model(nodes, token=np.tile(token, (1, 8, 1)), axes=[0])
    folded = exported(folded, {"token": ["expand", "t"]}, t="PARAMETER")
    assert_trains_like(folded, model(nodes, token=token, axes=[0]), tmp_path)


def held(proto, graph, *names):
    """Moves initializers into Constant nodes."""
    for tensor in [x for x in proto.graph.initializer if x.name in names]:
        graph.node.insert(0, onnx.helper.make_node("Constant", [], [tensor.name], value=tensor))
        proto.graph.initializer.remove(tensor)
    return proto


def test_weights_in_constant_nodes_are_trained_and_numbers_are_not(tmp_path):
    nodes = "a = MatMul(x, w)  s = Mul(a, half)  y = Gemm(s, v, b)"
    proto, plain = (model(nodes, w=W, v=V, b=X[0], half=np.float32(0.5)) for _ in range(2))
    run = assert_trains_like(held(proto, proto.graph, "w", "b", "half"), plain, tmp_path)
    assert run.weights().keys() == {"w", "v", "b"}


def test_each_branch_trains_its_own_weights_and_only_when_it_is_taken(tmp_path):
    proto = parse("""g (float[N,2] x, bool c) => (float[N,2] y) { y = If(c) <
        then_branch = t () => (u) { w = Constant<value = float[2, 2] {1, 2, 3, 4}>()  u = MatMul(x, w) },
        else_branch = e () => (v) <float[2, 2] w = {4, 1, 2, 5}> { v = MatMul(x, w) }> }""")
    run, feeds = (
        stolon.Trainer(proto, None, stolon.SGD(1, weight_decay=0.5)),
        {"x": np.eye(2, dtype=np.float32)},
    )

    def outputs():
        run.export(tmp_path / "tuned.onnx")
        session = onnxruntime.InferenceSession(tmp_path / "tuned.onnx")
        return [session.run(None, feeds | {"c": np.array(c)})[0] for c in (True, False)]

    first, second = outputs()
    run.step(feeds | {"c": np.array(True)})
    assert_close(outputs(), [first / 2 - 0.25, second])
    run.step(feeds | {"c": np.array(False)})
    assert_close(outputs(), [first / 2 - 0.25, second / 2 - 0.25])


def test_a_model_that_stores_no_floats_is_refused():
    with pytest.raises(stolon.ModelError, match="nothing can be trained"):
        trainer(model("y = Neg(x)"))

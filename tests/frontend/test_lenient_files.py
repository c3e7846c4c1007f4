"""Files and feeds that break the standard, and that ONNX Runtime takes all the same."""

from concurrent.futures import Future

import numpy as np
import onnx
import onnxruntime
import pytest

import stolon
from stolon.compat import ort
from tests.helpers.cli import MODEL, invoke, save_graph, saved_output
from tests.helpers.models import assert_close, parse, run_compiled, run_onnxruntime

f32 = np.float32
X = {"x": f32([[1, -2, 3], [4, 5, -6]])}
GRAPH = "g (float[2,3] x) => (float[2,3] y)"
WITH_W = "g (float[2,3] x, float[3] w) => (float[2,3] y)"
CONSTANT = "w = Constant<value=float[3]{1,2,3}>()"


def model_of(text, imports='"" : 17', ir=8):
    return onnx.parser.parse_model(f"<ir_version: {ir}, opset_import: [{imports}]>\n{text}")


FILES = {
    "com.microsoft is not imported": model_of(GRAPH + "{ y = com.microsoft.Gelu(x) }"),
    "only a branch uses a domain": model_of(
        GRAPH
        + """{ s = ReduceSum<keepdims=0>(x) c = Cast<to=9>(s)
            y = If(c) <then_branch = a () => (float[2,3] p) { p = com.microsoft.Gelu(x) },
                       else_branch = b () => (float[2,3] q) { q = Neg(x) }> }"""
    ),
    "the default domain is not imported, and has its newest meaning": model_of(
        "g (float[2,3] x) => (float[2,3] y) { y = Softmax<axis=0>(x) }", '"ai.onnx.ml" : 1'
    ),
    "a constant is repeated": model_of(f"{GRAPH} {{ {CONSTANT} {CONSTANT} y = Add(x, w) }}"),
    "a constant repeats an initializer": model_of(
        f"{GRAPH} <float[3] w = {{1,2,3}}> {{ {CONSTANT} y = Add(x, w) }}"
    ),
    "a constant is listed as an input": model_of(f"{WITH_W} {{ {CONSTANT} y = Add(x, w) }}", ir=3),
    "an initialized input has no type": model_of(
        "g (float[2,3] x, w) => (float[2,3] y) <float[3] w = {1,2,3}> { y = Add(x, w) }"
    ),
    "a shared weight is repeated among the inputs too": model_of(
        """g (float[2,3] x, float[3] w, float[3] w) => (float[2,3] y)
            <float[3] w = {1,2,3}, float[3] w = {1,2,3}> { y = Add(x, w) }""",
        '"" : 8',
        3,
    ),
    "a node's name is in Latin-1": onnx.ModelProto.FromString(
        model_of(GRAPH + "{ [negation] y = Neg(x) }").SerializeToString().replace(b"negat", b"n\xe9gat")
    ),
    "copies to and from a GPU": model_of(GRAPH + "{ t = MemcpyFromHost(x) y = MemcpyToHost(t) }"),
    "Reshape of opset 4": model_of("g (float[2,3] x) => (y) { y = Reshape<shape=[0,1,-1]>(x) }", '"" : 4', 3),
    "Dropout of opset 6": model_of(GRAPH + "{ t = Dropout<is_test=1>(x) y = Neg(t) }", '"" : 6', 3),
    "ThresholdedRelu of opset 6": model_of(GRAPH + "{ y = ThresholdedRelu<alpha=2.0>(x) }", '"" : 6', 3),
}


def by_onnxruntime(model, feeds):
    """With its optimiser, which is what removes an old Dropout."""
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)


@pytest.mark.parametrize("name", FILES)
def test_a_file_means_what_it_does_to_onnxruntime(run, name):
    assert_close(run(FILES[name], X), by_onnxruntime(FILES[name], X))


def test_a_domain_that_only_a_function_uses(run):
    function = '<domain: "my", opset_import: ["" : 17]> F (a) => (b) { b = com.microsoft.Gelu(a) }'
    expected = run_onnxruntime(FILES["com.microsoft is not imported"], X)
    assert_close(run(model_of(f"{GRAPH} {{ y = my.F(x) }} {function}"), X), expected)


def test_a_sparse_initializer_that_is_an_input_may_be_left_out(run):
    model = model_of(WITH_W + "{ y = Add(x, w) }")
    values, indices = onnx.numpy_helper.from_array(f32([5]), "w"), onnx.numpy_helper.from_array(np.int64([1]))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [3]))
    assert_close(run(model, X), run_onnxruntime(model, X))
    assert_close(run(model, X | {"w": f32([1, 1, 1])}), [X["x"] + 1])


def test_constants_of_one_name_must_be_equal():
    other = CONSTANT.replace("1,2,3", "3,2,1")
    with pytest.raises(stolon.ModelError, match="'w' is defined twice"):
        stolon.load(model_of(f"{GRAPH} {{ {CONSTANT} {other} y = Add(x, w) }}"))


SCALED = parse(
    """g (float[N,3] x, int64 rate, float[3] bias) => (float[N,3] y) {
        r = Cast<to=1>(rate) a = MatMul(x, w) b = Mul(a, r) c = MatMul(b, w) y = Add(c, bias) }""",
    w=np.eye(3, dtype=f32),
    bias=f32([1, 2, 3]),
)
LOOSE = X | {"rate": np.int64([8]), "bias": None, "not an input": None}


@pytest.mark.parametrize("options", [{}, {"memory_limit": "8MiB"}, {"stages": 2}])
def test_an_array_of_one_is_a_scalar_and_none_leaves_an_input_out(options):
    with stolon.load(SCALED, **options) as model:
        results = [model.run(LOOSE), model.submit(LOOSE).result(), *model.map([LOOSE])]
        results += [model.run(X | {"rate": rate}) for rate in ([8], np.int64([[8]]))]
        assert model.summary({"x": (2, 3), "rate": (1,)}).output_shapes == {"y": (2, 3)}
    assert_close([result["y"] for result in results], run_onnxruntime(SCALED, LOOSE) * 5)


def test_loose_feeds_suit_tensors_bound_memory_and_the_drop_in():
    with stolon.load(SCALED) as model:
        results = [model.submit(LOOSE | {"rate": stolon.tensor(LOOSE["rate"])}).result()["y"]]
        memory = np.zeros(model.summary().weight_bytes + 64, np.uint8)
        model.bind(weights=memory[-memory.ctypes.data % 64 :])
        results.append(model.run(LOOSE)["y"])
    session, called_back = ort.InferenceSession(SCALED.SerializeToString()), Future()
    session.run_async(None, LOOSE, lambda outputs, future, _: future.set_result(outputs), called_back)
    results += [*session.run(None, LOOSE), *called_back.result(60)]
    assert_close(results, run_onnxruntime(SCALED, LOOSE) * 4)


def test_an_optional_scalar_may_be_an_array_of_one_or_none():
    model = parse("g (optional(float) x) => (bool y) { y = OptionalHasElement(x) }")
    assert [run_compiled(model, {"x": x})[0] for x in (f32([2]), None)] == [True, False]


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        (X | {"rate": np.int64([8, 8])}, "rank 1 instead of 0"),
        (X | {"rate": np.int64([])}, "rank 1 instead of 0"),
        (X | {"rate": None}, "'rate' should be int64.., but is None"),
        (LOOSE | {"rate": None}, "'rate' is missing"),
        (LOOSE | {"bias": f32(1)}, "rank 0 instead of 1"),
    ],
)
def test_other_feeds_are_still_refused(feeds, message):
    with pytest.raises(stolon.InputError, match=message):
        run_compiled(SCALED, feeds)


@pytest.mark.parametrize("flags", [[], ["--batch-size", "1"]])
def test_the_command_line_takes_a_file_of_one_for_a_scalar(flags, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    save_graph("(float[N,3] x, float gain) => (float[N,3] y) { y = Mul(x, gain) }")
    np.savez("in.npz", **X, gain=f32([2]))
    assert invoke(capfd, "run", MODEL, "--inputs", "in.npz", "--output", "out.npz", *flags).status == 0
    assert_close([saved_output()], [X["x"] * 2])

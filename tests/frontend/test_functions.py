import numpy as np
import onnx
import pytest

import stolon
from stolon.frontend import registry
from tests.helpers.models import assert_close, run_onnxruntime

X = np.random.default_rng(0).standard_normal((2, 3, 4), np.float32)
OWN = '<domain: "my", opset_import: ["" : 21, "my" : 1]>'


def model_of(graph, *functions):
    header = '<ir_version: 10, opset_import: ["" : 21, "my" : 1]>'
    return onnx.parser.parse_model("\n".join([header, graph, *functions]))


def test_attributes_are_passed_on_defaulted_or_left_out(run):
    model = model_of(
        """g (float[2,3,4] x) => (float[2,3,4] a, float[2,3,4] b, float[2,3,4] c) {
            a = my.Outer<slope=0.5>(x) b = my.Outer(x) c = my.Inner(x) }""",
        f"{OWN} Outer <slope: float = 0.25> (x) => (y) {{ y = my.Inner<rate: float = @slope>(x) }}",
        f"{OWN} Inner <rate> (x) => (y) {{ y = LeakyRelu<alpha: float = @rate>(x) }}",
    )
    assert_close(run(model, {"x": X}), [np.where(X < 0, X * np.float32(k), X) for k in (0.5, 0.25, 0.01)])


def test_inputs_and_outputs_may_be_left_out(run):
    model = model_of(
        """g (float[2,3,4] x) => (float[2,3,4] a, float[2,3,4] b) <float top = {0.5}> {
            a = my.Limit(x, "", top) unused, b = my.Limit(x, top) }""",
        f"{OWN} Limit (x, low, high) => (y, z) {{ y = Clip(x, low, high) z = Neg(y) }}",
    )
    model.graph.node[1].output[0] = ""
    assert_close(run(model, {"x": X}), [np.minimum(X, 0.5), -np.maximum(X, 0.5)])


def test_overloads_and_a_functions_own_opset(run):
    model = model_of(
        "g (float[2,3,4] x) => (float[2,3,4] a, float[2,3,4] b) { a = my.F:old(x) b = my.F:new(x) }",
        '<domain: "my", overload: "old", opset_import: ["" : 11]> F (x) => (y) { y = Softmax(x) }',
        '<domain: "my", overload: "new", opset_import: ["" : 21]> F (x) => (y) { y = Softmax(x) }',
    )
    e = np.exp(X)
    assert_close(run(model, {"x": X}), [e / e.sum((1, 2), keepdims=True), e / e.sum(2, keepdims=True)])


def test_each_call_has_its_own_loop_and_sizes(run):
    model = model_of(
        """g (float[N] x, int64 n) => (float[A] a, float[B] b) {
            a = my.Sieve<step=0.3>(x, n) b = my.Sieve<step=-0.2>(x, n) }""",
        f"""{OWN} Sieve <step> (x, n) => (y) {{
            v = Loop<body = b (int64 i, bool go, float[N] u) => (bool more, float[N] w) {{
                more = Identity(go) k = Constant<value_float: float = @step>() w = Add(u, k) }}>(n, "", x)
            zero = Constant<value_float=0.0>() keep = Greater(v, zero) y = Compress(v, keep) }}""",
    )
    feeds = {"x": X.ravel(), "n": np.array(2)}
    assert_close(run(model, feeds), run_onnxruntime(model, feeds))


@pytest.mark.parametrize(
    ("op_type", "node"),
    [
        ("Selu", "Selu<gamma=2.0>(x)"),
        ("Gelu", 'Gelu<approximate="tanh">(x)'),
        ("Softmax", "Softmax<axis=1>(x)"),
    ],
)
def test_an_operator_with_no_lowering_uses_the_standards_body(run, monkeypatch, op_type, node):
    monkeypatch.delitem(registry.OPERATORS, ("", op_type))
    model = model_of(f"without_{op_type} (float[2,3,4] x) => (float[2,3,4] y) {{ y = {node} }}")
    assert_close(run(model, {"x": X}), run_onnxruntime(model, {"x": X}))
    assert stolon.load(model, fallback=False).summary().host_ops == []


def test_all_unknown_operators_are_listed_at_once():
    model = model_of(
        """g (float[2] x, bool c) => (float[2] y) { a = First(x) b = my.F(a)
            y = If<then_branch = t () => (p) { p = my.Second(b) }, else_branch = e () => (q) { q = Neg(b)
            }>(c) }""",
        f"{OWN} F (x) => (y) {{ y = my.Third(x) }}",
        f"{OWN} NeverCalled (x) => (y) {{ y = my.Harmless(x) }}",
    )
    with pytest.raises(stolon.ModelError, match=r"unsupported operators: First, my\.Second, my\.Third$"):
        stolon.load(model)


@pytest.mark.parametrize(
    ("call", "cause"),
    [("my.F(x)", "Transpose node 'a/y'"), ("my.F(x, x)", "F node 'a': the function has only 1 inputs")],
)
def test_an_error_names_the_call(call, cause):
    model = model_of(
        f"g (float[2] x) => (float[2] a) {{ a = {call} }}",
        f"{OWN} F (x) => (y) {{ y = Transpose<perm=[3]>(x) }}",
    )
    with pytest.raises(stolon.ModelError, match=cause):
        stolon.load(model)

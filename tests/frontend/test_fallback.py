import numpy as np
import onnx
import pytest

import stolon
from benchmarks.accuracy.conformance import cases, check
from stolon.cli import tools
from stolon.frontend import fallback, registry
from stolon.frontend.registry import Unsupported
from tests.helpers.models import assert_close, needing_the_fallback, parse

pytestmark = pytest.mark.filterwarnings("ignore:the model needs ONNX's reference evaluator")

X = np.random.default_rng(0).standard_normal((5, 2), np.float32)
PLAIN = "g (float[N,2] x) => (float[N,2] y) { a = Neg(x) b, m = STEP(a, a, a) y = Relu(b) }"
IN_A_LOOP = """g (float[N,2] x) => (float[N,2] y) {
    y = Loop<body = b (int64 i, bool go, float[N,2] v) => (bool more, float[N,2] w) {
        more = Identity(go) w, m = STEP(v, v, v) }>(count, "", x) }"""


@pytest.mark.parametrize(("text", "expected"), [(PLAIN, np.maximum(-X / 4, 0)), (IN_A_LOOP, X / 4**20)])
def test_it_is_right_warned_of_listed_and_refusable(run, text, expected):
    model = needing_the_fallback(text)
    assert_close(run(model, {"x": X}), [expected])
    for _ in ("cold", "warm"):
        with pytest.warns(UserWarning, match="Momentum") as caught:
            summary = stolon.load(model).summary()
        assert [warning.filename for warning in caught] == [__file__]
        assert summary.fallback_ops == ["Momentum"]
        assert "Momentum" in summary.host_ops
    for refuse in (stolon.load, tools.precompile):
        with pytest.raises(stolon.ModelError, match=r"Momentum.*fallback=False"):
            refuse(model, fallback=False)


@pytest.mark.parametrize(("domain", "op_type"), sorted(fallback.EVALUATED))
def test_each_operator_that_it_serves_passes_the_standards_cases(domain, op_type):
    own = [
        case
        for case in cases("node").values()
        if [(node.domain, node.op_type) for node in case.model.graph.node] == [(domain, op_type)]
    ]
    assert [op_type] in [check(case).fallback_ops for case in own]


def test_a_node_that_its_operator_passes_on_is_refused_unless_it_is_listed(monkeypatch):
    def partial(*_):
        raise Unsupported("not this one")

    monkeypatch.setitem(registry.OPERATORS, ("", "Cosh"), {1: partial})
    with pytest.raises(stolon.ModelError, match="Cosh node 'y' is unsupported: not this one"):
        stolon.load(parse("passed_on (float[N,2] x) => (float[N,2] y) { y = Cosh(x) }"))


def test_an_operator_that_only_the_evaluator_has_is_refused_unless_it_is_listed(monkeypatch):
    monkeypatch.delitem(registry.OPERATORS, ("", "Cosh"))
    with pytest.raises(stolon.ModelError, match="unsupported operators: Cosh"):
        stolon.load(parse("absent (float[N,2] x) => (float[N,2] y) { y = Cosh(x) }"))


def test_a_failure_of_the_evaluator_names_the_node():
    text = "g (float[N] x, float[M] d) => (float[N] y) { y, m = STEP(x, d, x) }"
    with pytest.raises(stolon.StolonError, match="Momentum node 'y': ONNX's reference evaluator failed"):
        stolon.load(needing_the_fallback(text)).run({"x": X[0], "d": X[:, 0]})


@pytest.mark.parametrize(
    "node",
    [
        "Concat(x, x)",
        "Relu(x, x)",
        "Relu<colour=1>(x)",
        'Add(x, "")',
        'Transpose<perm="ab">(x)',
        "Flatten<axis=[1,2]>(x)",
        "Cast<to=999>(x)",
        "MaxPool<kernel_shape=[2], strides=[0]>(x)",
        "Conv(x, x, x)",
        "Einsum<equation=3>(x)",
    ],
)
def test_a_malformed_node_is_named_and_never_handed_over(node):
    with pytest.raises(stolon.ModelError, match="node 'y'"):
        stolon.load(parse(f"g (float[1,2,3] x) => (float[1,2,3] y) {{ y = {node} }}"))


@pytest.mark.parametrize("size", [2**23, 2**31, 2**40])
@pytest.mark.parametrize("to", [onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT8E5M2])
def test_an_absurd_size_is_an_error_and_the_model_goes_on(size, to):
    text = f"g (float x, int64[2] s) => (float[N,M] y) {{ c = Cast<to={to}>(x) y = Expand(c, s) }}"
    with stolon.load(parse(text), threads=1) as model:
        with pytest.raises(stolon.MemoryLimitError, match="Expand node 'y'"):
            model.run({"x": 1.0, "s": [size * 4, size * 4]})
        assert model.run({"x": 1.0, "s": [2, 3]})["y"].tolist() == [[1] * 3] * 2

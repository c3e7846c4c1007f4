import numpy as np
import onnx
import pytest
from support import assert_close, parse, run_onnxruntime

import stolon
from stolon.api import tools
from stolon.frontend import registry
from stolon.frontend.signatures import Unsupported

pytestmark = pytest.mark.filterwarnings("ignore:the model needs ONNX's reference evaluator")

X = np.random.default_rng(0).standard_normal((5, 2), np.float32)
SCALER = "ai.onnx.ml.Scaler<offset=[1.0,2.0], scale=[3.0,4.0]>"
PLAIN = f"g (float[N,2] x) => (float[N,2] y) {{ a = Neg(x) b = {SCALER}(a) y = Relu(b) }}"
IN_A_LOOP = f"""g (float[N,2] x) => (float[N,2] y) <int64 n = {{20}}> {{
    y = Loop<body = b (int64 i, bool go, float[N,2] v) => (bool more, float[N,2] w) {{
        more = Identity(go) w = {SCALER}(v) }}>(n, "", x) }}"""


def with_ml(text):
    model = parse(text)
    model.opset_import.add(domain="ai.onnx.ml", version=3)
    return model


@pytest.mark.parametrize("text", [PLAIN, IN_A_LOOP])
def test_it_is_right_warned_of_listed_and_refusable(run, text):
    model = with_ml(text)
    assert_close(run(model, {"x": X}), run_onnxruntime(model, {"x": X}))
    for _ in ("cold", "warm"):
        with pytest.warns(UserWarning, match="Scaler") as caught:
            summary = stolon.load(model).summary()
        assert [warning.filename for warning in caught] == [__file__]
        assert summary.fallback_ops == ["Scaler"]
        assert "Scaler" in summary.host_ops
    for refuse in (stolon.load, tools.precompile):
        with pytest.raises(stolon.ModelError, match=r"Scaler.*fallback=False"):
            refuse(model, fallback=False)


@pytest.mark.parametrize(
    ("key", "labels"), [("int64", "classlabels_ints=[4,7]"), ("string", 'classlabels_strings=["no","yes"]')]
)
def test_a_classifier_as_scikit_learn_exports_it(run, key, labels):
    model = with_ml(f"""g (float[N,2] x) => ({key}[N] label, seq(map({key}, float)) odds) {{
        label, scores = ai.onnx.ml.LinearClassifier<{labels}, coefficients=[1.0,-2.0,-1.0,2.0],
            intercepts=[0.5,-0.5], post_transform="LOGISTIC">(x)
        odds = ai.onnx.ml.ZipMap<{labels.replace("_ints", "_int64s")}>(scores) }}""")
    (label, odds), (wanted_label, wanted_odds) = run(model, {"x": X}), run_onnxruntime(model, {"x": X})
    assert_close([label], [wanted_label])
    assert odds == [pytest.approx(row, abs=1e-6) for row in wanted_odds]


def test_a_map_as_input(run):
    model = with_ml("""g (map(string, float) m) => (float[1,3] y) {
        y = ai.onnx.ml.DictVectorizer<string_vocabulary=["a","b","c"]>(m) }""")
    feeds = {"m": {"c": 2.0, "a": 1.0}}
    assert_close(run(model, feeds), run_onnxruntime(model, feeds))


def test_an_operator_can_hand_a_node_over(monkeypatch):
    def partial(*_):
        raise Unsupported("not this one")

    monkeypatch.setitem(registry.OPERATORS, ("", "Cosh"), {1: partial})
    with pytest.warns(UserWarning, match="Cosh"):
        model = stolon.load(parse("handed_over (float[N,2] x) => (float[N,2] y) { y = Cosh(x) }"))
    assert_close(model.run({"x": X}).values(), [np.cosh(X)])


def test_a_failure_of_the_evaluator_names_the_node():
    model = stolon.load(with_ml(PLAIN.replace("[N,2]", "[N,M]")))
    with pytest.raises(stolon.StolonError, match="Scaler node 'b': ONNX's reference evaluator failed"):
        model.run({"x": X.T})


def test_an_operator_that_the_evaluator_lacks_is_unsupported():
    with pytest.raises(stolon.ModelError, match=r"unsupported operators: ai\.onnx\.ml\.CastMap"):
        stolon.load(with_ml("g (map(int64, float) m) => (float[1,N] y) { y = ai.onnx.ml.CastMap(m) }"))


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


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [("post_transform=2", "ignores post_transform"), ("aggregate_function=2, n_targets=2", "MIN or MAX")],
)
def test_what_the_evaluator_gets_wrong_is_refused(attributes, cause):
    model = parse(f"""g (float[N,2] x) => (float[N,M] y) {{ y = ai.onnx.ml.TreeEnsemble<{attributes},
        tree_roots=[0], nodes_featureids=[0], nodes_modes=uint8[1] {{0}}, nodes_splits=float[1] {{0}},
        nodes_trueleafs=[1], nodes_truenodeids=[0], nodes_falseleafs=[1], nodes_falsenodeids=[1],
        leaf_targetids=[0,0], leaf_weights=float[2] {{1,2}}>(x) }}""")
    model.opset_import.add(domain="ai.onnx.ml", version=5)
    with pytest.raises(stolon.ModelError, match=cause):
        stolon.load(model)


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ("classlabels_ints=[0,1,2], prob_a=[-1.0,-1.0,-1.0], prob_b=[0.0,0.0,0.0]", "wrong probabilities"),
        ('classlabels_strings=["no","yes"], rho=[0.5]', "with strings"),
    ],
)
def test_support_vector_classifiers_that_the_evaluator_gets_wrong_are_refused(attributes, cause):
    model = with_ml(f"""g (float[N,2] x) => (float[N,M] y) {{
        label, y = ai.onnx.ml.SVMClassifier<{attributes}>(x) }}""")
    with pytest.raises(stolon.ModelError, match=cause):
        stolon.load(model)

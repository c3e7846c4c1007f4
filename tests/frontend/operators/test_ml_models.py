"""Linear models and support vector machines."""

import numpy as np
import onnx
import pytest

import stolon
from stolon.frontend import registry
from tests.helpers.ml_nodes import TRANSFORMS, apply, assert_as_onnxruntime, features, model_of
from tests.helpers.models import assert_close, parse, run_compiled, run_interpreter, run_onnxruntime
from tests.helpers.sketches import assert_agrees, noise

KERNELS = ["LINEAR", "POLY", "RBF", "SIGMOID"]


def labels(classes, strings):
    return (
        {"classlabels_strings": list("edcba")[:classes]}
        if strings
        else {"classlabels_ints": [9, 4, 6, 1, 0][:classes]}
    )


def test_every_version_of_every_operator_is_built_in():
    schemas = [x for x in onnx.defs.get_all_schemas_with_history() if x.domain == "ai.onnx.ml"]
    assert schemas
    assert [x.name for x in schemas if not registry.find(x.domain, x.name, x.since_version)] == []


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_linear_models(run, transform):
    rng = np.random.default_rng(0)
    weights = {"coefficients": rng.uniform(-0.02, 0.02, 12), "intercepts": [0.3, 0.32, 0.28]}
    weights |= {"post_transform": transform, "tolerance": 1e-3 if transform == "PROBIT" else 1e-5}
    assert_as_onnxruntime(run, "LinearRegressor", features(rng, "f4"), **weights, targets=3)
    assert_as_onnxruntime(run, "LinearClassifier", features(rng, "i8"), **weights, **labels(3, strings=True))


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX"])
@pytest.mark.parametrize("strings", [False, True])
def test_a_linear_classifier_with_one_row_of_weights(transform, strings):
    weights = {"coefficients": [0.5, -1.0, 0.25, 0.0], "intercepts": [0.1], "post_transform": transform}
    weights |= labels(2, strings)
    x = features(np.random.default_rng(0), "f8")
    assert_as_onnxruntime(run_interpreter, "LinearClassifier", x, **weights)


def test_a_regressor_of_integers_gives_floats(run):
    results = apply(run, "LinearRegressor", np.int32([1, 2]), coefficients=[0.5, 0.125])
    assert_close(results, [np.float32([[0.75]])])


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("classes", "dtype"), [(2, "i8"), (3, "f4"), (5, "f8")])
@pytest.mark.parametrize("probabilities", [False, True])
def test_random_support_vector_classifiers(kernel, classes, dtype, probabilities):
    rng = np.random.default_rng([classes, KERNELS.index(kernel)])
    counts, pairs = rng.integers(1, 4, classes), classes * (classes - 1) // 2
    machine = labels(classes, strings=probabilities == (classes > 2)) | {
        "kernel_type": kernel,
        "kernel_params": [0.1, 0.5, 3.0],
        "vectors_per_class": counts,
        "support_vectors": rng.normal(size=(counts.sum(), 4)),
        "coefficients": rng.normal(size=(classes - 1, counts.sum())),
        "rho": rng.normal(size=pairs) / 4,
        "post_transform": "LOGISTIC" if kernel == "SIGMOID" else "NONE",
    }
    if probabilities:
        machine |= {"prob_a": rng.uniform(-2, -0.5, pairs), "prob_b": rng.normal(size=pairs)}
    run = run_compiled if KERNELS.index(kernel) == classes % 4 else run_interpreter
    assert_as_onnxruntime(run, "SVMClassifier", features(rng, dtype), **machine)


@pytest.mark.parametrize("kernel", KERNELS)
def test_support_vector_regressors(run, kernel):
    rng = np.random.default_rng(0)
    machine = {"kernel_type": kernel, "kernel_params": [0.1, -0.5, 3.0], "n_supports": 5, "rho": [0.2]}
    machine |= {"support_vectors": rng.normal(size=20), "coefficients": rng.normal(size=5)}
    x = features(rng, "f4")
    assert_as_onnxruntime(run, "SVMRegressor", x, **machine, one_class=int(kernel == "SIGMOID"))


def test_machines_without_support_vectors(run):
    rng = np.random.default_rng(0)
    x, machine = features(rng, "f4"), {"kernel_params": [0.0, 0.0, 0.0], "rho": [0.2]}
    assert_as_onnxruntime(run, "SVMRegressor", x, **machine, coefficients=rng.normal(size=4))
    machine |= labels(3, strings=False) | {"coefficients": rng.normal(size=12)}
    assert_as_onnxruntime(run, "SVMClassifier", x, **machine)


def test_a_radial_kernel_keeps_its_digits_far_from_zero(run):
    machine = {"kernel_type": "RBF", "kernel_params": [1.0, 0.0, 0.0], "n_supports": 1, "rho": [0.0]}
    results = apply(
        run, "SVMRegressor", np.int64([[100_001]]), **machine, support_vectors=[1e5], coefficients=[1.0]
    )
    assert_close(results, [np.exp(np.float32([[-1]]))])


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
def test_distances(run, metric):
    assert_agrees(
        run, f'y = com.microsoft.CDist<metric="{metric}">(x, b)', {"x": noise(5, 3)}, b=noise(4, 3) + 1
    )


@pytest.mark.parametrize(
    ("key", "names"), [("int64", "classlabels_ints=[4,7]"), ("string", 'classlabels_strings=["no","yes"]')]
)
def test_a_classifier_as_scikit_learn_exports_it(run, key, names):
    model = parse(f"""g (float[N,2] x) => ({key}[N] label, seq(map({key}, float)) odds) {{
        label, scores = ai.onnx.ml.LinearClassifier<{names}, coefficients=[1.0,-2.0,-1.0,2.0],
            intercepts=[0.5,-0.5], post_transform="LOGISTIC">(x)
        odds = ai.onnx.ml.ZipMap<{names.replace("_ints", "_int64s")}>(scores) }}""")
    model.opset_import.add(domain="ai.onnx.ml", version=3)
    feeds = {"x": noise(5, 2)}
    (label, odds), (wanted_label, wanted_odds) = run(model, feeds), run_onnxruntime(model, feeds)
    assert_close([label], [wanted_label])
    assert odds == [pytest.approx(row, abs=1e-6) for row in wanted_odds]


@pytest.mark.parametrize(
    ("op_type", "attributes", "cause"),
    [
        ("LinearRegressor", {"targets": 3}, "4 coefficients do not make 3 rows"),
        ("LinearRegressor", {"intercepts": [1.0, 2.0]}, "2 intercepts for 1 targets"),
        ("LinearRegressor", {"post_transform": "TANH"}, "'TANH' is no post_transform"),
        (
            "LinearClassifier",
            {"intercepts": [0.0, 0.0], **labels(3, strings=False)},
            "3 labels for 2 classes",
        ),
        ("SVMRegressor", {"rho": [0.0], "n_supports": 3}, "one coefficient"),
        (
            "SVMClassifier",
            {"rho": [0.0], "vectors_per_class": [1, 1, 2], **labels(3, strings=True)},
            "3 pairs",
        ),
    ],
)
def test_tables_that_do_not_fit_are_refused(op_type, attributes, cause):
    with pytest.raises(stolon.ModelError, match=f"node 'it': .*{cause}"):
        stolon.load(model_of(op_type, noise(1, 4), coefficients=[1.0] * 4, **attributes))


def test_the_wrong_number_of_features_is_an_error():
    with pytest.raises(stolon.InputError, match="the model takes 2 features"):
        apply(run_compiled, "LinearRegressor", noise(3, 1), coefficients=[1.0, 2.0])

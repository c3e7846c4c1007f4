"""Scalers, encoders and maps."""

import numpy as np
import pytest

import stolon
from tests.helpers.ml_nodes import apply, assert_as_onnxruntime, features, map_of, model_of, tensor
from tests.helpers.models import assert_close, parse, run_compiled, run_interpreter, run_onnxruntime
from tests.helpers.sketches import words

TEXTS = words(["b", "", "é"], ["a", "zz", "b"])


@pytest.mark.parametrize("dtype", ["f4", "f8", "i8", "i4"])
@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("Scaler", {"offset": [0.5, -1.25, 0.0, 3.0], "scale": [0.1, 2.0, -1.0, 0.5]}),
        ("Scaler", {"offset": [0.5], "scale": [0.3]}),
        *(("Normalizer", {"norm": norm}) for norm in ("MAX", "L1", "L2")),
        ("FeatureVectorizer", {"inputdimensions": [3]}),
        ("FeatureVectorizer", {"inputdimensions": [6]}),
    ],
)
def test_numbers_of_every_type_give_floats(op_type, attributes, dtype):
    x = features(np.random.default_rng(0), dtype)
    x[0] = 0
    assert_as_onnxruntime(run_compiled if dtype == "i8" else run_interpreter, op_type, x, **attributes)
    assert_as_onnxruntime(run_interpreter, op_type, x[1], **attributes)


@pytest.mark.parametrize("dtype", ["f4", "f8", "i8", "i4"])
def test_binarizer_and_imputer_keep_the_type(run, dtype):
    x = np.array([[-1, 0], [3, -1]], dtype)
    assert_close(apply(run, "Binarizer", x, threshold=-0.5), [np.array([[0, 1], [1, 0]], dtype)])
    if dtype[0] == "f":
        fill = {"imputed_value_floats": [5.0, 6.0], "replaced_value_float": -1.0}
    else:
        fill = {"imputed_value_int64s": [5, 6], "replaced_value_int64": -1}
    assert_close(apply(run, "Imputer", x, **fill), [np.array([[5, 0], [3, 6]], dtype)])


def test_imputer_finds_nan(run):
    x = np.float32([[np.nan, 0], [np.inf, np.nan]])
    assert_as_onnxruntime(run, "Imputer", x, imputed_value_floats=[2.5], replaced_value_float=np.nan)


def test_features_are_picked_and_joined(run):
    model = parse(
        """g (string[N,3] s, int64[N,2] a, int64[N] b, int64[K,1] i)
        => (string[N,K] t, int64[1,K] u, float[N,3] v) {
        t = ai.onnx.ml.ArrayFeatureExtractor(s, i) u = ai.onnx.ml.ArrayFeatureExtractor(b, i)
        c = Unsqueeze(b, one) v = ai.onnx.ml.FeatureVectorizer<inputdimensions=[2,1]>(a, c) }""",
        one=[1],
    )
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    feeds = {
        "s": TEXTS,
        "a": np.int64([[1, 2], [3, 4]]),
        "b": np.int64([5, 6]),
        "i": np.int64([[1], [0], [1]]),
    }
    assert_close(run(model, feeds), run_onnxruntime(model, feeds))


@pytest.mark.parametrize("x", [TEXTS, np.int64([[0, 2, 7], [-1, 3, 1]])])
def test_categories_map_both_ways(run, x):
    names = ["b", "é", "a", "b"]
    assert_as_onnxruntime(
        run, "CategoryMapper", x, cats_strings=names, cats_int64s=[7, 2, 2, 1], default_int64=9
    )
    assert_as_onnxruntime(run, "LabelEncoder", x, 1, classes_strings=names, default_string="?")


@pytest.mark.parametrize("keys", ["strings", "int64s", "floats"])
@pytest.mark.parametrize("values", ["strings", "int64s", "floats"])
def test_label_encoder(run, keys, values):
    tables = {"strings": words("b", "é", "a", "b"), "int64s": np.int64([2**60, -1, 0, -1])}
    tables["floats"] = np.float32([0.1, 0, np.inf, 0.1])
    x = np.append(tables[keys], {"strings": "c", "int64s": 2**60 + 1, "floats": -0.0}[keys]).astype(
        tables[keys].dtype
    )
    attributes = {f"keys_{keys}": tables[keys], f"values_{values}": tables[values][[2, 0, 1, 0]]}
    assert_as_onnxruntime(run, "LabelEncoder", x, 2, **attributes)


@pytest.mark.parametrize("size", [3, 500])
@pytest.mark.parametrize(("version", "dtype"), [(2, "f4"), (4, "f4"), (4, "f8")])
def test_a_nan_key_is_found(run, size, version, dtype):
    keys = np.array([np.nan, *range(size - 1, 0, -1)], dtype)
    table = {"keys_floats": keys} if dtype == "f4" else {"keys_tensor": tensor(keys, dtype)}
    x = np.array([1, np.nan, 0.5, -np.nan, np.inf], dtype)
    results = apply(run, "LabelEncoder", x, version, **table, values_int64s=np.arange(size))
    assert_close(results, [np.int64([size - 1, 0, -1, 0, -1])])


def test_tables_as_tensors_and_the_last_of_equal_keys(run):
    table = {"keys_tensor": tensor([4, 2, 4], "i4"), "values_tensor": tensor([1, 2, 3], "i2")}
    results = apply(run, "LabelEncoder", np.int32([4, 2, 0]), 4, **table, default_tensor=tensor([8], "i2"))
    assert_close(results, [np.int16([3, 2, 8])])


@pytest.mark.parametrize("x", [TEXTS, np.int64([3, 0, 8]), np.float32([[3.7, -0.5], [7, -2]])])
def test_one_hot(run, x):
    categories = {"cats_strings": ["é", "b", "a"]} if x.dtype == object else {"cats_int64s": [3, -2, 0]}
    assert_as_onnxruntime(run, "OneHotEncoder", x, **categories)
    assert_as_onnxruntime(run, "OneHotEncoder", x.ravel()[:1], **categories, zeros=0)
    with pytest.raises(stolon.InputError, match="is not one of the categories"):
        apply(run, "OneHotEncoder", x, **categories, zeros=0)


def test_nan_is_in_no_category(run):
    """ONNX Runtime converts it to an integer, which on Arm is 0."""
    assert_close(
        apply(run, "OneHotEncoder", np.float32([np.nan]), cats_int64s=[3, 0]), [np.float32([[0, 0]])]
    )


@pytest.mark.parametrize(
    ("key", "value", "entries"),
    [
        (object, "f4", {"c": 2.5, "a": 1.0, "z": 3.0}),
        (object, "f8", {"b": 0.1}),
        (object, "i8", {"b": 2**60 + 1}),
        ("i8", "f4", {}),
        ("i8", object, {7: "é"}),
    ],
)
def test_dict_vectorizer(run, key, value, entries):
    keys = ["c", "b", "a"] if key is object else [7, 3]
    vocabulary = {"string_vocabulary" if key is object else "int64_vocabulary": keys}
    results = run(model_of("DictVectorizer", map_of(key, value), **vocabulary), {"x": entries})
    assert_close(
        results, [np.array([[entries.get(k, "" if value is object else 0) for k in keys]], value)], 0
    )


@pytest.mark.parametrize("form", ["DENSE", "SPARSE"])
@pytest.mark.parametrize("to", ["TO_FLOAT", "TO_INT64", "TO_STRING"])
def test_cast_map(run, form, to):
    model = model_of("CastMap", map_of("i8", "f4"), cast_to=to, map_form=form, max_map=5)
    feeds = {"x": {3: 1.5, 0: -2.75, 9: 4.0}}
    assert_close(run(model, feeds), run_onnxruntime(model, feeds))


@pytest.mark.parametrize(
    ("to", "expected"),
    [
        ("TO_FLOAT", np.float32([[-3, 7.5]])),
        ("TO_INT64", np.int64([[-3, 7]])),
        ("TO_STRING", words(["-3", "7.5"])),
    ],
)
def test_cast_map_reads_strings(run, to, expected):
    model = model_of("CastMap", map_of("i8", object), cast_to=to)
    assert_close(run(model, {"x": {2: "7.5", 1: "-3"}}), [expected])


@pytest.mark.parametrize("entries", [{1: 2}, {"a": "2"}, {"a": 2.5}, {"a": None}])
def test_a_map_of_other_types_is_an_error(entries):
    model = model_of("DictVectorizer", map_of(object, "i8"), string_vocabulary=["a"])
    with pytest.raises(stolon.InputError, match="the map is from strings to int64"):
        run_compiled(model, {"x": entries})

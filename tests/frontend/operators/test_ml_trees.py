from itertools import count, product

import numpy as np
import pytest

import stolon
from stolon.backends.cpu.target import host_target
from tests.helpers.ml_nodes import TRANSFORMS, apply, assert_as_onnxruntime, features, model_of, tensor
from tests.helpers.models import assert_close, run_compiled, run_interpreter, run_onnxruntime

MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
AGGREGATES = ["AVERAGE", "SUM", "MIN", "MAX"]
SIDES = np.float32([[-1], [1]])
STUMP = {
    "nodes_treeids": [0, 0, 0],
    "nodes_nodeids": [0, 1, 2],
    "nodes_featureids": [0, 0, 0],
    "nodes_values": [0.0, 0.0, 0.0],
    "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
    "nodes_truenodeids": [1, 0, 0],
    "nodes_falsenodeids": [2, 0, 0],
}
REGRESSOR = STUMP | {
    "n_targets": 1,
    "target_treeids": [0, 0],
    "target_nodeids": [1, 2],
    "target_ids": [0, 0],
    "target_weights": [1.0, 2.0],
}
ENSEMBLE = {
    "n_targets": 1,
    "tree_roots": [0],
    "nodes_featureids": [0],
    "nodes_modes": tensor([0], "u1"),
    "nodes_splits": tensor([0], "f4"),
    "nodes_trueleafs": [1],
    "nodes_truenodeids": [0],
    "nodes_falseleafs": [1],
    "nodes_falsenodeids": [1],
    "leaf_targetids": [0, 0],
    "leaf_weights": tensor([1, 2], "f4"),
}


def sample(rng, dtype):
    x = features(rng, dtype)
    if x.dtype.kind == "f":
        x.flat[::7], x.flat[3::20], x.flat[4::20] = np.nan, np.inf, -np.inf
    return x


def named_trees(rng, votes, choose_targets, low=-1.0):
    """Five random trees, of which the first is one leaf. Their votes come in any order."""
    nodes, cast = [], []

    def grow(tree, ids, depth):
        own = next(ids)
        nodes.append(node := [tree, own, "LEAF", 0, 0])
        if depth and rng.random() < 0.85:
            node[2:] = MODES[rng.integers(6)], grow(tree, ids, depth - 1), grow(tree, ids, depth - 1)
        else:
            cast.extend((tree, own, target) for target in choose_targets())
        return own

    for tree, depth in enumerate([0, 4, 4, 3, 2]):
        grow(3 * tree, count(), depth)
    cast = rng.permutation(cast)
    names = ("treeids", "nodeids", "modes", "truenodeids", "falsenodeids")
    return {
        **{f"nodes_{name}": column for name, column in zip(names, zip(*nodes, strict=True), strict=True)},
        **{f"{votes}_{name}": cast[:, i] for i, name in enumerate(("treeids", "nodeids", "ids"))},
        "nodes_featureids": rng.integers(0, 4, len(nodes)),
        "nodes_values": features(rng, float, len(nodes), 1),
        "nodes_missing_value_tracks_true": rng.integers(0, 2, len(nodes)),
        f"{votes}_weights": rng.uniform(low, 1, len(cast)) / 5,
    }


def in_float64(attributes, *names):
    plain = {name: value for name, value in attributes.items() if name not in names}
    return plain | {f"{name}_as_tensor": tensor(np.ravel(attributes[name]), "f8") for name in names}


@pytest.mark.parametrize(("aggregate", "transform"), list(product(AGGREGATES, TRANSFORMS)))
def test_random_regressors(aggregate, transform):
    rng = np.random.default_rng([AGGREGATES.index(aggregate), TRANSFORMS.index(transform)])
    for width, dtype, version in [(3, "f4", 1), (3, "f8", 3), (2 if transform == "LOGISTIC" else 1, "f4", 3)]:
        voted = min(width, 2) if version == 1 else width  # by each leaf
        trees = named_trees(rng, "target", lambda w=width, n=voted: rng.permutation(w)[:n], low=0.1)
        trees |= {"n_targets": width, "aggregate_function": aggregate, "post_transform": transform}
        if voted == width:
            trees["base_values"] = rng.uniform(0, 0.05, width)
        if dtype == "f8":
            trees = in_float64(trees, "nodes_values", "target_weights", "base_values")
        run = run_compiled if aggregate == "AVERAGE" and version == 1 else run_interpreter
        tolerance = 1e-3 if transform == "PROBIT" else 1e-5  # ONNX Runtime loses digits near a half
        assert_as_onnxruntime(run, "TreeEnsembleRegressor", sample(rng, dtype), version, tolerance, **trees)


@pytest.mark.parametrize("dtype", ["f4", "f8", "i8", "i4"])
@pytest.mark.parametrize("labels", [{"classlabels_int64s": [7, -1, 3]}, {"classlabels_strings": list("abc")}])
def test_random_classifiers(run, dtype, labels):
    rng = np.random.default_rng(1)
    trees = named_trees(rng, "class", lambda: range(3)) | {"base_values": [0.1, 0.0, -0.1]}
    x = sample(rng, dtype)
    assert_as_onnxruntime(run, "TreeEnsembleClassifier", x, **trees, **labels, post_transform="SOFTMAX")


@pytest.mark.parametrize(
    ("low", "transform"), [(0, "NONE"), (0, "SOFTMAX"), (-1, "NONE"), (-1, "LOGISTIC"), (-1, "SOFTMAX")]
)
@pytest.mark.parametrize(("voted", "base"), [(0, None), (0, [0.05]), (1, None)])
def test_two_classes_with_one_score(low, transform, voted, base):
    rng = np.random.default_rng(2)
    trees = named_trees(rng, "class", lambda: [voted], low) | {
        "base_values": base,
        "post_transform": transform,
    }
    labels = {"classlabels_int64s": [5, 9]} if base else {"classlabels_strings": ["no", "yes"]}
    run = run_compiled if base else run_interpreter
    assert_as_onnxruntime(run, "TreeEnsembleClassifier", sample(rng, "f4"), **trees, **labels)


def sigmoid(x):
    return 1 / (1 + np.exp(-np.float32(x)))


@pytest.mark.parametrize(
    ("leaves", "ids", "weights", "options", "labels", "scores"),
    [
        ([1, 1, 2, 2], [0, 1, 0, 1], [0.75, 0.25, 0.25, 0.75], {}, [5, 9], [[0.75, 0.25], [0.25, 0.75]]),
        ([1, 2], [0, 1], [1.0, 2.0], {"base_values": [0.5, 0.25]}, [5, 9], [[1.5, 0.25], [0.5, 2.25]]),
        (
            [1, 2],
            [0, 0],
            [0.25, 2],
            {"post_transform": "LOGISTIC"},
            [9, 9],
            sigmoid([[-0.25, 0.25], [-2, 2]]),
        ),
    ],
)
def test_the_label_of_two_classes_follows_their_scores(run, leaves, ids, weights, options, labels, scores):
    """ONNX Runtime's does not, in these cases."""
    votes = {"class_treeids": [0] * len(ids), "class_nodeids": leaves, "class_ids": ids, **options}
    votes |= {"class_weights": np.float32(weights), "classlabels_int64s": [5, 9]}
    results = apply(run, "TreeEnsembleClassifier", SIDES, **STUMP, **votes)
    assert_close(results, [np.int64(labels), np.float32(scores)])


@pytest.mark.parametrize("aggregate", AGGREGATES)
def test_a_target_with_no_votes_keeps_its_base_value(aggregate):
    trees = REGRESSOR | {"n_targets": 2, "base_values": [0.5, 0.25], "aggregate_function": aggregate}
    results = apply(run_interpreter, "TreeEnsembleRegressor", SIDES, **trees)
    assert_close(results, [np.float32([[1.5, 0.25], [2.5, 0.25]])])


def test_nodes_may_come_in_any_order(run):
    trees = REGRESSOR | {name: column[::-1] for name, column in STUMP.items()}
    assert_close(apply(run, "TreeEnsembleRegressor", SIDES, **trees), [np.float32([[1], [2]])])


def test_one_target_takes_the_logistic_function(run):
    results = apply(run, "TreeEnsembleRegressor", SIDES, **REGRESSOR, post_transform="LOGISTIC")
    assert_close(results, [sigmoid([[1], [2]])])


def indexed_trees(rng, dtype):
    """Five random trees with children before their parents, and tests of membership among their branches."""
    branches, leaves = [], count()

    def grow(depth):
        if not depth:
            return next(leaves), 1
        branches.append((*grow(rng.integers(depth)), *grow(depth - 1)))
        return len(branches) - 1, 0

    roots = [grow(depth)[0] for depth in (1, 4, 4, 3, 2)]
    modes, leaf_count = rng.integers(0, 10, len(branches)).clip(max=6), next(leaves)
    sets = [[*rng.permutation(np.arange(-3, 4))[: rng.integers(1, 7)], np.nan] for _ in modes[modes == 6]]
    names = ("truenodeids", "trueleafs", "falsenodeids", "falseleafs")
    return {
        **{f"nodes_{name}": column for name, column in zip(names, np.transpose(branches), strict=True)},
        "tree_roots": roots,
        "n_targets": 3,
        "nodes_modes": tensor(modes, "u1"),
        "nodes_featureids": rng.integers(0, 4, len(modes)),
        "nodes_splits": tensor(features(rng, float, len(modes), 1).ravel(), dtype),
        "nodes_missing_value_tracks_true": rng.integers(0, 2, len(modes)),
        "membership_values": tensor(np.concatenate(sets), dtype),
        "leaf_targetids": rng.integers(0, 3, leaf_count),
        "leaf_weights": tensor(rng.uniform(0.01, 0.19, leaf_count), dtype),
    }


@pytest.mark.parametrize(("aggregate", "transform"), list(product(range(4), range(5))))
def test_random_ensembles(aggregate, transform):
    rng = np.random.default_rng([aggregate, transform])
    for dtype in ("f4", "f8"):
        trees = indexed_trees(rng, dtype) | {"aggregate_function": aggregate}
        run = run_compiled if aggregate == transform and dtype == "f8" else run_interpreter
        x = sample(rng, dtype).round()  # ONNX Runtime truncates a feature to look it up in some sets
        x = x if host_target().is_x86 else np.where(x == x, x, 1)  # and on Arm that makes 0 of NaN
        swapped = {1: 2, 2: 1}.get(transform, transform)  # it also confuses the codes of SOFTMAX and LOGISTIC
        expected = apply(run_onnxruntime, "TreeEnsemble", x, 5, **trees, post_transform=swapped)
        results = apply(run, "TreeEnsemble", x, 5, **trees, post_transform=transform)
        assert_close(results, expected, 1e-3 if transform == 4 else 1e-5)


def test_the_code_of_the_logistic_function_is_the_standards(run):
    assert_close(apply(run, "TreeEnsemble", SIDES, 5, **ENSEMBLE, post_transform=2), [sigmoid([[1], [2]])])


def test_membership_is_exact(run):
    members = tensor([2, -1, 0.25, np.nan], "f4")
    trees = ENSEMBLE | {"nodes_modes": tensor([6], "u1"), "membership_values": members}
    results = apply(run, "TreeEnsemble", np.float32([[2], [2.5], [0.25], [0], [np.nan]]), 5, **trees)
    assert_close(results, [np.float32([[1], [2], [1], [2], [2]])])


@pytest.mark.parametrize("seed", range(4))
def test_trees_may_share_branches_that_come_in_any_order(seed):
    rng, count = np.random.default_rng(seed), 24
    place = rng.permutation(count)
    trees = ENSEMBLE | {
        "tree_roots": place[:6],
        "nodes_featureids": rng.integers(0, 4, count),
        "nodes_modes": tensor([0] * count, "u1"),
        "nodes_splits": tensor(rng.normal(size=count), "f4"),
    }
    for side in ("true", "false"):
        below = (np.arange(count) + rng.integers(1, 12, count))[place.argsort()]
        trees[f"nodes_{side}leafs"] = (below >= count).astype(int)
        trees[f"nodes_{side}nodeids"] = np.where(below >= count, below % 2, place[below % count])
    x = features(rng, "f4")
    assert_close(*(apply(run, "TreeEnsemble", x, 5, **trees) for run in (run_compiled, run_interpreter)))


def test_an_ensemble_of_half_floats(run):
    trees = ENSEMBLE | {"nodes_splits": tensor([0], "f2"), "leaf_weights": tensor([1, 2], "f2")}
    assert_close(apply(run, "TreeEnsemble", SIDES.astype("f2"), 5, **trees), [np.float16([[1], [2]])])


@pytest.mark.parametrize(
    ("x", "threshold", "expected"),
    [
        (np.float32([0.1, np.nextafter(np.float32(0.1), 0)]), tensor([0.1, 0, 0], "f8"), [2, 1]),
        (np.float64([0.5, 0.5 + 1e-12]), tensor([0.5, 0, 0], "f4"), [1, 2]),
        (np.int64([2, 3]), tensor([2.5, 0, 0], "f4"), [1, 2]),
        (np.float32([-np.inf, np.nan]), tensor([np.nan, 0, 0], "f4"), [2, 2]),
    ],
)
def test_thresholds_compare_exactly(run, x, threshold, expected):
    trees = REGRESSOR | {"nodes_values": None, "nodes_values_as_tensor": threshold}
    assert_close(apply(run, "TreeEnsembleRegressor", x[:, None], **trees), [np.float32(expected)[:, None]])


def test_any_number_of_rows(run):
    rng = np.random.default_rng(3)
    trees, x = named_trees(rng, "target", lambda: [0]) | {"n_targets": 1}, sample(rng, "f4")
    for rows in (x, x[:1], x[:0]):
        assert_as_onnxruntime(run, "TreeEnsembleRegressor", rows, **trees)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"nodes_truenodeids": [7, 0, 0]}, "node 7 of tree 0, which does not exist"),
        ({"nodes_truenodeids": [0, 0, 0]}, "cycle"),
        ({"nodes_modes": ["BRANCH_LT", "BRANCH_GT", "LEAF"]}, "cycle"),
        ({"nodes_modes": ["BRANCH", "LEAF", "LEAF"]}, "'BRANCH' is no mode"),
        ({"nodes_nodeids": [0, 1, 1]}, "the same id"),
        ({"nodes_featureids": [-1, 0, 0]}, "a feature that cannot exist"),
        ({"nodes_featureids": [2**32, 0, 0]}, "a feature that cannot exist"),
        ({"nodes_featureids": [0.5, 0.0, 0.0]}, "must hold integers"),
        ({"nodes_values": [0.0]}, "nodes_values has 1 entries, and needs 3"),
        ({"target_nodeids": [1, 5]}, "node 5 of tree 0"),
        ({"target_ids": [0, 1]}, "votes outside"),
        ({"base_values": [0.0, 1.0]}, "2 base_values"),
        ({"tree_roots": [1]}, "tree_roots"),
        ({"tree_roots": [0], "nodes_falsenodeids": [2]}, "does not exist"),
        ({"tree_roots": [0], "nodes_trueleafs": [0]}, "cycle"),
        ({"tree_roots": [0], "nodes_modes": tensor([7], "u1")}, "nodes_modes"),
    ],
)
def test_a_broken_tree_is_refused(change, cause):
    kind, version, whole = ("", 5, ENSEMBLE) if "tree_roots" in change else ("Regressor", 3, REGRESSOR)
    with pytest.raises(stolon.ModelError, match=f"node 'it': .*{cause}"):
        stolon.load(model_of(f"TreeEnsemble{kind}", SIDES, version, **whole | change))


def test_too_few_features_are_an_error():
    model = model_of("TreeEnsembleRegressor", SIDES, **REGRESSOR | {"nodes_featureids": [2, 0, 0]})
    with pytest.raises(stolon.InputError, match="the trees read 3 features"):
        run_compiled(model, {"x": SIDES})
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 2
    with pytest.raises(stolon.ModelError, match="the trees read 3 features"):
        stolon.load(model)

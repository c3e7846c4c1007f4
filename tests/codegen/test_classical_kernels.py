from dataclasses import replace

import numpy as np
import pytest

import stolon
from stolon.backends.cpu.target import named_target, runnable_targets
from stolon.codegen.cpu.classical.tree_tables import lay_out
from stolon.frontend.operators.ml.forests import from_named_nodes
from stolon.loading.onnx_compiler import OnnxCompiler
from stolon.storage.source import Source
from tests.helpers.ml_nodes import model_of, tensor
from tests.helpers.models import assert_close, load_for, run_compiled, run_interpreter

MODES = np.array(["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"])
SMALL, LARGE = 3, 120  # branches of a tree that is scanned on every target, and of one that is walked


def numbers(rng, dtype, size):
    """Those at which a comparison could go wrong, and their neighbours."""
    info = np.finfo(dtype)
    edges = np.array([0, info.smallest_subnormal, 0.1, 1, info.max, np.inf, np.nan], dtype)
    return rng.choice(np.concatenate([edges, -edges, np.nextafter(edges, 0)]), size)


def forest(rng, branches, dtype="f4", width=1, votes=1, trees=11, shuffled=False):
    """Ragged trees, of which the second is a leaf. A leaf has up to `votes`, and may repeat a target."""
    nodes = []
    for tree in range(trees):
        own, leaves = [[tree, 0, 0, 0]], [0]
        for _ in range(branches * (tree != 1)):
            own[leaves.pop(rng.integers(len(leaves)))][2:] = pair = len(own), len(own) + 1
            own, leaves = own + [[tree, child, 0, 0] for child in pair], [*leaves, *pair]
        nodes += own
    nodes = rng.permutation(nodes) if shuffled else np.array(nodes)
    leaves = nodes[nodes[:, 2] == 0]
    voters = leaves.repeat(rng.integers(0, votes + 1, len(leaves)), 0)
    return {
        **{f"nodes_{x}ids": nodes[:, i] for i, x in enumerate(["tree", "node", "truenode", "falsenode"])},
        "nodes_modes": np.where(nodes[:, 2] == 0, "LEAF", rng.choice(MODES, len(nodes))),
        "nodes_featureids": rng.integers(0, 5, len(nodes)),
        "nodes_values_as_tensor": tensor(numbers(rng, dtype, len(nodes)), dtype),
        "nodes_missing_value_tracks_true": rng.integers(0, 2, len(nodes)),
        "target_treeids": voters[:, 0],
        "target_nodeids": voters[:, 1],
        "target_ids": rng.integers(0, width, len(voters)),
        "target_weights": rng.standard_normal(len(voters)),
        "n_targets": width,
    }


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(20))
def test_random_forests_on_every_target(seed):
    rng, targets = np.random.default_rng(seed), runnable_targets()
    dtype, branches = rng.choice(["f4", "f8"]), (SMALL, LARGE)[seed // 5 % 2]
    width, votes = rng.choice([1, 3, 21]), rng.choice([1, 6])
    trees = forest(rng, branches, dtype, int(width), votes, shuffled=seed % 3 == 0)
    x, aggregate = numbers(rng, dtype, (85, 5)), str(rng.choice(["SUM", "SUM", "AVERAGE", "MIN", "MAX"]))
    model = model_of("TreeEnsembleRegressor", x, **trees, aggregate_function=aggregate)
    with load_for(model, [targets[seed % len(targets)]], threads=2) as loaded:
        whole = loaded.run({"x": x})["y"]
        assert_close([whole], run_interpreter(model, {"x": x}), 1e-6)
        for rows in (slice(0), slice(84, 85), slice(3, 14), slice(1, 68)):
            np.testing.assert_array_equal(loaded.run({"x": x[rows]})["y"], whole[rows])


def test_small_trees_are_scanned_in_whatever_order_their_nodes_come():
    trees = forest(np.random.default_rng(0), SMALL, shuffled=True)
    trees |= {"nodes_modes": tuple(trees["nodes_modes"]), "nodes_values": trees["nodes_featureids"]}
    del trees["nodes_values_as_tensor"]
    read = from_named_nodes(trees, "target")
    assert lay_out(read, 1, "add", most_scanned=SMALL).scan is not None
    assert lay_out(read, 1, "add", most_scanned=1).scan is None
    within_another = np.append(read.roots, read.children.max())
    assert lay_out(replace(read, roots=within_another), 1, "add", most_scanned=SMALL).scan is None


def full_tree(depth):
    """Leaf i holds i, and takes the numbers from i up to i + 1."""
    count = 2**depth - 1
    branches = np.arange(count)
    level = np.frexp(branches + 1)[1] - 1
    trees = {"tree_roots": [0], "n_targets": 1, "nodes_featureids": 0 * branches}
    for side, children in (("true", 2 * branches + 1), ("false", 2 * branches + 2)):
        trees |= {f"nodes_{side}nodeids": np.where(children < count, children, children - count)}
        trees |= {f"nodes_{side}leafs": (children >= count).astype(int)}
    return trees | {
        "nodes_modes": tensor(np.ones(count), "u1"),
        "nodes_splits": tensor((branches + 1.5 - 2**level) * 2 ** (depth - level), "f4"),
        "leaf_targetids": np.zeros(count + 1, int),
        "leaf_weights": tensor(np.arange(count + 1), "f4"),
    }


@pytest.mark.slow
def test_a_huge_tree_names_a_memory_limit_that_works():
    """Its jumps take more than 16 bits."""
    x = np.random.default_rng(0).uniform(0, 2**17, (300, 1)).astype("f4")
    model = model_of("TreeEnsemble", x, 5, **full_tree(17))
    with pytest.raises(stolon.MemoryLimitError) as refusal:
        run_compiled(model, {"x": x}, memory_limit="1MiB")
    assert_close(run_compiled(model, {"x": x}, memory_limit=refusal.value.needed_bytes), [np.floor(x)], 0)


@pytest.mark.slow
def test_trees_run_on_the_cpu_beside_a_gpu(gpu):
    x = np.float32([[0.5], [7], [3.25]])
    model = model_of("TreeEnsemble", x, 5, **full_tree(3), post_transform=2)
    assert_close(run_compiled(model, {"x": x}, device=gpu), [1 / (1 + np.exp(-np.floor(x)))])


def test_trees_that_are_all_leaves_read_no_feature():
    x = np.zeros((70, 0), "f4")
    model = model_of("TreeEnsembleRegressor", x, **forest(np.random.default_rng(0), 0))
    assert_close(run_compiled(model, {"x": x}), run_interpreter(model, {"x": x}))


@pytest.mark.slow
def test_arm_scans_in_vectors():
    model = model_of("TreeEnsemble", np.zeros((1, 1), "f4"), 5, **full_tree(3))
    assert "cmhi" in OnnxCompiler(Source(model.SerializeToString())).assembly(named_target("armv8-a"), "*")


@pytest.mark.sweep
@pytest.mark.parametrize(("count", "dtype"), [(300, "f4"), (1, "f4"), (64, "i8"), (70_000, "i8"), (5, "f8")])
def test_numbers_are_searched_for_in_a_kernel(count, dtype):
    keys = (np.random.default_rng(0).permutation(count) * 2 - count).astype(dtype)
    x = np.append(keys[:200], [keys.min(), keys.max(), keys.min() - 1, keys.max() + 1, keys[0] + 1]).astype(
        dtype
    )
    expected = np.array([*range(min(count, 200)), keys.argmin(), keys.argmax(), -1, -1, -1])
    if dtype != "i8":
        keys, x, expected = (
            np.insert(keys, count, np.nan),
            np.insert(x, 0, np.nan),
            np.append(count, expected),
        )
    tables = {"keys_tensor": tensor(keys, dtype), "values_int64s": np.arange(len(keys))}
    with stolon.load(model_of("LabelEncoder", x, 4, **tables)) as loaded:
        assert_close([loaded.run({"x": x})["y"]], [expected])
        assert not loaded.summary().host_ops


def test_the_probabilities_of_an_svm_are_a_kernel():
    draw = np.random.default_rng(0).standard_normal
    x = np.float32([*draw((20, 3)), [np.nan, 0, 0]])
    tables = {"classlabels_ints": range(4), "vectors_per_class": [2] * 4, "support_vectors": draw(24)}
    tables |= {"coefficients": draw(24), "rho": draw(6), "prob_a": draw(6), "prob_b": draw(6)}
    model = model_of("SVMClassifier", x, **tables)
    with stolon.load(model) as loaded:
        assert_close(list(loaded.run({"x": x}).values()), run_interpreter(model, {"x": x}))
        assert not loaded.summary().host_ops


@pytest.mark.slow
def test_a_memory_limit_takes_the_rows_in_slices():
    x = np.random.default_rng(0).integers(0, 8, (200_000, 10))
    model = model_of("TreeEnsembleRegressor", x, **forest(np.random.default_rng(0), SMALL))
    assert_close(run_compiled(model, {"x": x}, memory_limit="4MiB"), run_compiled(model, {"x": x}), 0)

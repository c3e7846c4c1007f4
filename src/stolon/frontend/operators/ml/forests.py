"""Reads the tables of every tree operator into one checked form, the `Forest`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from stolon.core.dtypes import F32, F64, I32, I64, U8, Array, DType, is_float, limits
from stolon.ir.forest import Forest, Ordering
from stolon.ir.primitive import Mismatch, expect

_ORDERED = Ordering.LESS | Ordering.EQUAL | Ordering.GREATER
_MODES = {  # in the order of their codes
    "BRANCH_LEQ": Ordering.LESS | Ordering.EQUAL,
    "BRANCH_LT": Ordering.LESS,
    "BRANCH_GTE": Ordering.GREATER | Ordering.EQUAL,
    "BRANCH_GT": Ordering.GREATER,
    "BRANCH_EQ": Ordering.EQUAL,
    "BRANCH_NEQ": Ordering.LESS | Ordering.GREATER | Ordering.MISSING,  # NaN differs from every threshold
    "BRANCH_MEMBER": Ordering.EQUAL,
}
_CONDITIONS = np.array(list(_MODES.values()), U8)
_MEMBER, _LEAF = len(_MODES) - 1, -1
_CODES = {name: code for code, name in enumerate(list(_MODES)[:_MEMBER])} | {"LEAF": _LEAF}

Tables = Mapping[str, Any]  # a node's attributes


def from_named_nodes(tables: Tables, votes: str) -> Forest:
    """The form of the older classifier and regressor, whose nodes go by a tree's id and their own.

    `votes` starts the names of the attributes that give the leaves' weights.
    """
    names = tables.get("nodes_modes", ())
    expect(isinstance(names, tuple) and len(names) > 0, "has no nodes_modes")
    if unknown := set(names) - _CODES.keys():
        raise Mismatch(f"{unknown.pop()!r} is no mode of a node")
    modes, count = np.fromiter(map(_CODES.__getitem__, names), I64), len(names)
    trees = _integers(tables, "nodes_treeids", count)
    directory = _Directory(trees, _integers(tables, "nodes_nodeids", count))
    is_leaf = modes == _LEAF
    nodes, branches = np.where(is_leaf, -is_leaf.cumsum(), (~is_leaf).cumsum() - 1), np.flatnonzero(~is_leaf)
    children = [
        directory.find(trees[branches], _integers(tables, name, count)[branches], name)
        for name in ("nodes_falsenodeids", "nodes_truenodeids")
    ]

    weights = floats(tables, f"{votes}_weights")
    voter_trees, voter_ids, targets = (
        _integers(tables, f"{votes}_{name}", len(weights)) for name in ("treeids", "nodeids", "ids")
    )
    voters = nodes[directory.find(voter_trees, voter_ids, f"{votes}_nodeids")]
    kept = np.flatnonzero(voters < 0)  # old converters also wrote weights for branches

    # A tree's root is its first node that is nobody's child. A tree with none has a cycle.
    orphans = np.flatnonzero(np.bincount(np.ravel(children), minlength=count) == 0)
    roots = orphans[np.unique(trees[orphans], return_index=True)[1]]
    return _checked(
        Forest(
            roots=nodes[roots],
            features=_integers(tables, "nodes_featureids", count)[branches],
            thresholds=floats(tables, "nodes_values", count)[branches],
            conditions=_CONDITIONS[modes[branches]],
            children=nodes[np.stack(children, 1)],
            leaves=count - len(branches),
            voters=~voters[kept],
            targets=targets[kept],
            weights=weights[kept],
        ),
        _tracks_true(tables, count)[branches],
    )


def from_indexed_nodes(tables: Tables) -> Forest:
    """The form of TreeEnsemble, whose branches and leaves go by their positions."""
    modes, weights = _integers(tables, "nodes_modes"), floats(tables, "leaf_weights")
    count, roots = len(modes), _integers(tables, "tree_roots")
    expect(_within(modes, len(_MODES)), f"the nodes_modes must be from 0 to {_MEMBER}")
    expect(len(roots) > 0 and _within(roots, count), "the tree_roots must be positions of nodes")
    children = []
    for side in ("false", "true"):
        positions = _integers(tables, f"nodes_{side}nodeids", count)
        is_leaf = _integers(tables, f"nodes_{side}leafs", count) != 0
        is_valid = _within(positions, np.where(is_leaf, len(weights), count))
        expect(is_valid, f"nodes_{side}nodeids names a node or a leaf that does not exist")
        children.append(np.where(is_leaf, ~positions, positions))
    forest = Forest(
        roots=roots,
        features=_integers(tables, "nodes_featureids", count),
        thresholds=floats(tables, "nodes_splits", count),
        conditions=_CONDITIONS[modes],
        children=np.stack(children, 1),
        leaves=len(weights),
        voters=np.arange(len(weights)),
        targets=_integers(tables, "leaf_targetids", len(weights)),
        weights=weights,
    )
    tests = np.flatnonzero(modes == _MEMBER)
    return _checked(
        *_with_sets(forest, _tracks_true(tables, count), tests, floats(tables, "membership_values"))
    )


def _with_sets(forest: Forest, tracks_true: Array, tests: Array, members: Array) -> tuple[Forest, Array]:
    """Makes each test of membership a chain of tests of equality. A NaN ends each set in `members`."""
    if not len(tests):
        return forest, tracks_true
    if not len(members) or not np.isnan(members[-1]):
        members = np.append(members, members.dtype.type(np.nan))
    ends = np.flatnonzero(np.isnan(members))
    expect(len(ends) == len(tests), f"has {len(ends)} sets for {len(tests)} tests of membership")
    # Every entry gets a new branch. That of a NaN equals nothing, and leads on to the test's false child.
    owners, links = np.repeat(tests, np.diff(ends, prepend=-1)), len(tracks_true) + np.arange(len(members))
    chains = np.stack([links + 1, forest.children[owners, 1]], 1)
    chains[ends, 0] = forest.children[tests, 0]
    thresholds, children = forest.thresholds.copy(), forest.children.copy()
    thresholds[tests], children[tests, 0] = np.nan, links[np.append(0, ends[:-1] + 1)]
    forest = replace(
        forest,
        features=np.append(forest.features, forest.features[owners]),
        thresholds=np.append(thresholds, members),
        conditions=np.append(forest.conditions, forest.conditions[owners]),
        children=np.concatenate([children, chains]),
    )
    return forest, np.append(tracks_true, tracks_true[owners])


def _checked(forest: Forest, tracks_true: Array) -> Forest:
    """`tracks_true` marks the branches that are true of a missing feature."""
    expect(_within(forest.features, limits(I32)[1]), "nodes_featureids has a feature that cannot exist")
    expect(_within(forest.targets, limits(I32)[1]), "a leaf votes for a class or a target that cannot exist")
    # Only "differs" is true of a threshold of NaN, and it is true of every feature.
    is_void, differs = np.isnan(forest.thresholds), forest.conditions == _MODES["BRANCH_NEQ"]
    conditions = np.where(is_void, differs * (_ORDERED | Ordering.MISSING), forest.conditions)
    order = _parents_first(forest.children)
    numbers = np.append(order.argsort(), np.arange(-forest.leaves, 0))
    return replace(
        forest,
        roots=numbers[forest.roots],
        features=forest.features.astype(I32)[order],
        thresholds=np.where(is_void, 0, forest.thresholds)[order],
        conditions=(conditions | tracks_true * Ordering.MISSING).astype(U8)[order],
        children=numbers[forest.children[order]],
    )


def _parents_first(children: Array) -> Array:
    """An order of the branches, tree by tree. This is Kahn's algorithm, a level at a time."""
    count, trees = len(children), np.arange(len(children))
    if ((children < 0) | (children > trees[:, None])).all():
        return trees  # as most converters write them
    parents_left, levels = np.bincount(children[children >= 0], minlength=count), []
    level, trees[parents_left > 0] = np.flatnonzero(parents_left == 0), 0
    while len(level):
        levels.append(level)
        parents, sides = np.nonzero(children[level] >= 0)
        below = children[level[parents], sides]
        np.maximum.at(trees, below, trees[level[parents]])  # a shared branch goes with its last tree
        np.subtract.at(parents_left, below, 1)
        level = np.unique(below[parents_left[below] == 0])
    expect(not parents_left.any(), "a tree has a cycle")
    order = np.concatenate(levels)
    return np.asarray(order[trees[order].argsort(kind="stable")])


class _Directory:
    """Finds nodes by the ids of their trees and their own."""

    def __init__(self, trees: Array, ids: Array) -> None:
        self._keys, self._positions = np.unique(self._key(trees, ids), return_index=True)
        expect(len(self._keys) == len(ids), "two nodes of one tree have the same id")

    def find(self, trees: Array, ids: Array, attribute: str) -> Array:
        keys = self._key(trees, ids)
        places = np.minimum(np.searchsorted(self._keys, keys), len(self._keys) - 1)
        for lost in np.flatnonzero(self._keys[places] != keys)[:1]:
            raise Mismatch(f"{attribute} names node {ids[lost]} of tree {trees[lost]}, which does not exist")
        return np.asarray(self._positions[places])

    @staticmethod
    def _key(trees: Array, ids: Array) -> Array:
        expect(all((x == x.astype(I32)).all() for x in (trees, ids)), "the ids of nodes must fit in 32 bits")
        return np.asarray((trees << 32) + ids)


def floats(tables: Tables, name: str, length: int | None = None) -> Array:
    """A list is float32, and a tensor may be float64."""
    value = tables.get(f"{name}_as_tensor", tables.get(name, ()))
    is_double = isinstance(value, np.ndarray) and value.dtype == F64
    return _column(name, value, F64 if is_double else F32, length)


def _integers(tables: Tables, name: str, length: int | None = None) -> Array:
    return _column(name, tables.get(name, ()), I64, length)


def _tracks_true(tables: Tables, count: int) -> Array:
    """As in ONNX Runtime, it may stop short of the last node."""
    flags = _integers(tables, "nodes_missing_value_tracks_true")[:count] != 0
    return np.pad(flags, (0, count - len(flags)))


def _column(name: str, value: Any, dtype: DType, length: int | None) -> Array:
    column, noun = np.asarray(value).ravel(), "numbers" if is_float(dtype) else "integers"
    expect(not column.size or np.can_cast(column.dtype, dtype, "same_kind"), f"{name} must hold {noun}")
    expect(length in (None, len(column)), f"{name} has {len(column)} entries, and needs {length}")
    return column.astype(dtype, copy=False)


def _within(indices: Array, count: Array | float) -> bool:
    return bool(((indices >= 0) & (indices < count)).all())

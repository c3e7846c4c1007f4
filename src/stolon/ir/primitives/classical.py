"""Host primitives of classical models: tree ensembles, tables of keys, and the probabilities of an SVM."""

import reprlib
from enum import IntFlag
from typing import NamedTuple

import numpy as np

from stolon.core.dtypes import F64, I64, Array
from stolon.ir.primitive import Kind, Primitive
from stolon.ir.primitives.reductions import COMBINERS, identity

VOTES_PER_BLOCK = 1 << 16  # rows are taken in blocks, which bounds the temporaries
MOST_COUPLING_SWEEPS = 100


class Ordering(IntFlag):
    """How a feature compares with a threshold."""

    LESS = 1
    EQUAL = 2
    GREATER = 4
    MISSING = 8  # the feature is NaN


class Forest(NamedTuple):
    """Decision trees as flat tables. They have no cycles, and every index in them is in range.

    A node is the index of a branch, or `~i` for leaf i. Branches may share children.
    """

    roots: Array  # int32, a node for each tree
    features: Array  # int32, for each branch
    thresholds: Array  # of the rows' type, and never NaN
    conditions: Array  # uint8, the `Ordering`s for which a branch is true
    children: Array  # int32, a branch's false node and its true one
    first_votes: Array  # int32; leaf i casts the votes from `first_votes[i]` up to `first_votes[i + 1]`
    targets: Array  # int32, for each vote
    weights: Array  # of the rows' type


def _tree_ensemble(rows: Array, *tables: Array, width: int, combine: str) -> Array:
    """Each row's votes for each of `width` targets, joined by add, min or max. No votes give 0."""
    forest, scores = Forest(*tables), np.empty((len(rows), width), rows.dtype)
    votes_per_leaf = -(-len(forest.weights) // (len(forest.first_votes) - 1))
    step = 1 + VOTES_PER_BLOCK // (len(forest.roots) * votes_per_leaf + width)
    for start in range(0, len(rows), step):
        leaves = _leaves(rows[start : start + step], forest)
        scores[start : start + step] = _tally(leaves, forest, width, combine)
    return scores


def _leaves(rows: Array, forest: Forest) -> Array:
    """The leaf that each row reaches in each tree. All the walks descend together, a level at a time."""
    nodes = np.tile(forest.roots, len(rows))
    walks = np.flatnonzero(nodes >= 0)
    while len(walks):
        branches = nodes[walks]
        x = rows[walks // len(forest.roots), forest.features[branches]]
        threshold = forest.thresholds[branches]
        ordering = (x >= threshold).view(np.uint8) + (x > threshold) + np.isnan(x) * np.uint8(3)
        nodes[walks] = reached = forest.children[branches, forest.conditions[branches] >> ordering & 1]
        walks = walks[reached >= 0]
    return ~nodes.reshape(len(rows), -1)


def _tally(leaves: Array, forest: Forest, width: int, combine: str) -> Array:
    firsts = forest.first_votes[leaves.ravel()]
    counts = forest.first_votes[leaves.ravel() + 1] - firsts
    votes = np.repeat(firsts - (counts.cumsum() - counts), counts) + np.arange(counts.sum())
    cells = np.repeat(np.arange(len(leaves)) * width, counts.reshape(leaves.shape).sum(1))
    cells += forest.targets[votes]
    scores = np.zeros(len(leaves) * width, F64)
    scores[cells] = identity(combine, F64)
    COMBINERS[combine].at(scores, cells, forest.weights[votes].astype(F64))
    return scores.reshape(-1, width)


def _find_keys(x: Array, keys: Array, *, required: bool) -> Array:
    """Each element's position among the sorted `keys`, or their count if it is not there. NaN finds NaN."""
    flat = x.ravel()
    positions = np.minimum(np.searchsorted(keys, flat), len(keys) - 1)
    nearest = keys[positions]
    found = (nearest == flat) | ((nearest != nearest) & (flat != flat))
    if required and not found.all():
        raise ValueError(f"{reprlib.repr(flat[~found].item(0))} is not one of the categories")
    return np.where(found, positions, len(keys)).astype(I64).reshape(x.shape)


def _couple_pairs(beats: Array) -> Array:
    """Each class's probability, from `beats[row, i, j]`: that of i against j alone, and 0 for i = j.

    This is the second method of Wu, Lin and Weng (2004). It stops as early as LIBSVM does, since an exact
    solution would differ from the trained model's own answer in the third digit.
    """
    count, classes, _ = beats.shape
    q = -beats * beats.swapaxes(1, 2)
    q[:, range(classes), range(classes)] = np.square(beats).sum(1)
    probabilities = np.full((count, classes), 1 / classes, beats.dtype)
    unsettled = np.arange(count)
    for _ in range(MOST_COUPLING_SWEEPS):
        p = probabilities[unsettled]
        qp = np.einsum("nij,nj->ni", q, p)
        pqp = (p * qp).sum(1, keepdims=True)
        moving = np.abs(qp - pqp).max(1) >= 0.005 / classes
        probabilities[unsettled[np.isnan(pqp[:, 0])]] = np.nan
        if not moving.any():
            break
        unsettled, q, p, qp = unsettled[moving], q[moving], p[moving], qp[moving]
        for i in range(classes):
            change = ((p * qp).sum(1) - qp[:, i]) / q[:, i, i]
            p[:, i] += change
            qp += change[:, None] * q[:, i]
            p, qp = p / (1 + change[:, None]), qp / (1 + change[:, None])
        probabilities[unsettled] = p
    return probabilities


PRIMITIVES = (
    Primitive("tree_ensemble", Kind.HOST, None, _tree_ensemble),
    Primitive("find_keys", Kind.HOST, None, _find_keys),
    Primitive("couple_pairs", Kind.HOST, None, _couple_pairs),
)

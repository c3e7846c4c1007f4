"""The primitives of classical models: tree ensembles, tables of keys, and the probabilities of an SVM."""

import reprlib
from itertools import repeat

import numpy as np

from stolon.core.dtypes import F64, I64, Array
from stolon.ir.forest import Forest
from stolon.ir.primitive import Kind, Primitive, Type, Typed, per_element
from stolon.ir.primitives.reductions import COMBINERS, identity
from stolon.ir.vocabulary import Vocabulary

MOST_COUPLING_SWEEPS, COUPLING_TOLERANCE = 100, 0.005


def _scores_type(rows: Typed, *, width: int, **_: object) -> Type:
    return Type(rows.dtype, (rows.shape[0], width))


def _tree_ensemble(rows: Array, *, forest: Forest, width: int, combine: str) -> Array:
    """Each row's votes for each of `width` targets, joined by add, min or max. No votes give 0."""
    scores = np.zeros((len(rows), width), F64)
    for row, totals in zip(rows, scores, strict=True):
        nodes = forest.roots.copy()
        while len(branches := nodes[nodes >= 0]):
            x, threshold = row[forest.features[branches]], forest.thresholds[branches]
            ordering = np.select([x < threshold, x == threshold, x > threshold], [0, 1, 2], 3)
            nodes[nodes >= 0] = forest.children[branches, forest.conditions[branches] >> ordering & 1]
        times = np.bincount(~nodes, minlength=forest.leaves)[forest.voters]  # trees may share a leaf
        targets, weights = forest.targets.repeat(times), forest.weights.repeat(times)
        totals[targets] = identity(combine, F64)
        COMBINERS[combine].at(totals, targets, weights.astype(F64))
    return scores.astype(rows.dtype)


def _find_keys(x: Array, *, vocabulary: Vocabulary, required: bool) -> Array:
    """Each element's number, or -1 if it is no key."""
    items = x.ravel().tolist()
    numbers = list(map(vocabulary.index.get, items, repeat(-1)))
    if required and -1 in numbers:
        raise ValueError(f"{reprlib.repr(items[numbers.index(-1)])} is not one of the categories")
    return np.array(numbers, I64).reshape(x.shape)


def _couple_pairs(matrices: Array) -> Array:
    """For each row's symmetric matrix q, the probabilities p that make `p @ q @ p` least.

    This is the second method of Wu, Lin and Weng (2004). It stops as early as LIBSVM does, since an exact
    solution would differ from the trained model's own answer in the third digit.
    """
    count, classes, _ = matrices.shape
    probabilities = np.full((count, classes), 1 / classes, matrices.dtype)
    for p, q in zip(probabilities, matrices, strict=True):
        for _ in range(MOST_COUPLING_SWEEPS):
            if abs(q @ p - p @ q @ p).max() < COUPLING_TOLERANCE / classes:
                break
            for i in range(classes):
                p[i] += (p @ q @ p - q[i] @ p) / q[i, i]
                p[:] /= p.sum()
    return probabilities


PRIMITIVES = (
    Primitive("tree_ensemble", Kind.KERNEL, _scores_type, _tree_ensemble, deferred=True, cpu_only=True),
    Primitive("find_keys", Kind.HOST, lambda x, **_: Type(I64, x.shape), _find_keys, per_element(96)),
    Primitive(
        "couple_pairs", Kind.KERNEL, lambda q: Type(q.dtype, q.shape[:2]), _couple_pairs, cpu_only=True
    ),
)

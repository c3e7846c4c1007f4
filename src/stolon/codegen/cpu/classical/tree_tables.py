"""Lays a forest out so that every step is `node += node.jump + (keys[node.column] > node.threshold)`.

A row's *keys* are its features as unsigned integers of the same order, so a comparison is exact. Whatever
else a branch asks is settled by the column of keys that it reads. A missing feature has the least key there
or the greatest, and a test of equality counts from its threshold, so that every other number is above 0.
"""

from typing import NamedTuple

import numpy as np

from stolon.core.dtypes import F64, I32, I64, U16, U32, Array
from stolon.ir.forest import Forest, Ordering

LONGEST_RUN = 16


class Columns(NamedTuple):
    """A key is its feature's ordinal less an origin. One more column follows these, and is always 0."""

    features: Array
    origins: Array
    missing: Array  # the key of NaN


class Votes(NamedTuple):
    """Runs of weights for neighbouring targets. Every leaf has one or more, which follow one another."""

    weights: Array  # [runs, length]
    targets: Array  # a run's first, or the complement of that if the leaf has another run


class Scan(NamedTuple):
    """A second form, of small trees. A node is the number of a branch, or the complement of a leaf's run."""

    branches: Array  # each one's number, column and threshold, and its nodes for keys up to that and above
    spans: Array  # each tree's root, and the end of its branches


class Tables(NamedTuple):
    """A leaf is a node that stays put: it reads the column of zeros, and its threshold is its first run."""

    roots: Array
    nodes: Array  # records of a threshold, a column and a jump
    columns: Columns
    votes: Votes
    scan: Scan | None


def lay_out(forest: Forest, width: int, combine: str, most_scanned: int) -> Tables:
    """`most_scanned` is a number of branches for each tree."""
    columns, column_of, thresholds, children = _comparisons(forest)
    votes, first_runs = _votes(forest, width, combine)
    # A branch's children are neighbours. A root comes just before its own, which keeps the jumps short.
    tops, branches = np.maximum(forest.roots, 0).astype(I64), np.arange(len(children))
    roots = 2 * tops + tops.argsort().argsort()
    pairs = 2 * branches + np.searchsorted(np.sort(tops), branches, "right")
    held = np.empty(len(roots) + children.size, I64)
    held[roots], held[pairs], held[pairs + 1] = forest.roots, *children.T

    def of_nodes(of_branches: Array, of_leaves: Array | int) -> Array:
        leaves = np.broadcast_to(of_leaves, forest.leaves)[::-1]  # since leaf i is node `~i`
        return np.asarray(np.append(of_branches, leaves.astype(of_branches.dtype))[held])

    jumps = np.where(held < 0, 0, of_nodes(pairs, 0) - np.arange(len(held)))
    index = U16 if max(len(columns.features), jumps.max()) < 2**16 else U32
    record = np.dtype([("threshold", thresholds.dtype), ("column", index), ("jump", index)], align=True)
    nodes = np.zeros(len(held), record)
    nodes["threshold"], nodes["jump"] = of_nodes(thresholds, first_runs), jumps
    nodes["column"] = of_nodes(column_of, len(columns.features))
    is_small = len(children) <= most_scanned * len(roots)
    scan = _scan(forest.roots, column_of, thresholds, children, first_runs) if is_small else None
    return Tables(roots, nodes, columns, votes, scan)


def _scan(roots: Array, columns: Array, thresholds: Array, children: Array, first_runs: Array) -> Scan | None:
    """None unless each tree's branches lie together, and belong to no other."""
    branches, bounds = np.arange(len(children)), np.append(np.sort(roots), len(children))
    ends = bounds[np.searchsorted(bounds, branches, "right")]
    if not len(children) or (children >= ends[:, None]).any():
        return None
    numbers = np.append(branches, ~first_runs[::-1])
    fields = [x.astype(thresholds.dtype) for x in (branches, columns, thresholds, *numbers[children].T)]
    return Scan(np.stack(fields, 1), np.stack([numbers[roots], ends[np.maximum(roots, 0)]], 1))


def _ordinal(x: Array) -> Array:
    """How many floats lie from 0 up to each one, or minus as many down to it, wrapped around."""
    magnitude = abs(x).view(f"u{x.itemsize}")
    return np.where(x < 0, -magnitude, magnitude)


def _comparisons(forest: Forest) -> tuple[Columns, Array, Array, Array]:
    """Also each branch's column and threshold, and its children for a key up to that and above it."""
    less, equal, greater, missing = (forest.conditions & int(ordering) > 0 for ordering in Ordering)
    is_ordered, at = less != greater, _ordinal(forest.thresholds)
    is_equality = ~is_ordered & (equal != greater)
    floor = _ordinal(np.array([-np.inf], forest.thresholds.dtype)) - 1
    origins = np.where(is_equality, at, floor)
    # A branch that tells no numbers apart has them all above 0.
    thresholds = np.where(is_ordered, at - floor - (equal == greater), 0)
    children = np.where(greater[:, None], forest.children, forest.children[:, ::-1])

    is_high, origin_of = missing == greater, np.unique(origins, return_inverse=True)[1]
    identities = (origin_of << 32) + (forest.features.astype(I64) << 1) + is_high
    _, firsts, column_of = np.unique(identities, return_index=True, return_inverse=True)
    columns = Columns(forest.features[firsts], origins[firsts], -is_high[firsts].astype(at.dtype))
    return columns, column_of, thresholds, children


def _votes(forest: Forest, width: int, combine: str) -> tuple[Votes, Array]:
    """Also each leaf's first run. A leaf with no votes adds 0, or else votes past the last target."""
    kept = forest.weights != 0 if combine == "add" else slice(None)  # a pure leaf has one vote that counts
    voters, targets, weights = forest.voters[kept].astype(I64), forest.targets[kept], forest.weights[kept]
    counts = np.bincount(voters, minlength=forest.leaves)
    if combine == "add" and len(voters) > 1.25 * np.count_nonzero(counts):
        length = min(1 << (width - 1).bit_length(), LONGEST_RUN)
    else:
        length = 1
    silent = np.flatnonzero(counts == 0)
    voters, weights = np.append(voters, silent), np.pad(weights, (0, len(silent)))
    targets = np.pad(targets, (0, len(silent)), constant_values=0 if combine == "add" else width)

    runs, run_of = np.unique((voters << 32) + targets // length * length, return_inverse=True)
    table = np.zeros((len(runs), length), F64)
    cells = run_of * length + targets % length
    if combine != "add":
        table.ravel()[cells] = weights
    join = {"add": np.add, "min": np.minimum, "max": np.maximum}[combine]
    with np.errstate(all="ignore"):  # a leaf may vote twice for a target, and with any number
        join.at(table.ravel(), cells, weights.astype(F64))
        table = table.astype(weights.dtype)
    leaves, starts = runs >> 32, runs.astype(I32)
    goes_on = np.diff(leaves, append=-1) == 0
    return Votes(table, np.where(goes_on, ~starts, starts)), np.searchsorted(leaves, np.arange(forest.leaves))

"""Decision trees, in the one form that every tree operator is read into."""

from dataclasses import dataclass
from enum import IntFlag

from stolon.core.dtypes import Array


class Ordering(IntFlag):
    """How a feature compares with a threshold."""

    LESS = 1
    EQUAL = 2
    GREATER = 4
    MISSING = 8  # the feature is NaN


@dataclass(frozen=True, eq=False, repr=False)
class Forest:
    """Flat tables, in which every index is in range and a branch comes before its children.

    A node is the index of a branch, or `~i` for leaf i. Branches may share children.
    """

    roots: Array  # a node for each tree
    features: Array  # for each branch
    thresholds: Array  # of the rows' type, and never NaN
    conditions: Array  # the `Ordering`s for which a branch is true
    children: Array  # a branch's false node and its true one
    leaves: int
    voters: Array  # the leaf that casts each vote
    targets: Array  # for each vote
    weights: Array  # of the rows' type

    def __repr__(self) -> str:
        return f"<{len(self.roots)} trees with {self.leaves} leaves>"

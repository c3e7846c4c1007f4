"""Chooses where to cut a sequence of steps.

Each aim in turn narrows the stages that are allowed: weights that fit the limit, then the fastest slowest
stage. Of what remains, the split with the least traffic and the most even shares is taken.
"""

from itertools import pairwise

import numpy as np

from stolon.core.dtypes import Array
from stolon.core.errors import InputError
from stolon.distributed.partition.step_costs import StepCosts

RESOLUTION = 256  # cuts are weighed at about this many even shares of the time, the weights and the steps
WORKSPACE_SHARE = 0.15  # of a limit, at least: runs may be larger than planned, and several are in flight
WORKSPACE_PER_LIVE_BYTE = 2
NEARLY = 1.01  # estimates that differ by less are a tie
MEMORY_IMPORTANCE = 0.05  # of even weights, beside even times


def choose_cuts(costs: StepCosts, count: int, memory_limit: int | None) -> list[int]:
    """`count + 1` positions, from before the first step to after the last."""
    if count == 1:
        return [0, len(costs.seconds)]
    places = np.flatnonzero(np.isfinite(costs.cut_seconds[1:-1])) + 1
    if count > len(places) + 1:
        raise InputError(
            f"the model cannot be split into {count} stages: it can make at most {len(places) + 1}, since "
            "each needs a node that reads a tensor, and only numeric tensors can pass between them"
        )
    cuts = np.array([0, *_shortlist(costs, places, max(RESOLUTION, count)), len(costs.seconds)])

    # Entry [i, j] of each table is for a stage from cuts[i] to cuts[j].
    elapsed, cut_seconds = np.append(0, np.cumsum(costs.seconds))[cuts], costs.cut_seconds[cuts]
    seconds = (elapsed + cut_seconds)[None, :] - (elapsed - cut_seconds)[:, None]
    weights = _weight_table(costs, cuts)
    allowed = cuts[:, None] < cuts[None, :]

    def least_peak(table: Array) -> float:
        return NEARLY * _best_path(np.where(allowed, table, np.inf), count, np.maximum)[0]

    if memory_limit is not None:
        memory = weights + np.maximum(WORKSPACE_SHARE * memory_limit, _workspace_table(costs, cuts))
        allowed &= memory <= max(memory_limit, least_peak(memory))
    allowed &= seconds <= least_peak(seconds)
    unevenness = (
        _shares(seconds, elapsed[-1]) ** 2 + MEMORY_IMPORTANCE * _shares(weights, weights[0, -1]) ** 2
    )
    return [int(cuts[i]) for i in _best_path(np.where(allowed, unevenness, np.inf), count, np.add)[1]]


def _best_path(table: Array, length: int, combine: np.ufunc) -> tuple[float, list[int]]:
    """The cheapest way from the first cut to the last in `length` stages, and its cost."""
    best, choices = table[0], []
    for _ in range(length - 1):
        options = combine(best[:, None], table)
        choices.append(options.argmin(axis=0))
        best = options.min(axis=0)
    path = [len(table) - 1]
    for choice in reversed(choices):
        path.append(int(choice[path[-1]]))
    return float(best[-1]), [0, *reversed(path)]


def _shortlist(costs: StepCosts, places: Array, resolution: int) -> list[int]:
    """The cheapest of each run of places that hardly differ, which keeps the search linear in the steps."""
    loaded = np.zeros(len(costs.seconds))
    for nbytes, steps in costs.weights:
        loaded[steps[0]] += nbytes
    elapsed = np.cumsum(costs.seconds)
    measures = elapsed[places - 1], np.cumsum(loaded)[places - 1], np.arange(len(places)) + 1
    marks = sum(np.floor(_shares(measure * resolution, measure[-1])) for measure in measures)
    runs = np.split(places, np.flatnonzero(np.diff(marks)) + 1)
    return [run[costs.cut_seconds[run].argmin()] for run in runs]


def _weight_table(costs: StepCosts, cuts: Array) -> Array:
    """A weight counts once in a stage, at its first use there."""
    changes = np.zeros((len(cuts), len(cuts)))
    for nbytes, steps in costs.weights:
        for previous, use in pairwise([0, *np.unique(np.searchsorted(cuts, steps, "right"))]):
            changes[previous, use] += nbytes
            changes[use, use] -= nbytes
    return changes.cumsum(axis=0).cumsum(axis=1)


def _workspace_table(costs: StepCosts, cuts: Array) -> Array:
    peaks = np.append(0, np.maximum.reduceat(costs.live_bytes, cuts[:-1]))
    table = np.where(cuts[:, None] < cuts[None, :], peaks, 0)
    return WORKSPACE_PER_LIVE_BYTE * np.maximum.accumulate(table, axis=1)


def _shares(amounts: Array, total: float) -> Array:
    return amounts / (total or 1)

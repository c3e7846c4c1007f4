"""RDMA with each other feature. Workers are slow to start in the guest, so a trial has many features at once.

As a program, this runs the trials over the default transport, to fill a cache for the guest.
"""

import shutil
import tempfile
from pathlib import Path

import pytest

from stolon.cache import Cache
from tests.stress.features import (
    BFLOAT16,
    CONTROL_FLOW,
    DROP_IN,
    GENERATION,
    LIMIT,
    MAP,
    OPENCL,
    PACKED_WEIGHTS,
    PLACEMENT,
    PROFILING,
    QUANTISED,
    RDMA,
    STAGES,
    SUBMIT,
    TREE_ENSEMBLE,
    label,
)
from tests.stress.test_generation_pairs import try_generation
from tests.stress.test_pairs import WORKING, try_together

TRIALS = [
    {LIMIT, MAP, PROFILING, CONTROL_FLOW, TREE_ENSEMBLE, PACKED_WEIGHTS, QUANTISED},
    {DROP_IN, SUBMIT, OPENCL, PLACEMENT, BFLOAT16},
    {GENERATION},
]


def run(features, folder):
    (try_generation if GENERATION in features else try_together)(features, folder)


@pytest.mark.parametrize("features", TRIALS, ids=label)
def test_together(rdma, features, tmp_path, request, monkeypatch):
    if LIMIT in features:  # a worker that can write no folder counts its files against the limit
        monkeypatch.setenv("STOLON_CACHE_DIR", str(shutil.copytree(Cache().folder, tmp_path / "cache")))
    if OPENCL in features:
        request.getfixturevalue("opencl")
    run(features | {STAGES, RDMA}, tmp_path)


def test_the_trials_have_every_pair():
    assert set().union(*(pair for pair in WORKING if RDMA in pair)) == {STAGES, RDMA}.union(*TRIALS)


if __name__ == "__main__":
    for features in TRIALS:
        with tempfile.TemporaryDirectory() as folder:
            run(features | {STAGES}, Path(folder))

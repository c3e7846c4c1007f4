"""A quick part of what `python -m tests.stress.mutants` does."""

import os

import pytest

from tests.helpers.models import assert_close, run_compiled, run_onnxruntime
from tests.helpers.originals import ORIGINALS
from tests.stress.mutants import SOUND, Worker, mutant_of, on_stolon


@pytest.mark.sweep
@pytest.mark.parametrize("name", ORIGINALS)
def test_the_originals_are_sound(name):
    assert_close(run_compiled(*ORIGINALS[name]), run_onnxruntime(*ORIGINALS[name]), tolerance=1e-4)


@pytest.mark.parametrize("seeds", [range(30), pytest.param(range(30, 120), marks=pytest.mark.slow)], ids=str)
def test_a_damaged_model_runs_or_is_refused(seeds):
    with Worker(on_stolon) as worker:
        outcomes = {seed: worker(mutant_of(seed, standard=False)) for seed in seeds}
    assert not {seed: outcome for seed, outcome in outcomes.items() if outcome.kind not in SOUND}
    assert {outcome.kind for outcome in outcomes.values()} == set(SOUND)


def fragile_engine(_, feeds):
    return os._exit(3) if feeds else 1 / 0


def test_faults_are_noticed_and_a_dead_worker_is_replaced():
    case = mutant_of(0, standard=False)
    with Worker(fragile_engine) as worker:
        assert worker(case)[:2] == ("crash", "exit code 3")
        assert worker(case._replace(feeds={})).kind == "foreign error"

"""A quick part of what `python -m tests.stress.mutants` does."""

import os

import numpy as np
import pytest

import stolon
from stolon.backends.cpu.segment import SegmentTable
from tests.helpers.folder_mutations import DECODERS, sound_folder
from tests.helpers.models import assert_close, run_compiled, run_onnxruntime
from tests.helpers.mutations import Mutant
from tests.helpers.originals import (
    CONTROL_FLOW,
    GGUF,
    ORIGINALS,
    PACKED,
    SELECTION,
    TREES,
    n_bits,
    normal,
    octets,
    original,
)
from tests.stress import mutants
from tests.stress.mutants import SOUND, Outcome, Worker, mutant_of, on_stolon

SPECIALISED = TREES | PACKED | GGUF | CONTROL_FLOW | SELECTION
SPECIALISED_FAMILIES = ("trees", "packed", "control-flow", "selection", "folders")


@pytest.fixture(scope="module")
def worker():
    with Worker(on_stolon) as worker:
        yield worker


def undamaged(model, feeds):
    return Mutant(model.SerializeToString(), b"", feeds)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ORIGINALS)
def test_the_originals_are_sound(name):
    assert_close(run_compiled(*ORIGINALS[name]), run_onnxruntime(*ORIGINALS[name]), tolerance=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", SPECIALISED)
def test_the_specialised_originals_are_sound_between_fences(worker, name):
    outcome = worker(undamaged(*SPECIALISED[name]))
    assert outcome.kind == "ran", outcome
    if name not in (*GGUF, "rows out of order"):  # ONNX Runtime's result for this g_idx is not the formula's
        assert_close(outcome.results, run_onnxruntime(*SPECIALISED[name]), tolerance=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", DECODERS)
def test_the_original_folders_are_sound(worker, kind):
    assert worker(sound_folder(kind)).kind == "ran"


@pytest.mark.parametrize("seeds", [range(30), pytest.param(range(30, 120), marks=pytest.mark.slow)], ids=str)
def test_a_damaged_model_runs_or_is_refused(worker, seeds):
    outcomes = {seed: worker(mutant_of(seed, "mixed")) for seed in seeds}
    assert not {seed: outcome for seed, outcome in outcomes.items() if outcome.kind not in SOUND}
    assert {outcome.kind for outcome in outcomes.values()} == set(SOUND)


@pytest.mark.parametrize("family", SPECIALISED_FAMILIES)
@pytest.mark.parametrize("seeds", [range(3), pytest.param(range(3, 20), marks=pytest.mark.slow)], ids=str)
def test_damage_of_each_family(worker, family, seeds):
    outcomes = {seed: worker(mutant_of(seed, family)) for seed in seeds}
    assert not {seed: outcome for seed, outcome in outcomes.items() if outcome.kind not in SOUND}
    assert any(outcome.kind != "refused at load" for outcome in outcomes.values())


@pytest.mark.parametrize("bits", [0, 9, 2**63 - 1])
def test_an_absurd_number_of_bits_is_refused_at_once(worker, bits):
    model, feeds = n_bits(1, 4, 32)
    next(x for x in model.graph.node[0].attribute if x.name == "bits").i = bits
    outcome = worker(undamaged(model, feeds))
    assert outcome.kind == "refused at load", outcome
    assert f"{bits} bits" in outcome.detail


def test_a_bad_index_that_only_a_rewrite_folds_names_its_node():
    nodes = "d = DequantizeLinear <block_size = 16> (w, scales) [pick] y = Gather(d, at)"
    with pytest.raises(stolon.ModelError, match=r"'pick'.*index 5"):
        stolon.load(original(nodes, {}, w=octets(5, 32), scales=normal(5, 2), at=[5, 0]).model)


def fragile_engine(_, feeds):
    return os._exit(3) if feeds else 1 / 0


def test_faults_are_noticed_and_a_dead_worker_is_replaced():
    case = Mutant(b"", b"", {"x": 1})
    with Worker(fragile_engine) as worker:
        assert worker(case)[:2] == ("crash", "exit code 3")
        assert worker(case._replace(feeds={})).kind == "foreign error"


def straying_engine(path, feeds):
    """Its kernels read each weight one element late, and so pass the end."""
    link = SegmentTable.__init__

    def link_late(table, segment, slots, weights, **others):
        link(table, segment, slots, [weight[4:] for weight in weights], **others)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SegmentTable, "__init__", link_late)
        if feeds.pop("is_fenced"):
            return on_stolon(path, feeds)
        return Outcome("ran", results=run_compiled(path, feeds))


@pytest.mark.slow
def test_only_the_fences_notice_a_read_of_one_element_past_a_weight():
    model, feeds = original("y = Gather(w, x)", {"x": np.int64([0, 4])}, w=np.arange(5, dtype=np.float32))
    with Worker(straying_engine) as worker:
        assert worker(undamaged(model, feeds | {"is_fenced": False})).results[0][0] == 1
        assert worker(undamaged(model, feeds | {"is_fenced": True})).kind == "crash"


def test_a_result_that_the_fences_change_is_a_fault(monkeypatch, tmp_path):
    results = iter(np.float32([[1], [1], [np.nan]]))
    monkeypatch.setattr(mutants, "_run", lambda *_: (Outcome("ran", results=[next(results)]), True))
    assert on_stolon(Mutant(b"", b"", {}).write(tmp_path), {}).kind == "stray read"

import numpy as np
import pytest

import stolon
from stolon.runtime.executor import executable
from stolon.runtime.executor.sequential import MOST_ELEMENTS
from tests.helpers.models import parse

NAMES = "g (int64[N] x) => (string[N] y, int64[N] z) { z = Neg(x) [name] y = Gather(names, z) }"


@pytest.fixture
def model():
    with stolon.load(parse(NAMES, names=np.array(["a", "b"], object))) as loaded:
        yield loaded


@pytest.mark.parametrize(("count", "is_scheduled"), [(3, False), (MOST_ELEMENTS, True)])
def test_only_a_large_run_needs_the_scheduler(model, monkeypatch, count, is_scheduled):
    runs, make = [], executable.Run
    monkeypatch.setattr(executable, "Run", lambda *arguments: runs.append(1) or make(*arguments))
    x = -(np.arange(count) % 2)
    for _ in range(2):
        y, z = model.run({"x": x}).values()
        assert (y[:3].tolist(), z[:3].tolist()) == (["a", "b", "a"], [0, 1, 0])
        y[:], z[:] = "the caller's", 7
    assert bool(runs) == is_scheduled


def test_the_summary_lists_a_call_that_reveals_no_size(model):
    assert model.summary().host_ops == ["Gather"]


def test_a_failure_names_its_node(model):
    with pytest.raises(stolon.InputError, match="Gather node 'name'"):
        model.run({"x": np.array([5])})

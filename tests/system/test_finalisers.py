"""Tidying up happens once, though Ctrl-C lands as a finaliser starts."""

import sys
import weakref
from contextlib import contextmanager

import pytest

from stolon.cache import Entry
from stolon.runtime.offload.budget import Budget
from stolon.system.finalisers import finalise

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


class Owner:
    pass


@contextmanager
def first_finaliser_interrupted():
    def interrupt(frame, event, _):
        if frame.f_code is weakref.finalize.__call__.__code__:
            landed.append(event)
            raise KeyboardInterrupt  # which also ends the tracing

    landed, before = [], sys.gettrace()
    sys.settrace(interrupt)
    try:
        yield
    finally:
        sys.settrace(before)
    assert landed == ["call"]


def test_tidying_early_gives_the_result_and_is_not_repeated():
    owner, calls, before = Owner(), [1, 2], len(weakref.finalize._registry)
    now = finalise(owner, calls.pop)
    assert (now(), now()) == (2, None)
    assert len(weakref.finalize._registry) <= before
    del owner
    assert calls == [1]


def test_a_dropped_entry_closes_its_file(tmp_path):
    entry = Entry(b"", [], file := (tmp_path / "entry").open("wb", buffering=0))
    with first_finaliser_interrupted():
        del entry
    assert file.closed


def test_a_dropped_claim_lets_go_of_its_budget():
    claim, budget = (budget := Budget(8)).keep(4), weakref.ref(budget)
    with first_finaliser_interrupted():
        del claim
    assert budget() is None

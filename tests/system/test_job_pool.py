"""Jobs that are shared between the caller and a few threads."""

import threading
from contextlib import closing
from functools import partial

import pytest

from stolon.system.job_pool import JobPool
from tests.helpers.runtime import HANG


def results_of(size, jobs, costs=()):
    with closing(JobPool(size)) as pool:
        for number, job in enumerate(jobs):
            pool.submit(job, costs[number] if costs else 0)
        return pool.results(lambda done: None)


@pytest.mark.parametrize("size", [0, 1, 5])
def test_results_come_in_the_order_of_their_jobs(size):
    before = threading.active_count()
    assert results_of(size, [partial(pow, n, 2) for n in range(50)], range(50)) == [n * n for n in range(50)]
    assert threading.active_count() == before


def test_the_costliest_job_goes_first():
    order = []
    results_of(0, [partial(order.append, name) for name in "abc"], [1, 9, 5])
    assert order == ["b", "c", "a"]


def test_the_caller_and_each_thread_work_at_once():
    assert sorted(results_of(2, [threading.Barrier(3, timeout=HANG).wait] * 3)) == [0, 1, 2]


def test_the_caller_does_it_all_if_no_thread_can_start(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert results_of(2, [threading.get_ident] * 3) == [threading.get_ident()] * 3


@pytest.mark.parametrize("size", [0, 2])
def test_an_error_reaches_the_caller(size):
    with pytest.raises(ZeroDivisionError):
        results_of(size, [partial(divmod, 1, n) for n in (2, 0, 1)])


def test_closing_waits_for_the_running_job_and_drops_the_others():
    def slow():
        started.set()
        threading.Event().wait(0.1)
        done.append("slow")

    started, done = threading.Event(), []
    with closing(JobPool(1)) as pool:
        pool.submit(slow)
        assert started.wait(HANG)
        pool.submit(partial(done.append, "waiting"))
    assert done == ["slow"]

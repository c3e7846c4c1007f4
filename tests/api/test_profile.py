"""Traces, and the reports that failures carry."""

import json
import traceback

import numpy as np
import pytest

import stolon
from stolon.observe.recorder import CAPACITY
from stolon.observe.trace import Trace
from tests.helpers.models import parse
from tests.helpers.runtime import COUNTER, DENSE, FOREVER, LOOKUP, W, count_to, rows

TEXT = parse("g (string[n] x) => (y) { y = StringConcat(x, x) }")


def test_a_trace_has_kernels_copies_waits_and_memory(tmp_path, capsys):
    with stolon.Runtime(threads=1) as runtime, stolon.profile(path := tmp_path / "trace.json"):
        list(runtime.load(DENSE, name="dense").map([rows(100)] * 3))
        runtime.load(TEXT, name="text").run({"x": np.array(["a"], object)})
    events = json.loads(path.read_text())["traceEvents"]

    def of(category):
        return [event for event in events if event.get("cat") == category]

    assert [event["name"] for event in of("kernel")[:6]] == ["h", "y"] * 3
    run, kernel = of("run")[0], of("kernel")[0]
    assert run["ts"] <= kernel["ts"] <= kernel["ts"] + kernel["dur"] <= run["ts"] + run["dur"]
    assert [event["args"]["bytes"] for event in of("copy")] == [6400] * 3
    assert [0 <= event["args"]["depth"] <= 2 for event in of("wait")] == [True] * 3
    assert [event["args"]["operator"] for event in of("host")] == ["StringConcat"]
    memory = [event["args"]["bytes"] for event in events if event["name"] == "memory in use"]
    assert max(memory) - memory[-1] >= 2 * 6400
    summary = capsys.readouterr().err
    assert "dense: 3 runs in" in summary
    assert "text: 1 run" in summary


@pytest.mark.parametrize(("wait", "verdict"), [(1, "compute"), (90, "data")])
def test_the_summary_says_what_bound_the_runs(wait, verdict):
    trace = Trace()
    for waited in (1000, wait, wait):  # the first wait only primes the queue
        trace.span("wait", "wait for data", 0, waited * 10**6, model="m")
        trace.span("run", "m", 0, 100 * 10**6, model="m")
    assert str(trace).startswith("m: 3 runs in 300.0 ms, 100.00 ms each")
    assert str(trace).endswith(f"bound by {verdict}")


def test_a_trace_is_written_despite_an_error_and_profiles_do_not_nest(tmp_path):
    path = tmp_path / "trace.json"
    with (
        pytest.raises(stolon.InputError, match="already"),
        stolon.profile(path),
        stolon.profile(tmp_path / "b"),
    ):
        pytest.fail("the second began")
    assert json.loads(path.read_text())["traceEvents"] == []
    assert stolon.device().trace is None


def test_a_trace_that_cannot_be_written_fails_first(tmp_path):
    with pytest.raises(stolon.InputError, match="cannot write"), stolon.profile(tmp_path / "no/trace.json"):
        pytest.fail("the work began")


def test_a_timeout_reports_the_actors_the_pool_and_recent_events():
    model = stolon.load(COUNTER, threads=1)
    with pytest.raises(stolon.Timeout) as caught:
        model.run(count_to(FOREVER), timeout=0.05)
    for part in ("actors:\n", "Loop node 'y': failed", "pool:\n", "bytes used", "recent events:\n"):
        assert part in caught.value.report
    assert "recent events:" in "".join(traceback.format_exception(caught.value))


def test_a_report_has_the_queues_history_and_no_values():
    with pytest.raises(stolon.InputError) as caught:
        list(stolon.load(LOOKUP, threads=1).map([{"i": [1]}, {"i": np.array([7654321])}]))
    assert "took a batch" in caught.value.report
    assert "7654321" not in caught.value.report


def test_the_recorder_is_a_small_ring():
    model = stolon.load(DENSE, threads=1)
    for _ in range(3 * CAPACITY):
        model.run({"x": W})
    assert len(model._open().shared.recorder.events) == CAPACITY

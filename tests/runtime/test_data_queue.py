import itertools
import threading
import time
import traceback

import numpy as np
import pytest

import stolon
from stolon.runtime.calls import data_queue
from tests.helpers.models import assert_close
from tests.helpers.runtime import DENSE, HANG, dense, eventually, rows


@pytest.fixture
def runtime():
    with stolon.Runtime(threads=1) as runtime:
        yield runtime


@pytest.fixture
def model(runtime):
    return runtime.load(DENSE)


def counted(asked, size=8):
    for index in itertools.count():
        asked.append(threading.current_thread())
        yield rows(size, index)


@pytest.mark.parametrize("timeout", [None, float("inf"), HANG])
def test_results_come_in_order_while_shapes_change(model, timeout):
    batches = [rows(size, size) for size in (5, 1, 300, 0, 17)]
    assert_close([result["y"] for result in model.map(batches, timeout=timeout)], map(dense, batches))
    assert list(model.map([])) == []


def test_a_producer_may_reuse_its_buffer_and_results_stay(model):
    def batches(buffer):
        for seed in range(40):
            buffer[:] = rows(500, seed)["x"]
            yield {"x": buffer}

    results = list(model.map(batches(np.empty((500, 16), np.float32)), prefetch=3))
    assert_close([result["y"] for result in results], (dense(rows(500, seed)) for seed in range(40)))


@pytest.mark.parametrize(("most_bytes", "slots"), [(1 << 20, 4), (2 * 8 * 64, 2), (1, 1)])
def test_the_queue_is_bounded_in_count_and_bytes(runtime, model, monkeypatch, most_bytes, slots):
    monkeypatch.setattr(data_queue, "MOST_BYTES", most_bytes)
    results = model.map(counted(asked := []), prefetch=4)
    next(results)
    eventually(lambda: runtime.memory_stats().blocks == slots)
    time.sleep(0.05)
    assert runtime.memory_stats().used == slots * 8 * 64
    assert len(asked) <= slots + 2
    assert threading.current_thread() not in asked


def test_leaving_early_stops_the_producer_and_frees_the_slots(runtime, model):
    for _ in model.map(counted(asked := [])):
        break
    assert runtime.memory_stats().used == 0
    asked[0].join(HANG)
    assert not asked[0].is_alive()


@pytest.mark.parametrize("error", [KeyError("lost"), stolon.Timeout("the source's own"), SystemExit()])
def test_a_producers_exception_comes_unchanged_after_its_batches(model, error):
    def faulty_source():
        yield rows(1)
        raise error

    results = model.map(faulty_source())
    assert_close(next(results).values(), [dense(rows(1))])
    with pytest.raises(type(error)) as caught:
        next(results)
    assert caught.value is error
    assert not hasattr(error, "__notes__")
    assert traceback.extract_tb(error.__traceback__)[-1].name == "faulty_source"


def test_a_wrong_batch_is_an_input_error(model):
    with pytest.raises(stolon.InputError, match="'x' is missing"):
        list(model.map([rows(1), {}]))


def test_a_stall_warns_at_every_tenth_and_then_times_out(model, caplog):
    gate = threading.Event()
    with pytest.raises(stolon.Timeout, match=r"no batch for 0\.1 s") as caught:
        next(model.map(iter(gate.wait, True), timeout=0.1))
    gate.set()
    assert [record.args[0] for record in caplog.records] == pytest.approx([n / 100 for n in range(1, 10)])
    assert "queue:\n" in caught.value.report
    assert "asked for a batch; 0 queued" in caught.value.report


@pytest.mark.parametrize("arguments", [{"prefetch": 0}, {"timeout": -1}, {"batches": 3}])
def test_refuses_wrong_options_at_once(model, arguments):
    with pytest.raises(stolon.InputError):
        model.map(**{"batches": []} | arguments)

"""`submit`, streams and events."""

import multiprocessing
import os
import threading
import time
from concurrent.futures import wait

import numpy as np
import pytest

import stolon
from tests.helpers.models import assert_close, parse
from tests.helpers.runtime import (
    COUNTER,
    DENSE,
    FOREVER,
    HANG,
    LOOKUP,
    W,
    aligned_bytes,
    count_to,
    dense,
    eventually,
    held,
    rows,
)
from tests.helpers.systems import forks, starts_threads_after_a_fork

device = stolon.device("cpu")


@pytest.fixture(scope="module")
def model():
    return stolon.load(DENSE, threads=1)


def test_a_stream_runs_in_order_and_completes_each_future_once(model):
    finished, batches = [], [rows(500 // (i + 1), i) for i in range(8)]
    with held(device.stream()) as stream:
        futures = [model.submit(batch, stream) for batch in batches]
        for future in futures:
            future.add_done_callback(finished.append)
        assert futures[3].cancel()
        assert not stream.query()
    stream.synchronize()
    assert stream.query()
    assert finished == [futures[3], *futures[:3], *futures[4:]]
    assert not wait(futures, HANG).not_done
    assert not futures[0].cancel()
    del futures[3], batches[3]
    assert_close([future.result()["y"] for future in futures], map(dense, batches))


def test_arrays_are_copied_when_submitted(model):
    joiner = stolon.load(parse("g (seq(float[N]) s) => (float[M] y) { y = ConcatFromSequence<axis=0>(s) }"))
    feeds, item = rows(3), np.ones(2, np.float32)
    with held(device.default_stream):
        plain, joined = model.submit(feeds), joiner.submit({"s": [item, item]})
        feeds["x"][:] = item[:] = 0
    assert_close(plain.result(HANG).values(), [dense(rows(3))])
    assert joined.result(HANG)["y"].tolist() == [1] * 4


@pytest.mark.parametrize(
    "arguments",
    [{"feeds": {}}, {"feeds": [1]}, {"feeds": {"i": [99]}}, {"outputs": ["z"]}, {"stream": 1}, {"out": [1]}],
)
def test_an_error_arrives_in_the_future(arguments):
    lookup = stolon.load(LOOKUP, threads=1)
    future = lookup.submit(**{"feeds": {"i": [1]}} | arguments)
    assert isinstance(future.exception(HANG), stolon.InputError)
    assert_close(lookup.submit({"i": [1]}).result(HANG).values(), [W[[1]] @ W])


def test_a_timeout_counts_the_wait_for_the_stream(model):
    with held(device.stream()) as stream:
        future = model.submit(rows(1), stream, timeout=0.001)
        time.sleep(0.01)
    assert isinstance(future.exception(HANG), stolon.Timeout)
    assert "waiting for its stream" in future.exception().report


def test_a_stream_that_gets_no_thread_fails_the_future(model, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    stream, out = device.stream(), np.zeros((2, 16), np.float32)
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        assert isinstance(model.submit(rows(2), stream, out={"y": out}).exception(0), stolon.DeviceError)
    assert_close(model.submit(rows(2), stream).result(HANG).values(), [dense(rows(2))])
    assert not out.any()


def test_an_event_orders_two_streams(model):
    first, second, event = device.stream(), device.stream(), device.event()
    assert event.query()
    with held(first):
        earlier = model.submit(rows(1), first)
        second.wait(first.record(event))
        later = model.submit(rows(1), second)
        assert not event.query()
        assert not wait([later], 0.05).done
    later.result(HANG)
    event.synchronize()
    assert earlier.done()
    assert event.query()


def test_events_time_a_stream():
    stream, start, end = device.stream(), device.event(timing=True), device.event(timing=True)
    stream.record(start)
    stream.enqueue(lambda: time.sleep(0.02))
    stream.record(end)
    assert start.elapsed_ms(end) >= 20
    with pytest.raises(stolon.InputError, match="timing=True"):
        start.elapsed_ms(stream.record())


def test_a_device_waits_for_a_stream_that_was_dropped(model):
    stream = device.stream()
    assert {stream, device.default_stream} <= set(device.streams)
    stream.enqueue(lambda: time.sleep(0.05))
    future = model.submit(rows(1), stream)
    del stream
    device.synchronize()
    assert future.done()


def test_an_urgent_run_pauses_another_at_a_kernel_boundary(model):
    counter, out = stolon.load(COUNTER, threads=1), np.zeros((64, 16), np.float32)
    urgent = counter.submit(count_to(FOREVER), device.stream(priority=1))
    try:
        eventually(lambda: device.priority_gate._running)
        paused = model.submit(rows(64), out={"y": out})
        assert not wait([paused], 0.1).done
        assert paused.running()
        assert not out.any()  # which the second kernel writes
        with pytest.raises(stolon.Timeout):
            model.run(rows(64), timeout=0.01)
        model.submit(rows(64), device.stream(priority=2)).result(HANG)
    finally:
        urgent.cancel()
    assert_close(paused.result(HANG).values(), [dense(rows(64))])


def test_an_urgent_run_does_not_wait_for_the_default_stream(model):
    tensor = stolon.tensor(rows(4)["x"])
    with held(device.default_stream):
        model.submit({"x": tensor})
        tensor.to("cpu", blocking=False)
        for feeds in rows(4), {"x": tensor}:
            result = model.submit(feeds, device.stream(priority=1)).result(HANG / 2)
            assert_close(result.values(), [dense(rows(4))])


def test_priorities_do_not_deadlock_on_a_bound_workspace():
    bound, streams = stolon.load(DENSE, threads=1), [device.stream(priority) for priority in range(3)]
    bound.bind(workspace=aligned_bytes(bound.summary({"x": (5000, 16)}).workspace_bytes))
    futures = [bound.submit(rows(5000), stream) for stream in streams * 5]
    assert_close([future.result(HANG)["y"] for future in futures], [dense(rows(5000))] * 15)


@forks
@starts_threads_after_a_fork
def test_a_forked_child_has_fresh_streams(model):
    def child():
        assert_close(model.submit(rows(2)).result(HANG).values(), [dense(rows(2))])
        device.synchronize()
        with pytest.raises(stolon.DeviceError, match="forked"):
            pending.synchronize()
        os._exit(0)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    with held(device.default_stream) as stream:
        pending = stream.record()
        process.start()
    process.join(HANG)
    assert process.exitcode == 0

"""Tensors, `out=` and `on_device=`."""

import tracemalloc
from concurrent.futures import wait

import numpy as np
import pytest

import stolon
from tests.helpers.models import assert_close, parse
from tests.helpers.runtime import COUNTER, DENSE, HANG, STEP, W, count_to, dense, held, in_a_new_process, rows

device = stolon.device("cpu")


@pytest.mark.parametrize("array", [W.T, W[:0], np.int64(3), W.astype(">f4"), W > 0])
@pytest.mark.parametrize("blocking", [True, False])
def test_a_tensor_is_a_copy(array, blocking):
    tensor = stolon.tensor(array).to("cpu", blocking)
    assert (tensor.shape, tensor.device) == (array.shape, device)
    np.testing.assert_array_equal(tensor.numpy(), array)
    assert not np.shares_memory(tensor, array)


@pytest.mark.parametrize("value", [["text"], [[1], [2, 3]]])
def test_a_tensor_holds_numbers(value):
    with pytest.raises(stolon.InputError, match="tensor"):
        stolon.tensor(value)


def test_dlpack_both_ways():
    class Foreign:
        __dlpack__, __dlpack_device__ = W.__dlpack__, W.__dlpack_device__

    tensor = stolon.tensor(Foreign())
    shared = np.from_dlpack(tensor)
    assert np.shares_memory(shared, tensor)
    del tensor
    stolon.tensor(np.zeros_like(W))
    np.testing.assert_array_equal(shared, W)


def test_a_pending_copy_keeps_the_memory_of_a_dropped_source():
    with held(device.default_stream):
        copy = stolon.tensor(W).to("cpu", blocking=False)
        others = [stolon.tensor(np.zeros_like(W)) for _ in range(4)]
    np.testing.assert_array_equal(copy.numpy(), W)
    assert not any(other.numpy().any() for other in others)


def test_a_reader_waits_for_the_writer_and_a_writer_for_readers():
    model, (a, b) = stolon.load(STEP, threads=1), (stolon.tensor(np.zeros(2, np.float32)) for _ in "ab")
    with held(device.stream()) as stream:
        model.submit({"x": a}, stream, out={"y": b})
        reader = model.submit({"x": b}, device.stream())
        writer = model.submit({"x": [7.0, 7.0]}, device.stream(), out={"y": a})
        assert not wait([reader, writer], 0.05).done
    assert reader.result(HANG)["y"].tolist() == [2, 2]
    assert a.numpy().tolist() == [8, 8]


def feed_results_back():
    for in_place in True, False:
        with stolon.Runtime(threads=1) as runtime:
            model, (a, b) = runtime.load(STEP), (stolon.tensor(np.zeros(100_000, np.float32)) for _ in "ab")
            for turn in range(20):
                a, b = model.run({"x": a}, out={"y": b} if in_place else None, on_device=True)["y"], a
                if turn == 4:
                    reserved = runtime.memory_stats().reserved
                    tracemalloc.start()
            assert tracemalloc.get_traced_memory()[1] < 100_000
            tracemalloc.stop()
            assert runtime.memory_stats().reserved == reserved
            assert (a.numpy() == 20).all()


def test_a_loop_feeds_results_back_without_allocating():
    in_a_new_process(feed_results_back)


def test_a_host_operators_result_comes_on_the_device_too():
    result = stolon.load(COUNTER, threads=1).run(count_to(4), on_device=True)["y"]
    assert isinstance(result, stolon.Tensor)
    assert result.numpy().tolist() == [4] * 3


@pytest.mark.parametrize("place", [np.s_[:40], np.s_[3:43], np.s_[40:], np.s_[::2], np.s_[39::-1]])
def test_out_may_be_strided_or_overlap_a_feed(place):
    memory = rows(80)["x"]
    expected, out = dense({"x": memory[:40]}), memory[place]
    assert stolon.load(DENSE, threads=1).run({"x": memory[:40]}, out={"y": out})["y"] is out
    assert_close([out], [expected])


def test_overlaps_are_found_among_many_buffers():
    count = 12
    inputs, outputs = (", ".join(f"float[64] {side}{i}" for i in range(count)) for side in "xy")
    nodes = " ".join(f"y{i} = Gather(x{i}, back)" for i in range(count))
    model = stolon.load(parse(f"g ({inputs}) => ({outputs}) {{ {nodes} }}", back=np.arange(64)[::-1]))
    memory = np.arange(2 * count * 64, dtype=np.float32).reshape(2 * count, 64)
    feeds = {f"x{i}": memory[i] for i in range(count)}
    for first in (count, 1):  # side by side with the feeds, and over them
        expected = memory[:count, ::-1].copy()
        model.run(feeds, out=(out := {f"y{i}": memory[first + i] for i in range(count)}))
        assert np.array_equal(list(out.values()), expected)
    with pytest.raises(stolon.InputError, match=r"out\['y11'\] overlaps"):
        model.run(feeds, out=out | {"y11": memory.ravel()[1:65]})


@pytest.mark.parametrize("given", ["a", "b", "c", "ab", "abc"])
def test_out_with_outputs_that_share_memory(given):
    text = """g (float[N] x) => (float[N] a, float[N] b, float[N] c) {
        a = Neg(x)  b = Identity(a)  c = Identity(x) }"""
    x = np.arange(4, dtype=np.float32)
    out = {name: np.empty_like(x) for name in given} | {given[0]: x}
    a, b, c = stolon.load(parse(text), threads=1).run({"x": x}, out=out).values()
    assert [a.tolist(), b.tolist(), c.tolist()] == [[0, -1, -2, -3], [0, -1, -2, -3], [0, 1, 2, 3]]
    assert not any(np.shares_memory(*pair) for pair in [(a, b), (b, c), (a, c)])


def test_out_may_be_an_element_of_a_fed_sequence():
    text = """g (seq(float[16,16]) s) => (float[16,16] y, seq(float[16,16]) t) {
        e = SequenceAt(s, zero)  f = Transpose(e)  y = Sub(f, e)  t = Identity(s) }"""
    item = W.copy()
    y, t = stolon.load(parse(text, zero=np.int64(0))).run({"s": [item]}, out={"y": item}).values()
    assert_close([y, t], [W.T - W, [W]])


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ({"z": W.copy()}, "no output 'z'"),
        ({"y": np.empty((16, 16))}, "but is float64"),
        ({"y": W.ravel().copy()}, r"should have the shape \[16, 16\]"),
        ({"y": np.broadcast_to(W, W.shape)}, "writable"),
        (W, "a dict"),
    ],
)
def test_refuses_a_wrong_out(out, message):
    with pytest.raises(stolon.InputError, match=message):
        stolon.load(DENSE, threads=1).run({"x": W}, out=out)

"""The runtime on GPUs. Most tests share a few kernels, since a driver takes long to build each."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import stolon
from stolon.backends.gpu.command_queue import STAGING_BYTES
from stolon.runtime.calls.profiles import tracing
from tests.helpers.models import assert_close, parse, run_compiled
from tests.helpers.offloaded_models import DEEP, MIB, TABLE, U_SHAPED, WIDE, noise, shapes_of
from tests.helpers.runtime import COUNTER, DENSE, HANG, LOOKUP, STEP, W, count_to, dense, eventually, rows
from tests.helpers.trainable_models import BATCH, BATCHES, LINEAR, assert_weights

# `shared` has two readers on the CPU, and `w` is needed on both devices.
FORKED = parse(
    """g (float[N,16] x) => (float[N,16] y, float[N,16] z) {
        [first] shared = MatMul(x, w)
        [cpu_a] a = MatMul(shared, w)
        [cpu_b] z = Tanh(shared)
        [last] y = MatMul(a, w) }""",
    w=W,
)


def spans(trace, category):
    return [event for event in trace.events if event.get("cat") == category]


@pytest.mark.parametrize("name", ["gpu", "opencl:", "opencl:x", "opencl:99", "cuda:99", "cpu:1", 0, None])
def test_an_absent_device_is_an_error_and_never_the_cpu(name):
    with pytest.raises(stolon.DeviceError):
        stolon.load(DENSE, device=name)
    with pytest.raises(stolon.DeviceError):
        stolon.load(DENSE, placement={"*": name})


@pytest.mark.parametrize(
    "options", [{"precision": "fast"}, {"placement": ["cpu"]}, {"placement": {1: "cpu"}}]
)
def test_wrong_options_are_named(options):
    with pytest.raises(stolon.InputError, match=next(iter(options))):
        stolon.load(DENSE, **options)


def test_a_model_runs_at_changing_shapes_and_gives_its_memory_back(gpu):
    device = stolon.device(gpu)
    assert device in stolon.devices()
    assert stolon.device(f"{gpu}:0") is device
    with stolon.Runtime(device=gpu) as runtime:
        model = runtime.load(DENSE)
        for count in (3, 0, 70, 3, 3, 3):
            assert_close(model.run(rows(count)).values(), [dense(rows(count))])
        summary = model.summary({"x": (3, 16)})
        assert (summary.copies, summary.stages, summary.host_ops) == (2, [device.name], [])
        assert 0 < runtime.memory_stats().used <= summary.weight_bytes
    eventually(lambda: runtime.memory_stats().reserved == 0)


def test_each_edge_between_devices_is_one_copy(gpu):
    with stolon.load(FORKED, device=gpu, placement={"cpu_*": "cpu"}) as model, tracing() as trace:
        results = [model.run(rows(count)).values() for count in (5, 9)]
        assert model.summary().copies == 4  # x, shared, a and y
    assert len(spans(trace, "copy")) == 8
    assert {x["name"]: x["args"].get("device") for x in spans(trace, "kernel")} == {
        **dict.fromkeys(("first", "last"), f"{gpu}:0"),
        **dict.fromkeys(("cpu_a", "cpu_b"), None),
    }
    for count, result in zip((5, 9), results, strict=True):
        assert_close(result, run_compiled(FORKED, rows(count)))


@pytest.mark.parametrize("count", [0, 5, STAGING_BYTES // 2 + 3])
def test_tensors_go_there_and_back(gpu, count):
    array = np.arange(2 * count, dtype=np.int32).reshape(2, count).T
    there = stolon.tensor(array, gpu)
    assert (there.device, there.shape, there.dtype) == (stolon.device(gpu), array.shape, array.dtype)
    later = there.to(gpu, blocking=False).to("cpu", blocking=False).to(gpu, blocking=False)
    for copy in (
        there.numpy(),
        np.asarray(there),
        np.from_dlpack(there, device="cpu"),
        there.to("cpu").numpy(),
        later.numpy(),
    ):
        assert_close([copy], [array])


def test_results_stay_on_the_device_and_are_fed_back_with_no_copy(gpu):
    state, spare = (stolon.tensor(np.zeros(4, np.float32), gpu) for _ in range(2))
    with stolon.load(STEP, device=gpu) as model, stolon.load(STEP) as on_cpu:
        with tracing() as trace:
            state = model.run({"x": state}, on_device=True)["y"]
            assert model.run({"x": state}, out={"y": spare})["y"] is spare
            state = model.submit({"x": spare}, on_device=True).result(HANG)["y"]
        assert not spans(trace, "copy")
        model.run({"x": state}, out={"y": state})
        strided = np.zeros(8, np.float32)[::2]
        model.run({"x": state}, out={"y": strided})
        on_cpu.run({"x": strided}, out={"y": spare})
        assert on_cpu.submit({"x": spare}).result(HANG)["y"].tolist() == [7] * 4
        with pytest.raises(stolon.InputError, match="should have the shape"):
            model.run({"x": np.zeros(2, np.float32)}, out={"y": spare})
        with pytest.raises(stolon.InputError, match="should be float32"):
            model.run({"x": stolon.tensor(np.zeros(2, np.int32), gpu)})


def test_outputs_that_are_inputs_constants_or_twins_are_the_callers(gpu):
    model = parse(
        "g (float[N] x) => (float[N] a, float[N] b, float[N] c, float[2] d) "
        "{ a = Add(x, one)  b = Identity(a)  c = Identity(x)  d = Identity(k) }",
        one=np.float32(1),
        k=np.float32([5, 6]),
    )
    feed = stolon.tensor(np.float32([1, 2]), gpu)
    with stolon.load(model, device=gpu) as loaded:
        tensors = loaded.run({"x": feed}, on_device=True)
        loaded.run({"x": np.float32([8, 8])}, out={"a": tensors["a"], "c": tensors["c"]})
    assert {x.device for x in tensors.values()} == {feed.device}
    assert [x.numpy().tolist() for x in (feed, *tensors.values())] == [[1, 2], [9, 9], [2, 3], [8, 8], [5, 6]]


def test_map_uploads_on_its_own_thread(gpu):
    batches = [rows(3 + seed, seed) for seed in range(6)]
    with stolon.load(DENSE, device=gpu) as model, tracing() as trace:
        assert_close([out["y"] for out in model.map(batches)], list(map(dense, batches)))
    uploads = [x for x in spans(trace, "copy") if x["name"] == f"copy to {gpu}:0"]
    assert len(uploads) == len(batches)
    assert threading.get_native_id() not in {x["tid"] for x in uploads}


def test_threads_streams_and_events(gpu):
    device = stolon.device(gpu)
    urgent, start, end = device.stream(priority=1), device.event(timing=True), device.event(timing=True)
    with stolon.load(DENSE, device=gpu) as model, ThreadPoolExecutor(3) as threads:
        urgent.record(start)
        futures = [model.submit(rows(4, seed), urgent if seed % 2 else None) for seed in range(8)]
        urgent.record(end)
        futures += [threads.submit(model.run, rows(4, seed)) for seed in range(8, 20)]
        for seed, future in enumerate(futures):
            assert_close(future.result(HANG).values(), [dense(rows(4, seed))])
    assert start.elapsed_ms(end) > 0


def test_an_index_out_of_range_is_reported_and_the_model_goes_on(gpu):
    with stolon.load(LOOKUP, device=gpu) as model:
        with pytest.raises(stolon.InputError, match=r"Gather node .* size 16"):
            model.run({"i": np.array([1, 16])})
        assert_close(model.run({"i": np.array([1, -1])}).values(), [W[[1, -1]] @ W])


def test_sizes_that_depend_on_data_and_loops_that_time_out(gpu):
    model = parse(
        "g (float[N] x) => (int64[1,?] y) { p = Add(x, one)  i = NonZero(p)  y = Neg(i) }", one=np.float32(1)
    )
    assert run_compiled(model, {"x": np.float32([-1, 0, 3])}, device=gpu)[0].tolist() == [[-1, -2]]
    with stolon.load(COUNTER, device=gpu) as counter:
        assert counter.run(count_to(40))["y"].tolist() == [40] * 3
        with pytest.raises(stolon.Timeout):
            counter.run(count_to(2**62), timeout=0.05)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("model", "feeds", "limit", "measure"),
    [
        (DEEP, {"h0": noise(3, 256)}, 2 * MIB, "streams"),
        (DEEP, {"h0": noise(1500, 256)}, 4 * MIB, "runs in"),
        (WIDE, {"h0": noise(1, 512)}, 6 * MIB, "streams"),
        (TABLE, {"i": np.array([0, 19_999, -1, -20_000, 7])}, MIB // 16, ""),
        (U_SHAPED, {"h0": noise(1024, 64)}, None, "swaps"),
    ],
)
def test_a_memory_limit_swaps_between_the_host_and_the_device(gpu, model, feeds, limit, measure):
    with stolon.load(model, device=gpu) as free:
        expected, limit = free.run(feeds).values(), limit or free.summary(shapes_of(feeds)).min_memory_bytes
    with stolon.Runtime(device=gpu, memory_limit=limit) as runtime:
        limited = runtime.load(model)
        for _ in range(2):
            assert_close(limited.run(feeds).values(), expected)
        assert measure in " ".join(limited.summary(shapes_of(feeds)).fitting)
        assert 0 < runtime.memory_stats().peak_reserved <= limit


def test_a_limit_covers_queued_batches_and_tensors_on_a_gpu(gpu):
    with stolon.Runtime(device=gpu, memory_limit=MIB) as runtime:
        model, batch, kept = runtime.load(FORKED, placement={"cpu_*": "cpu"}), rows(1024), []
        for result in model.map([batch] * 4):
            assert_close(result.values(), run_compiled(FORKED, batch))
        with pytest.raises(stolon.MemoryLimitError, match="in tensors"):
            kept.extend(model.run(batch, on_device=True) for _ in range(9))
        kept.clear()
        gc.collect()
        model.run(batch)
        assert runtime.memory_stats().peak_reserved <= MIB


STEERED = parse(
    """g (float[N,16] x, int64 turns, bool flip) => (float[N,16] y, float[?,N,16] rows, float[16] total) {
        last, rows = Loop(turns, , x) <body = turn (int64 i, bool go, float[N,16] h)
            => (bool on, float[N,16] next, float[N,16] row) {
            on = Identity(go) product = MatMul(h, w) next = Tanh(product) row = Add(next, x) }>
        y = If(flip) <then_branch = a () => (float[N,16] r) { r = Neg(last) },
                      else_branch = b () => (float[N,16] s) { s = Identity(last) }>
        total = Scan(start, y) <num_scan_inputs = 1, body = step (float[16] so_far, float[16] item)
            => (float[16] sum) { sum = Add(so_far, item) }> }""",
    w=W / 4,
    start=np.zeros(16, np.float32),
)


@pytest.mark.parametrize("limit", [None, pytest.param(MIB, marks=pytest.mark.slow)])
def test_loops_and_branches_leave_their_tensors_on_the_device(gpu, limit):
    with stolon.load(STEERED, device=gpu, memory_limit=limit) as model, stolon.load(STEERED) as on_cpu:
        for count, turns, flip in [(3, 9, True), (5, 0, False), (0, 1, True), (40, 21, False)]:
            feeds = rows(count) | {"turns": np.array(turns), "flip": np.array(flip)}
            assert_close(model.run(feeds).values(), on_cpu.run(feeds).values(), 1e-4)
        with tracing() as trace:
            model.run(feeds)
        assert model.summary().host_ops == spans(trace, "host") == []
    assert all("device" in span["args"] for span in spans(trace, "kernel"))
    assert sum(span["args"]["bytes"] >= 64 for span in spans(trace, "copy")) <= 5  # the ends, and `start`


def test_opencls_largest_buffer_is_kept_to_and_named(opencl, monkeypatch):
    monkeypatch.setattr(stolon.device(opencl).driver, "_largest_buffer", MIB)
    pair = parse("g (float[N] a, float[N] b) => (float[N] y) { y = Add(a, b) }")
    with stolon.load(pair, device=opencl) as model:
        feeds = dict.fromkeys("ab", np.ones(MIB // 4, np.float32))
        assert set(model.submit(feeds).result()["y"]) == {2}  # which uploads both at once
        with pytest.raises(stolon.MemoryLimitError, match="in one buffer: its largest is of 1,048,576"):
            model.run(dict.fromkeys("ab", np.ones(MIB, np.float32)))


def test_what_a_gpu_cannot_do_is_refused(gpu):
    with stolon.load(DENSE, device=gpu) as model, pytest.raises(stolon.InputError, match="CPU alone"):
        model.bind(workspace=bytearray(MIB))
    with pytest.raises(stolon.InputError, match="only the cpu"):
        stolon.Runtime(device=gpu, allocator=type("A", (), {"allocate": 0, "free": 0})())


def test_training_and_resuming(gpu, tmp_path):
    options = {"optimizer": stolon.AdamW(0.05), "accumulate": 2, "clip_norm": 0.3}
    on_cpu, first, second = (stolon.Trainer(LINEAR, device=x, **options) for x in ("cpu", gpu, gpu))
    assert_weights(first.gradients(BATCH), on_cpu.gradients(BATCH))
    expected = on_cpu.fit(BATCHES)
    losses = first.fit(BATCHES[:3], callbacks=[stolon.Checkpoint(tmp_path)]) + second.fit(
        BATCHES, resume=tmp_path
    )
    assert losses == pytest.approx(expected, 1e-5)
    assert_weights(second.weights(), on_cpu.weights())
    with pytest.raises(stolon.StolonError, match="step 8: the loss is nan"):
        second.step(BATCH | {"x": BATCH["x"] * np.nan})


@pytest.mark.parametrize("limit", [None, MIB])
def test_a_weight_on_two_devices_stays_in_step_while_it_trains(gpu, limit):
    batches = [rows(5, seed) | {"target": noise(5, 16)} for seed in range(4)]
    on_cpu = stolon.Trainer(FORKED, "mse", stolon.AdamW(0.05))
    split = stolon.Trainer(
        FORKED, "mse", stolon.AdamW(0.05), device=gpu, placement={"cpu_*": "cpu"}, memory_limit=limit
    )
    assert split.fit(batches) == pytest.approx(on_cpu.fit(batches), 1e-4)
    assert_weights(split.weights(), on_cpu.weights(), 1e-4)

"""Models by name, and memory that the caller owns."""

import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import stolon
from stolon.memory.planner import Planner
from tests.helpers.models import assert_close, needing_the_fallback, parse
from tests.helpers.runtime import (
    COUNTER,
    DENSE,
    FOREVER,
    HANG,
    LOOKUP,
    STEP,
    Ledger,
    W,
    aligned_bytes,
    count_to,
    dense,
    eventually,
    held,
    in_a_new_process,
    rows,
)


@pytest.fixture
def runtime():
    with stolon.Runtime(threads=2) as runtime:
        yield runtime


@pytest.fixture
def _no_collector():
    """So that only what is in no cycle gets freed."""
    gc.disable()
    yield
    gc.enable()


def test_models_are_loaded_and_unloaded_by_name(runtime, tmp_path):
    (path := tmp_path / "stepper.onnx").write_bytes(STEP.SerializeToString())
    model = runtime.load(DENSE, name="dense")
    assert runtime.load(path) is runtime["stepper"]
    assert runtime["dense"] is model is runtime.load(DENSE, name="dense")
    with pytest.raises(stolon.InputError, match="another model is loaded as 'dense'"):
        runtime.load(STEP, name="dense")
    with pytest.raises(KeyError, match=r"'other'; the names are \['dense', 'stepper'\]"):
        runtime["other"]
    runtime.unload("dense")
    assert list(runtime) == ["stepper"]
    with pytest.raises(stolon.StolonError, match="closed"):
        model.run(rows(1))


def test_loading_a_model_again_does_not_get_round_fallback_false(runtime):
    model = needing_the_fallback("g (float[N] x) => (float[N] y) { y, m = STEP(x, x, x) }")
    with pytest.warns(UserWarning, match="Momentum"):
        runtime.load(model, name="model")
    with pytest.raises(stolon.ModelError, match="Momentum"):
        runtime.load(model, name="model", fallback=False)


def test_threads_that_load_one_name_get_one_model(runtime):
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: runtime.load(DENSE, name="dense"), range(8)))) == 1


def test_a_failed_load_can_be_retried(runtime):
    with pytest.raises(stolon.ModelError):
        runtime.load(b"no model", name="dense")
    assert_close(runtime.load(DENSE, name="dense").run(rows(2)).values(), [dense(rows(2))])


def test_a_closed_runtime_loads_nothing(runtime):
    runtime.close()
    with pytest.raises(stolon.StolonError, match="runtime is closed"):
        runtime.load(DENSE)


def test_models_share_threads_and_workspace(runtime):
    first, second = runtime.load(DENSE), runtime.load(LOOKUP)
    first.run(rows(4096))
    before = runtime.memory_stats()
    second.run({"i": np.zeros(1024, np.int64)})
    assert runtime.memory_stats() == before
    assert before.peak_used >= 4096 * 16 * 4
    assert first._variants().latest.threads is second._variants().latest.threads


def sum_runtimes():
    with stolon.Runtime() as first, stolon.Runtime() as second:
        device, runtimes = stolon.device("cpu"), (first, second)
        results = [runtime.load(DENSE).run(rows(1024), on_device=True) for runtime in runtimes]
        assert device.memory_stats().used / 2 == first.memory_stats().used == 1024 * 16 * 4
        del results
        device.trim()
        device.reset_peak_stats()
        assert [runtime.memory_stats().peak_reserved for runtime in runtimes] == [0, 0]


def test_a_device_sums_its_runtimes():
    in_a_new_process(sum_runtimes)


def test_an_idle_model_uses_no_processor(runtime):
    runtime.load(DENSE).submit(rows(50_000)).result(HANG)

    def is_idle():
        start = time.process_time()
        time.sleep(0.1)
        return time.process_time() - start < 0.005

    eventually(is_idle)


@pytest.mark.usefixtures("_no_collector")
def test_allocations_balance_though_errors_futures_and_models_are_kept():
    ledger, kept = Ledger(), []
    with stolon.Runtime(threads=1, allocator=ledger) as runtime:
        model, lookup, counter = map(runtime.load, (DENSE, LOOKUP, COUNTER))
        assert runtime.memory_stats().used >= 2 * W.nbytes
        stray = {"i": np.array([99])}
        for failing in (
            lambda: lookup.run(stray),
            lambda: lookup.run(stray, on_device=True),
            lambda: lookup.run({"i": np.array([1])}, outputs=["z"]),
            lambda: model.run(rows(2), out={"y": np.empty((3, 16), np.float32)}),
            lambda: counter.run(count_to(FOREVER), timeout=0.01),
            lambda: list(lookup.map([stray] * 5)),
            lambda: lookup.submit(stray).result(HANG),
            lambda: model.submit({"x": np.zeros(3, np.float32)}).result(HANG),
            lambda: counter.submit(count_to(FOREVER), timeout=0).result(HANG),
        ):
            with pytest.raises(stolon.StolonError) as caught:
                failing()
            kept.append(caught.value)
        for _ in model.map(rows(size) for size in range(1, 99)):
            break
        with held(stolon.device().stream()) as stream:
            kept.append(model.submit(rows(9), stream))
            assert kept[-1].cancel()
        kept.append(model.submit(rows(300)))
        result = kept[-1].result(HANG)
    assert ledger.allocations > 2
    assert not ledger.lent
    assert_close(result.values(), [dense(rows(300))])


def test_an_allocator_may_give_numpy_integers():
    class Arithmetic(Ledger):
        def allocate(self, nbytes, alignment):
            return np.int64(super().allocate(nbytes, alignment))

    with stolon.Runtime(threads=1, allocator=Arithmetic()) as runtime:
        assert_close(runtime.load(DENSE).run(rows(3)).values(), [dense(rows(3))])


@pytest.mark.usefixtures("_no_collector")
def test_tensors_and_pending_runs_outlive_their_runtime():
    ledger = Ledger()
    with held(stolon.device().stream()) as stream, stolon.Runtime(threads=1, allocator=ledger) as runtime:
        model = runtime.load(DENSE)
        tensor = model.run(rows(5), on_device=True)["y"]
        future = model.submit({"x": tensor}, stream)
        stream.enqueue(lambda: None)
    assert_close(future.result(HANG).values(), [dense({"x": dense(rows(5))})])
    assert_close([tensor.numpy()], [dense(rows(5))])
    del tensor
    eventually(lambda: not ledger.lent)


def test_the_callers_own_exception_keeps_its_traceback():
    model = stolon.load(LOOKUP, threads=1)
    try:
        raise KeyError("the caller's")
    except KeyError as own:
        with pytest.raises(stolon.InputError):
            model.run({"i": np.array([99])})
        assert own.__traceback__ is not None  # noqa: PT017


def test_running_out_names_the_node_the_request_and_the_pool():
    with stolon.Runtime(threads=1, allocator=Ledger(limit=1 << 18)) as runtime:
        model = runtime.load(DENSE)
        with pytest.raises(stolon.MemoryLimitError, match=r"[\d,]+ bytes .*MatMul node .*bytes used"):
            model.run(rows(50_000))
        assert_close(model.run(rows(2)).values(), [dense(rows(2))])


def test_refuses_what_is_no_allocator():
    with pytest.raises(stolon.InputError, match="allocate"):
        stolon.Runtime(allocator=object())


def test_a_bound_model_uses_the_callers_memory_alone(runtime):
    model = runtime.load(DENSE)
    needs = model.summary({"x": (64, 16)})
    for _ in range(2):
        weights, workspace = aligned_bytes(needs.weight_bytes), aligned_bytes(needs.workspace_bytes)
        model.bind(weights=weights, workspace=workspace)
        assert_close(model.run(rows(64)).values(), [dense(rows(64))])
        assert workspace.any()
        weights[:] = 0
        assert not model.run(rows(64))["y"].any()
    assert runtime.memory_stats().peak_reserved == 0
    with pytest.raises(stolon.MemoryLimitError, match="bind a larger one") as caught:
        model.run(rows(500))
    model.bind(workspace=aligned_bytes(caught.value.needed_bytes))
    assert model.run(rows(500))["y"].shape == (500, 16)


@pytest.mark.parametrize("kind", ["weights", "workspace"])
@pytest.mark.parametrize(
    ("buffer", "message"),
    [
        (aligned_bytes(8), "too small"),
        (aligned_bytes(1 << 20)[8:], "misaligned"),
        (bytes(1 << 20), "writable"),
        (1234, "array or a buffer"),
    ],
    ids=["small", "misaligned", "read-only", "number"],
)
def test_bind_refuses_a_bad_buffer(runtime, kind, buffer, message):
    with pytest.raises(stolon.InputError, match=message):
        runtime.load(DENSE).bind(**{kind: buffer})


def test_bind_refuses_a_tensor_on_a_gpu(runtime, gpu):
    with pytest.raises(stolon.InputError, match="host's memory"):
        runtime.load(DENSE).bind(workspace=stolon.tensor(aligned_bytes(1 << 20), gpu))


def test_bind_refuses_buffers_that_overlap(runtime):
    buffer = aligned_bytes(1 << 20)
    with pytest.raises(stolon.InputError, match="overlap"):
        runtime.load(DENSE).bind(weights=buffer, workspace=buffer[64:])


@pytest.mark.parametrize(("first", "second"), [("weights", "workspace"), ("workspace", "weights")])
def test_bind_refuses_a_buffer_that_overlaps_one_from_before(runtime, first, second):
    model, buffer = runtime.load(DENSE), aligned_bytes(1 << 20)
    model.bind(**{first: buffer})
    with pytest.raises(stolon.InputError, match="overlap"):
        model.bind(**{second: buffer})
    assert_close(model.run(rows(2)).values(), [dense(rows(2))])
    model.bind(**{first: aligned_bytes(1 << 20), second: buffer})
    assert_close(model.run(rows(2)).values(), [dense(rows(2))])


def test_close_lets_go_of_bound_buffers(runtime):
    model, buffer = runtime.load(DENSE), aligned_bytes(1 << 20)
    model.bind(weights=buffer[:8192], workspace=buffer[8192:])
    reference = weakref.ref(buffer.base)
    del buffer
    model.close()
    assert reference() is None


def test_binding_again_leaves_no_variant_in_the_old_buffer(runtime):
    text = "g (float[16,16] x, int64[1] axis) => (float[M,N] y) { p = MatMul(x, w)  y = ReduceSum(p, axis) }"
    model = runtime.load(parse(text, w=W))
    for axis in (0, 1, 0):
        model.run(rows(16) | {"axis": [axis]})
        model.bind(weights=(buffer := aligned_bytes(1 << 16)))
        for other in (0, 1):
            expected = (rows(16)["x"] @ W).sum(other, keepdims=True)
            assert_close(model.run(rows(16) | {"axis": [other]}).values(), [expected])
        model.bind(weights=aligned_bytes(1 << 16))
        buffer[:] = 0xFF


@pytest.mark.usefixtures("_no_collector")
def test_binding_again_lets_go_of_weights_that_a_summary_has_seen(runtime):
    model = runtime.load(DENSE)
    model.bind(weights=(buffer := aligned_bytes(1 << 16)))
    model.summary({"x": (2, 16)})
    reference = weakref.ref(buffer.base)
    del buffer
    model.bind(weights=aligned_bytes(1 << 16))
    assert reference() is None


def test_a_loop_with_no_turn_gives_a_copy_of_its_feed_however_often_it_is_bound(runtime):
    model, feeds = runtime.load(COUNTER), count_to(0) | {"x": np.ones(3, np.float32)}
    for _ in range(3):
        model.bind(weights=aligned_bytes(1 << 16), workspace=aligned_bytes(1 << 16))
        y = model.run(feeds)["y"]
        assert y.tolist() == [1, 1, 1]
        assert not np.shares_memory(y, feeds["x"])


def test_runs_take_turns_in_a_workspace_even_while_it_is_bound_again(runtime):
    model, done = runtime.load(DENSE), threading.Event()
    workspace = aligned_bytes(model.summary({"x": (2000, 16)}).workspace_bytes)
    model.bind(workspace=workspace)

    def rebind():
        while not done.wait(0.0005):
            model.bind(workspace=workspace)

    with ThreadPoolExecutor(4) as pool:
        rebinding, batches = pool.submit(rebind), [rows(2000, seed) for seed in range(6)] * 10
        try:
            assert_close([result["y"] for result in pool.map(model.run, batches)], map(dense, batches))
        finally:
            done.set()
        rebinding.result()


BODY = "a = MatMul(s, w)  b = Relu(a)  t = MatMul(b, w)"


@pytest.mark.parametrize(
    "node",
    [
        f"""Loop(n, "", x) <body = b (int64 i, bool c, float[N,16] s) => (bool d, float[N,16] t) {{
            d = Identity(c) {BODY} }}>""",
        f"""If(positive) <then_branch = p () => (float[N,16] u) {{ u = Neg(x) }},
            else_branch = q () => (float[N,16] t) {{ s = Identity(x) {BODY} }}>""",
        f"Scan(many) <num_scan_inputs = 1, body = b (float[N,16] s) => (float[N,16] t) {{ {BODY} }}>",
    ],
    ids=["loop", "if", "scan"],
)
def test_the_summarys_workspace_serves_the_bodies(runtime, node):
    text = f"""g (float[N,16] x, float[T,N,16] many, int64 n) => (float[] y) {{
        top = ReduceMax<keepdims=0>(x)  positive = Less(top, zero)  y = {node} }}"""
    model = runtime.load(parse(text, w=W, zero=np.float32(0)))
    feeds = rows(999) | {"many": np.ones((2, 999, 16), np.float32), "n": np.array(2)}
    needs = model.summary({name: feed.shape for name, feed in feeds.items()})
    expected = model.run(feeds)
    model.bind(workspace=aligned_bytes(needs.workspace_bytes))
    assert_close(model.run(feeds).values(), expected.values(), 0)


def test_the_summarys_workspace_serves_every_smaller_shape(runtime, monkeypatch):
    def wasteful(planner, sizes):  # as a greedy plan can be
        offsets, height = place(planner, sizes)
        return offsets, height if max(sizes) >= 64 * 64 else 100 * 64 * 64

    place = Planner.place
    monkeypatch.setattr(Planner, "place", wasteful)
    model = runtime.load(DENSE)
    model.run(rows(30))
    workspace = aligned_bytes(model.summary({"x": (64, 16)}).workspace_bytes)
    monkeypatch.undo()
    model.bind(workspace=workspace)
    monkeypatch.setattr(Planner, "place", wasteful)
    for count in range(1, 65):
        assert_close(model.run(rows(count)).values(), [dense(rows(count))])

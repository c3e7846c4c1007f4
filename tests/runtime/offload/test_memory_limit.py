import errno
import os
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import combinations
from pathlib import Path

import numpy as np
import onnx
import pytest

import stolon
from stolon.cache.packs import Place
from stolon.core.sizes import parse_size
from stolon.distributed.workers.files import ReceivedSource
from stolon.distributed.workers.stage import LoadedStage, Settings
from stolon.runtime.calls.profiles import tracing
from stolon.runtime.executor.linked_segment import LinkedSegment
from stolon.runtime.offload.budget import Claim, Use
from stolon.runtime.offload.planning import segments
from tests.helpers.models import assert_close, parse, run_compiled
from tests.helpers.offloaded_models import DEEP, MIB, TABLE, U_SHAPED, WIDE, chain, noise, shapes_of
from tests.helpers.random_graphs import Sketch
from tests.helpers.random_steps import STEPS
from tests.helpers.runtime import COUNTER, HANG, Ledger, count_to, eventually, held
from tests.helpers.systems import UNDER_QEMU, forks, on_linux, starts_threads_after_a_fork

GRAPHS = int(os.environ.get("STOLON_RANDOM_GRAPHS", "30"))


def run_within(model, feeds, limit, **options):
    """The outputs, and what was done to fit."""
    with stolon.Runtime(memory_limit=limit, **options) as runtime:
        loaded = runtime.load(model)
        first, second = (list(loaded.run(feeds).values()) for _ in range(2))
        assert_close(first, second, 0)
        stats = runtime.memory_stats()
        assert stats.peak_used <= stats.peak_reserved <= limit
        return first, " ".join(loaded.summary(shapes_of(feeds)).fitting)


def least_for(model, feeds):
    with stolon.load(model) as loaded:
        return loaded.summary(shapes_of(feeds)).min_memory_bytes


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [
        *[("256MiB", 256 * MIB), ("1.5 GB", 1_500_000_000), ("1g", 1 << 30), (" 512 mb ", 512_000_000)],
        *[("2Gi", 2 << 30), (".5k", 512), ("4096", 4096), ("10 bytes", 10), (np.int64(7), 7), (1e9, 10**9)],
    ],
)
def test_sizes_are_read_as_people_write_them(text, nbytes):
    assert parse_size(text, "a size") == nbytes


@pytest.mark.parametrize("limit", ["", "lots", "1,5 GB", "-1", "1e9", 0, -5, 1.5, True, float("nan"), [1]])
def test_a_limit_that_is_no_size_is_refused(limit):
    with pytest.raises(stolon.InputError, match="memory_limit is a number of bytes"):
        stolon.load(DEEP, memory_limit=limit)


@pytest.mark.parametrize(
    ("model", "feeds", "limit", "measure"),
    [
        (DEEP, {"h0": noise(3, 256)}, 64 * MIB, ""),
        (DEEP, {"h0": noise(3, 256)}, 2 * MIB, "streams"),
        (WIDE, {"h0": noise(200, 512)}, 7 * MIB, "streams"),
        (WIDE, {"h0": noise(1, 512)}, MIB, "streams"),
        pytest.param(
            *(DEEP, {"h0": noise(8001, 256)}, 16 * MIB, "runs in"),
            marks=pytest.mark.skipif(UNDER_QEMU, reason="its arithmetic takes half an hour there"),
        ),
        (TABLE, {"i": np.array([0, 19_999, -1, -20_000, 7])}, MIB // 16, ""),
        (U_SHAPED, {"h0": noise(4096, 64)}, 7 * MIB, "repeats"),
        (U_SHAPED, {"h0": noise(4096, 64)}, None, "swaps"),
    ],
)
@pytest.mark.parametrize("threads", [1, 3])
def test_a_model_is_fitted_by_the_cheapest_measure(model, feeds, limit, measure, threads):
    with stolon.load(model, threads=threads) as unlimited:
        expected = list(unlimited.run(feeds).values())
        limit = limit or unlimited.summary(shapes_of(feeds)).min_memory_bytes
    outputs, fitting = run_within(model, feeds, limit, threads=threads)
    assert_close(outputs, expected, 0)
    assert measure in fitting if measure else not fitting


def test_a_limit_that_is_too_small_is_refused_before_any_kernel_and_names_one_that_works():
    feeds = {"h0": noise(40, 512)}
    least = least_for(WIDE, feeds)
    with stolon.load(WIDE, memory_limit=least - 1) as model, tracing() as trace:
        assert model.summary(shapes_of(feeds)).fitting == ["does not fit"]
        with pytest.raises(stolon.MemoryLimitError, match=f"Set memory_limit to {least} or more") as caught:
            model.run(feeds)
    assert not [event for event in trace.events if event.get("cat") in ("kernel", "copy")]
    assert caught.value.needed_bytes == least < MIB
    assert_close(run_within(WIDE, feeds, least)[0], run_compiled(WIDE, feeds), 0)


@pytest.mark.parametrize("index", [20_000, -20_001])
def test_a_row_that_is_read_from_disk_is_checked(index):
    with stolon.load(TABLE, memory_limit=MIB) as model, pytest.raises(stolon.InputError, match="size 20000"):
        model.run({"i": np.array([3, index])})


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(GRAPHS))
def test_random_graphs_keep_random_limits(seed):
    sketch, random = Sketch(seed, STEPS), np.random.default_rng(seed)
    model, feeds = sketch.model(), sketch.pick(sketch.feeds)
    expected, limit = run_compiled(model, feeds, threads=2), 1
    for _ in range(32):  # a size that depends on data is met only on the way
        try:
            run_within(model, feeds, limit, threads=2)
            break
        except stolon.MemoryLimitError as error:
            refused, limit = limit, error.needed_bytes
        assert limit > refused
    for factor in (1, *random.uniform(1, 3, 2)):
        assert_close(run_within(model, feeds, int(limit * factor), threads=2)[0], expected)


def test_a_size_that_depends_on_data_is_refused_when_it_is_met():
    model = parse("g (float[N] x) => (int64[1,?] y) { i = NonZero(x)  y = Neg(i) }")
    with stolon.load(model, memory_limit=MIB) as loaded:
        assert loaded.run({"x": np.eye(1, 100_000, 5, np.float32)[0]})["y"] == [[-5]]
        with pytest.raises(stolon.MemoryLimitError, match="as far as") as caught:
            loaded.run({"x": np.ones(100_000, np.float32)})
    outputs, _ = run_within(model, {"x": np.ones(100_000, np.float32)}, caught.value.needed_bytes + MIB)
    assert_close(outputs, [-np.arange(100_000)[None]])


def test_a_loop_keeps_the_limit():
    assert_close(run_within(COUNTER, count_to(500), 64 << 10)[0], [np.full(3, 500, np.float32)])


def test_models_and_threads_share_one_limit():
    models, limit, ledger = [DEEP, chain([256] * 9, seed=50)], 3 * MIB, Ledger(3 * MIB)
    jobs = [(number % 2, {"h0": noise(1 + 37 * number % 300, 256)}) for number in range(24)]
    with stolon.Runtime(memory_limit=limit, allocator=ledger) as runtime, ThreadPoolExecutor(6) as threads:
        loaded = [runtime.load(model, name=str(number)) for number, model in enumerate(models)]
        streams = [stolon.device().stream(priority) for priority in (0, 1)]

        def work(number):
            which, feeds = jobs[number]
            if number % 3:
                return loaded[which].submit(feeds, streams[number % 5 % 2]).result(HANG)
            return loaded[which].run(feeds, timeout=HANG)

        results = list(threads.map(work, range(len(jobs))))
        assert runtime.memory_stats().peak_reserved <= limit
    with stolon.load(models[0]) as first, stolon.load(models[1]) as second:
        for (which, feeds), result in zip(jobs, results, strict=True):
            assert_close(result.values(), (first, second)[which].run(feeds).values(), 0)
    eventually(lambda: not ledger)


def test_queued_batches_leave_room_for_their_runs():
    batches = [{"h0": noise(200, 256, seed=seed)} for seed in range(12)]
    expected = [run_compiled(DEEP, batch) for batch in batches]
    with stolon.load(DEEP, memory_limit=1) as model, pytest.raises(stolon.MemoryLimitError) as caught:
        next(model.map(batches))
    with stolon.Runtime(memory_limit=caught.value.needed_bytes) as runtime:
        model = runtime.load(DEEP)
        mapped = list(model.map(batches, prefetch=4, timeout=HANG))
        futures = [model.submit(batch, timeout=HANG) for batch in batches]
        for first, future, wanted in zip(mapped, futures, expected, strict=True):
            assert_close([*first.values(), *future.result(HANG).values()], 2 * wanted, 0)
        assert runtime.memory_stats().peak_reserved <= caught.value.needed_bytes


def test_a_request_waits_for_room_until_its_timeout():
    feeds = {"h0": noise(200, 256)}
    with stolon.load(DEEP, memory_limit=MIB) as model:
        with held(stolon.device().stream()) as stream:
            first = model.submit(feeds, stream)
            with pytest.raises(stolon.Timeout):
                model.submit(feeds, stream, timeout=0.05).result(HANG)
            waiting = threading.Thread(target=model.submit, args=(feeds, stream))
            waiting.start()
        waiting.join(HANG)
        assert first.result(HANG)
        assert not waiting.is_alive()
        stream.synchronize()


def test_tensors_count_until_they_are_dropped():
    feeds, kept = {"h0": noise(256, 256)}, []
    with stolon.Runtime(memory_limit=2 * MIB) as runtime:
        model = runtime.load(DEEP)
        with pytest.raises(stolon.MemoryLimitError, match="in tensors"):
            kept.extend(model.run(feeds, on_device=True)["h16"] for _ in range(9))
        assert len(kept) >= 5
        assert_close([kept[0].numpy()], run_compiled(DEEP, feeds), 0)
        kept.clear()
        model.run(feeds)
        assert runtime.memory_stats().peak_reserved <= 2 * MIB


def test_slices_are_written_into_the_callers_buffer():
    feeds, buffer = {"h0": noise(4001, 256)}, np.empty((4001, 256), np.float32)
    with stolon.load(DEEP, memory_limit=10 * MIB) as model:
        assert model.run(feeds, out={"h16": buffer})["h16"] is buffer
    assert_close([buffer], run_compiled(DEEP, feeds), 0)


def test_unloading_frees_a_models_weights():
    with stolon.Runtime(memory_limit="1g") as runtime:
        runtime.load(DEEP, name="deep").run({"h0": noise(1, 256)})
        assert runtime.memory_stats().used >= 4 * MIB
        runtime.unload("deep")
        assert runtime.memory_stats().used == 0


def test_a_limited_model_cannot_be_bound():
    with (
        stolon.load(DEEP, memory_limit="1g") as model,
        pytest.raises(stolon.InputError, match="memory_limit"),
    ):
        model.bind(workspace=bytearray(MIB))


@on_linux
def test_a_full_disk_while_swapping_is_a_clear_error_and_leaves_nothing():
    import resource

    feeds, folder = {"h0": noise(4096, 64)}, Path(os.environ["STOLON_CACHE_DIR"])
    with stolon.load(U_SHAPED, memory_limit=least_for(U_SHAPED, feeds)) as model:
        expected, before = model.run(feeds), set(folder.iterdir())
        limits, handler = (
            resource.getrlimit(resource.RLIMIT_FSIZE),
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
        )
        resource.setrlimit(resource.RLIMIT_FSIZE, (MIB // 2, limits[1]))
        try:
            with pytest.raises(stolon.DeviceError, match=r"cannot swap .* MiB to .*Free some space"):
                model.run(feeds)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            signal.signal(signal.SIGXFSZ, handler)
        assert set(folder.iterdir()) == before
        assert_close(model.run(feeds).values(), expected.values(), 0)


@pytest.fixture(params=["nothing", "a tmpfs"])
def read_only_root(request, tmp_path, monkeypatch):
    """The cache is cold, and no more than the parameter can be written."""
    if sys.platform != "linux":
        pytest.skip("needs Linux")
    temporary_file = tempfile.TemporaryFile

    def create(dir=None):
        if dir in (None, tempfile.gettempdir()) and request.param == "a tmpfs":
            return temporary_file(dir="/dev/shm")
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    (tmp_path / "file").touch()
    monkeypatch.setenv("STOLON_CACHE_DIR", str(tmp_path / "file" / "cache"))
    monkeypatch.setattr(tempfile, "TemporaryFile", create)


def test_weights_that_no_disk_can_take_are_refused_beyond_the_limit(read_only_root):
    with stolon.Runtime(memory_limit=2 * MIB) as runtime:
        with pytest.raises(stolon.MemoryLimitError, match=r"no folder on a disk.*STOLON_CACHE_DIR") as caught:
            runtime.load(DEEP)
        assert caught.value.needed_bytes > 4 * MIB
        assert runtime.memory_stats().used == 0


def test_weights_that_no_disk_can_take_count_towards_the_limit(read_only_root):
    feeds = {"h0": noise(3, 256)}
    with stolon.Runtime(memory_limit=5 * MIB) as runtime:
        model = runtime.load(DEEP, name="a")
        assert runtime.memory_stats().used >= 4 * MIB
        assert_close(model.run(feeds).values(), run_compiled(DEEP, feeds), 0)
        with pytest.raises(stolon.MemoryLimitError, match="no folder on a disk"):
            runtime.load(other := chain([256] * 17, seed=50))
        runtime.unload("a")
        runtime.load(other)
        assert runtime.memory_stats().peak_reserved <= 5 * MIB


def test_nothing_is_swapped_to_memory(read_only_root):
    feeds = {"h0": noise(4096, 64)}
    with (
        stolon.load(U_SHAPED, memory_limit=least_for(U_SHAPED, feeds) + MIB // 16) as model,
        pytest.raises(stolon.DeviceError, match=r"cannot swap.*STOLON_CACHE_DIR"),
    ):
        model.run(feeds)


def test_a_stage_counts_a_model_that_no_disk_can_take(read_only_root):
    source = ReceivedSource("a stage")
    source.append("model", DEEP.SerializeToString())
    with closing(source), pytest.raises(stolon.MemoryLimitError, match="no folder on a disk"):
        LoadedStage(source, Settings("cpu", 1, "exact", 6 * MIB, True, {}, "socket", None))


def test_a_tensor_that_is_given_as_out_is_not_charged():
    feeds = {"h0": noise(4001, 256)}
    with stolon.load(DEEP, memory_limit=least_for(DEEP, feeds)) as model:
        tensor = stolon.tensor(np.zeros((4001, 256), np.float32))
        model.run(feeds, out={"h16": tensor})
        assert_close([tensor.numpy()], model.run(feeds).values(), 0)


@pytest.mark.parametrize("on_device", [False, True])
def test_outputs_may_be_constants_inputs_and_repeats_and_initializers_overridden(on_device):
    model = parse(
        "g (float[N,64] x, float[64,64] w) => (float[N,64] x, float[64,64] k, float[N,64] y, float[N,64] z)"
        "{ y = MatMul(x, w)  z = Identity(y) }",
        w=noise(64, 64),
        k=noise(64, 64, seed=1),
    )
    for feeds in ({"x": noise(50, 64)}, {"x": noise(50, 64), "w": noise(64, 64, seed=2)}):
        with stolon.load(model, memory_limit=least_for(model, feeds)) as loaded:
            outputs = [np.asarray(x) for x in loaded.run(feeds, on_device=on_device).values()]
        assert_close(outputs, run_compiled(model, feeds), 0)
        assert not any(np.shares_memory(a, b) for a, b in combinations([*outputs, *feeds.values()], 2))


@pytest.mark.parametrize("picks", ["j = Identity(i)", "j = Slice(i, one, three)", "j = Add(i, i)"])
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_rows_are_read_for_any_kind_of_indices(picks, dtype):
    model = parse(
        f"g ({dtype}[N] i) => (float[?,64] y) {{ {picks}  y = Gather(table, j) }}",
        table=noise(20_000, 64),
        one=np.array([1]),
        three=np.array([3]),
    )
    feeds = {"i": np.array([5, -7, 9_000, 3], dtype)}
    assert_close(run_within(model, feeds, MIB // 16)[0], run_compiled(model, feeds), 0)


def test_a_loop_is_not_charged_a_page_for_each_small_result():
    model = parse("""g (float[N,2] x) => (float[N,2] y) {
        y = Scan<num_scan_inputs=1, body=b (float[2] row) => (float[2] out) { out = Neg(row) }>(x) }""")
    x = noise(1000, 2)
    assert_close(run_within(model, {"x": x}, 2 * MIB)[0], [-x], 0)


@on_linux
def test_a_result_that_the_system_refuses_leaves_no_charge():
    import resource

    model = parse("g (float[1] x, int64[1] n) => (float[?] y) { y = Expand(x, n) }")
    with stolon.Runtime(memory_limit=1 << 50) as runtime:
        loaded, limits = runtime.load(model), resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (1 << 39, limits[1]))
        try:
            with pytest.raises(stolon.MemoryLimitError):
                loaded.run({"x": noise(1), "n": np.array([1 << 38])})
        finally:
            resource.setrlimit(resource.RLIMIT_AS, limits)
        assert runtime.memory_stats().used == 0


@pytest.mark.parametrize("error", [KeyboardInterrupt, stolon.Timeout])
def test_a_failed_run_has_let_go_of_its_weights_when_the_next_may_start(monkeypatch, error):
    def fail(*_):
        raise error("stopped")

    def release_and_run_another(claim, budget, need):
        claim.release = lambda: (budget._release(need), monkeypatch.undo(), results.append(other.run(feeds)))

    feeds, results = {"h0": noise(3, 256)}, []
    with stolon.Runtime(memory_limit=3 * MIB) as runtime:
        model, other = runtime.load(DEEP, name="a"), runtime.load(chain([256] * 17, seed=50), name="b")
        monkeypatch.setattr(LinkedSegment, "drive", fail)
        monkeypatch.setattr(Claim, "__init__", release_and_run_another)
        with pytest.raises(error):
            model.run(feeds)
        assert_close(results[0].values(), other.run(feeds).values(), 0)


@forks
@starts_threads_after_a_fork
def test_a_child_that_is_forked_during_a_run_has_the_whole_limit(monkeypatch):
    def pause(*_):
        started.set()
        forked.wait(HANG)

    feeds, started, forked = {"h0": noise(500, 256)}, threading.Event(), threading.Event()
    with stolon.load(DEEP, memory_limit=least_for(DEEP, feeds)) as model, ThreadPoolExecutor(1) as thread:
        expected = model.run(feeds)["h16"]
        with monkeypatch.context() as patch:
            patch.setattr(LinkedSegment, "drive", pause)
            thread.submit(model.run, feeds)
            started.wait(HANG)
        if not (child := os.fork()):
            try:
                os._exit(not np.array_equal(model.run(feeds, timeout=HANG)["h16"], expected))
            finally:
                os._exit(2)
        forked.set()
        assert os.waitpid(child, 0)[1] == 0


def test_the_least_memory_does_not_depend_on_earlier_shapes():
    model = parse(  # the branch with more rows should go first
        """g (float[N,64] a, float[M,64] b) => (float[N,M] y) {
        p = MatMul(a, up)  q = MatMul(p, down)  r = MatMul(b, up)  s = MatMul(r, down)
        t = Transpose(s)  u = MatMul(q, t)  v = Softmax<axis=0>(u)  y = Softmax(v) }""",
        up=noise(64, 2048),
        down=noise(2048, 512),
    )
    with stolon.load(model) as loaded:
        for n, m in ((442, 420), (100, 413)):
            feeds = {"a": noise(n, 64), "b": noise(m, 64)}
            assert loaded.summary(shapes_of(feeds)).min_memory_bytes == least_for(model, feeds)


def test_new_shapes_in_ample_room_need_no_search_and_no_reloading(monkeypatch):
    with stolon.load(DEEP, memory_limit=3 * MIB) as model:
        model.submit({"h0": noise(2, 256)}).result(HANG)
        monkeypatch.delattr(segments, "shed")
        monkeypatch.delattr(Place, "read_into")
        for rows in (3, 4, 5):
            assert model.submit({"h0": noise(rows, 256)}).result(HANG)["h16"].shape == (rows, 256)


def test_abandoned_maps_and_cancelled_futures_leave_the_whole_limit():
    feeds, large = {"h0": noise(20, 256)}, {"h0": noise(2000, 256)}
    expected, limit = run_compiled(DEEP, feeds), least_for(DEEP, large)
    with stolon.load(DEEP, memory_limit=limit) as model, ThreadPoolExecutor(4) as threads:

        def work(number):
            if number % 2:
                return next(model.map([feeds] * 9, prefetch=3, timeout=HANG))
            *cancelled, last = (model.submit(feeds, timeout=HANG) for _ in range(4))
            for future in cancelled:
                future.cancel()
            return last.result(HANG)

        earlier = set(threading.enumerate())
        for result in threads.map(work, range(40)):
            assert_close(result.values(), expected, 0)
        eventually(lambda: "stolon-data" not in [x.name for x in {*threading.enumerate()} - earlier])
        assert_close(model.run(large).values(), run_compiled(DEEP, large), 0)


def test_a_warm_start_with_no_limit_imports_nothing_for_one(tmp_path):
    onnx.save(DEEP, path := tmp_path / "deep.onnx")
    stolon.load(path).close()
    script = f"""import sys, numpy, stolon
stolon.load({str(path)!r}).run({{"h0": numpy.ones((2, 256), "f")}})
print(*(name for name in sys.modules if ".offload" in name))"""
    assert not subprocess.check_output([sys.executable, "-c", script]).strip()


def test_a_dropped_tensor_counts_until_the_streams_are_past_it():
    small, large = {"h0": noise(3, 256)}, {"h0": noise(1000, 256)}
    with stolon.load(DEEP, memory_limit=3 * MIB) as model:
        tensor = model.run(large, on_device=True)["h16"]
        with held(stolon.device().stream()) as stream:
            model.submit({"h0": tensor}, stream).cancel()
            del tensor
            assert_close(model.run(small).values(), run_compiled(DEEP, small), 0)
        stream.synchronize()
        eventually(lambda: model._open().shared.limit.budget.room(Use.KEPT) == 3 * MIB)

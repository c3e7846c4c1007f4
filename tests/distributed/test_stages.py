import gc
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import stolon
from stolon.cache.folder import Folder
from stolon.cache.locks import exclusively
from stolon.cli.app import app
from stolon.distributed import job, worker_group
from stolon.distributed.workers.progress import Progress
from tests.helpers.models import assert_close, needing_the_fallback, parse, run_onnxruntime
from tests.helpers.stages import (
    LAYERS,
    WEIGHTS,
    WIDTH,
    feeds_of,
    is_alive,
    staged,
    wait_until,
    workers_of,
)
from tests.helpers.systems import forks

# It runs for as long as it is told to.
SPINNER = parse(
    f"""g (float[1, {WIDTH}] x, int64 turns) => (float[1, {WIDTH}] y) {{
        a = MatMul(x, w0)
        b = Loop(turns, , a) <body = turn (int64 i, bool go, float[1, n] v) => (bool on, float[1, n] u) {{
            on = Identity(go)
            u = Sin(v)
        }}>
        y = MatMul(b, w1)
    }}""",
    w0=WEIGHTS["w0"],
    w1=WEIGHTS["w1"],
)


def spin(turns):
    return {"x": np.ones((1, WIDTH), np.float32), "turns": np.array(turns)}


def assert_right(results, feeds, model=LAYERS):
    assert list(results) == [output.name for output in model.graph.output]
    assert_close(list(results.values()), run_onnxruntime(model, feeds))


@pytest.fixture(scope="module")
def three():
    with stolon.load(LAYERS, stages=3, threads=1) as model:
        yield model


@pytest.fixture(scope="module")
def spinner():
    with stolon.load(SPINNER, stages=2, threads=1) as model:
        yield model


@pytest.fixture
def temporary(tmp_path_factory, monkeypatch):
    """The folder in which sockets are made. Its path is short, as theirs must be."""
    folder = tmp_path_factory.mktemp("t")
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    return folder


def test_stages_give_the_results_of_one_process_at_changing_shapes(three):
    assert isinstance(three, stolon.Model)
    with stolon.load(LAYERS, threads=1) as whole:
        assert (three.inputs, three.outputs) == (whole.inputs, whole.outputs)
    for rows in (5, 1, 0, 300, 5):
        assert_right(three.run(feeds_of(rows)), feeds_of(rows))


def test_results_go_where_they_are_asked_to(three):
    feeds, buffer = feeds_of(4), np.empty((4, WIDTH), np.float32)
    expected = three.run(feeds)
    assert list(three.run(feeds, outputs=["early"])) == ["early"]
    results = three.run(feeds | {"x": stolon.tensor(feeds["x"])}, out={"y": buffer}, on_device=True)
    assert results["y"] is buffer
    assert_close([buffer, results["early"].numpy()], list(expected.values()), 0)
    tensor = stolon.tensor(np.zeros_like(buffer))
    three.submit(feeds, stolon.device().stream(), out={"y": tensor})
    assert_close([tensor.numpy()], [buffer], 0)


def test_submit_copies_its_feeds_and_threads_get_their_own_results(three):
    def work(rows):
        feeds = feeds_of(rows)
        future = three.submit(feeds)
        feeds["x"][:] = 0
        return three.run(feeds_of(rows)), future

    sizes = range(200, 240)
    with ThreadPoolExecutor(12) as threads:
        for rows, (results, future) in zip(sizes, threads.map(work, sizes), strict=True):
            assert_close(list(future.result().values()), list(results.values()), 0)
            assert results["y"].shape == (rows, WIDTH)
    assert_right(results, feeds_of(rows))


def test_map_keeps_the_order_and_reads_only_a_little_ahead(three):
    asked = []

    def batches():
        for rows in range(1, 21):
            asked.append(rows)
            yield feeds_of(rows)
        raise KeyError("the source's own")

    results = three.map(batches())
    for rows in range(1, 21):
        assert_right(next(results), feeds_of(rows))
        assert len(asked) <= rows + 6
    with pytest.raises(KeyError, match="source's own"):
        next(results)


def test_map_gives_a_result_before_the_next_batch_has_come(three):
    seen = threading.Event()

    def batches():
        yield feeds_of(2)
        assert seen.wait(10)

    for _ in three.map(batches()):
        seen.set()


def test_a_failed_step_fails_only_its_own_call(three):
    bad = feeds_of(3) | {"pick": np.array([0, 99, 1])}
    before, failing, after = (three.submit(feeds) for feeds in (feeds_of(2), bad, feeds_of(4)))
    with stolon.load(LAYERS, threads=1) as whole, pytest.raises(stolon.InputError) as expected:
        whole.run(bad)
    assert (type(failing.exception()), str(failing.exception())) == (expected.type, str(expected.value))
    assert_right(before.result(), feeds_of(2))
    assert_right(after.result(), feeds_of(4))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": np.zeros((2, 3), np.float32)}, "axis 1 has size 3 instead of 128"),
        ({"x": np.zeros((2, WIDTH))}, "convert it to float32"),
        ({"z": 1}, "there is no input 'z'"),
    ],
)
def test_feeds_are_checked(three, change, message):
    with pytest.raises(stolon.InputError, match=message):
        three.run(feeds_of(1) | change)


def test_the_summary_covers_all_stages(three):
    summary = three.summary({"x": (9, WIDTH), "pick": (7,)})
    assert summary.output_shapes == {"y": (7, WIDTH), "early": (7, WIDTH)}
    assert summary.weight_bytes == sum(weight.nbytes for weight in WEIGHTS.values())
    assert len(summary.stages) == 3
    shares = [int(re.search(r"weights .* \((\d+) bytes\)", entry)[1]) for entry in summary.stages]
    assert sum(shares) == summary.weight_bytes
    assert all(entry in str(summary) for entry in summary.stages)
    assert three.summary().output_shapes["y"] == (1, WIDTH)


def test_the_profile_has_every_worker_on_one_clock(three, tmp_path):
    for path in (tmp_path / "first.json", tmp_path / "second.json"):
        with stolon.profile(path):
            three.run(feeds_of(2))
        events = json.loads(path.read_text())["traceEvents"]
        names = {x["pid"]: x["args"]["name"] for x in events if x["name"] == "process_name"}
        runs = sorted((x for x in events if x.get("cat") == "run"), key=lambda x: x["ts"])
        assert [names[run["pid"]] for run in runs] == ["stage 0", "stage 1", "stage 2"]
        for category in ("send", "receive"):
            assert {x["pid"] for x in events if x.get("cat") == category} == {os.getpid(), *names}
        sent, received = (
            x for x in events if x["pid"] == os.getpid() and x.get("cat") in ("send", "receive")
        )
        assert sent["ts"] < runs[0]["ts"] < runs[-1]["ts"] < received["ts"] + received["dur"]


def test_the_profile_tells_of_a_slow_source(three, tmp_path):
    with stolon.profile(tmp_path / "trace.json") as trace:
        list(three.map(time.sleep(0.3) or feeds_of(2) for _ in range(3)))
    assert re.search(r"stage 0 of the model: 3 runs.*bound by data", str(trace))


@forks
def test_a_forked_child_neither_uses_nor_ends_the_workers(three):
    before = workers_of(os.getpid())
    if (child := os.fork()) == 0:
        refused = "load it again" in str(three.submit(feeds_of(1)).exception())
        three.close()
        os._exit(0 if refused else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert_right(three.run(feeds_of(2)), feeds_of(2))
    assert workers_of(os.getpid()) == before


def test_timeouts_cancellations_deaths_and_hangs(monkeypatch):
    with staged(SPINNER) as (model, pids):
        first = pids()
        with pytest.raises(stolon.Timeout):  # a busy worker is not a lost one
            model.run(spin(2**60), timeout=0.6)
        endless = model.submit(spin(2**60))
        assert endless.cancel()
        assert_right(model.run(spin(3), timeout=30), spin(3), SPINNER)
        assert pids() == first

        futures = [model.submit(spin(2**60)) for _ in range(3)]
        os.kill(first[1], signal.SIGKILL)
        for future in futures:
            with pytest.raises(stolon.WorkerError, match="stage 1 was killed by SIGKILL"):
                future.result(5)
        assert_right(model.run(spin(2)), spin(2), SPINNER)
        assert pids()[0] == first[0]

        os.kill(first[0], signal.SIGSTOP)
        with pytest.raises(stolon.WorkerError, match="stage 0 is stopped or cut off"):
            model.run(spin(2), timeout=1)
        assert_right(model.run(spin(4)), spin(4), SPINNER)
        assert not is_alive(first[0])

        monkeypatch.setattr(worker_group, "SILENCE_SECONDS", 0.5)
        os.kill(pids()[1], signal.SIGSTOP)
        with pytest.raises(stolon.WorkerError, match="stage 1 is stopped or cut off"):
            list(model.map([spin(1)] * 3))
        monkeypatch.undo()
        assert_right(model.run(spin(1)), spin(1), SPINNER)
        os.kill(pids()[0], signal.SIGSTOP)  # closing ends it all the same
    with pytest.raises(stolon.StolonError, match="closed"):
        model.run(spin(1))


def test_a_timeout_ends_a_call_that_waits_behind_another(spinner):
    gate, stream = threading.Event(), stolon.device().stream()
    stream.enqueue(gate.wait)
    late = spinner.submit(spin(2**60), stream, timeout=0.2)
    assert_right(spinner.run(spin(3), timeout=60), spin(3), SPINNER)
    gate.set()
    assert isinstance(late.exception(), stolon.Timeout)


def test_a_callers_own_stop_ends_its_step(spinner):
    def stop():
        if time.monotonic() > end:
            raise KeyError("enough")

    end = time.monotonic() + 0.3
    with pytest.raises(KeyError, match="enough"):
        spinner._run_until(spin(2**60), None, stop)
    end += 60
    assert_right(spinner._run_until(spin(3), ["y"], stop), spin(3), SPINNER)


def test_map_does_not_blame_its_source_for_a_slow_restart(monkeypatch, caplog):
    load = job.Job._load
    with staged(LAYERS) as (model, pids):
        monkeypatch.setattr(job.Job, "_load", lambda *arguments: time.sleep(3.2) or load(*arguments))
        os.kill(victim := pids()[1], signal.SIGKILL)
        wait_until(lambda: not is_alive(victim))
        (results,) = model.map([feeds_of(2)], timeout=3)
    assert_right(results, feeds_of(2))
    assert "no batch" not in caplog.text


DEADLOCKS = """
import ctypes, threading
from stolon.distributed.workers.stage import LoadedStage

def run(self, feeds, stop, run=LoadedStage.run):
    match int(feeds.get("turns", 0)):
        case 101:
            threading.Event().wait()
        case 102:
            ctypes.PyDLL(None).sleep(1000)  # with the GIL held
    return run(self, feeds, stop)

LoadedStage.run = run
"""


def test_a_deadlocked_worker_is_replaced_and_a_busy_one_is_not(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(DEADLOCKS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(worker_group, "CHECKUP_TICKS", 1)
    with staged(SPINNER) as (model, _):
        for turns, state in [(101, "it has slept in Condition.wait"), (102, "its Python has not answered")]:
            assert_right(model.run(spin(2)), spin(2), SPINNER)
            with monkeypatch.context() as impatient:
                impatient.setattr(worker_group, "STALL_SECONDS", 1.5)
                with pytest.raises(stolon.Timeout):
                    model.run(spin(2**60), timeout=2)
                with pytest.raises(stolon.WorkerError, match=rf"stage \d is deadlocked: {state}"):
                    model.run(spin(turns))


def test_waiting_for_another_process_to_compile_is_no_deadlock(tmp_path):
    progress, held = Progress(), threading.Lock()

    def work():
        with progress, held, exclusively(Folder(tmp_path), "model"):
            pass

    with ThreadPoolExecutor(1) as threads, exclusively(Folder(tmp_path), "model"):
        with held:
            threads.submit(work)
            wait_until(progress.stuck_at)
        for _ in range(5):
            time.sleep(0.05)
            assert progress.stuck_at() is None


def test_a_restart_refuses_a_model_that_was_overwritten(tmp_path, monkeypatch):
    monkeypatch.setattr(job, "PIECE_BYTES", 10_000)
    path, weights = tmp_path / "model.onnx", tmp_path / "weights"
    onnx.save(
        onnx.ModelProto.FromString(LAYERS.SerializeToString()),
        path,
        save_as_external_data=True,
        location="weights",
    )
    with staged(path) as (model, pids):
        assert_right(model.run(feeds_of(3)), feeds_of(3))
        with weights.open("r+b") as file:
            file.write(b"other")
        os.kill(victim := pids()[0], signal.SIGKILL)
        wait_until(lambda: not is_alive(victim))
        with pytest.raises(stolon.ModelError, match="was overwritten"):
            model.run(feeds_of(3))


def test_a_refusal_names_a_limit_that_all_stages_can_keep():
    feeds = feeds_of(600)
    with staged(LAYERS, memory_limit="300KiB") as (model, _):
        with pytest.raises(stolon.MemoryLimitError) as refusal:
            model.run(feeds)
        assert_right(model.run(feeds_of(2)), feeds_of(2))
    with staged(LAYERS, memory_limit=refusal.value.needed_bytes) as (model, _):
        for results in model.map([feeds] * 4):
            assert_right(results, feeds)


def test_each_stage_has_its_own_device_and_placements(gpu):
    with staged(LAYERS, device=[gpu, "cpu"], placement={"f": gpu}) as (model, _):
        assert_right(model.run(feeds_of(6)), feeds_of(6))
        assert [entry.split(",")[0] for entry in model.summary().stages] == [f"{gpu}:0", "cpu"]


def test_warnings_reach_the_caller_and_dropping_the_model_ends_its_workers(temporary):
    needy = needing_the_fallback("g (float[n, 2] x) => (float[n, 2] y) { a = Relu(x) y, m = STEP(a, a, a) }")
    before = workers_of(os.getpid())
    with pytest.warns(UserWarning, match="reference evaluator") as caught:
        model = stolon.load(needy, stages=2, threads=1)
    assert [warning.filename for warning in caught] == [__file__]
    assert list(temporary.iterdir())
    del model
    gc.collect()
    wait_until(lambda: workers_of(os.getpid()) == before and not list(temporary.iterdir()))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"stages": 0}, stolon.InputError, "stages must be a whole number"),
        ({"stages": 2, "transport": "pigeon"}, stolon.InputError, "transport must be"),
        ({"stages": 2, "device": ["cpu"]}, stolon.InputError, "one for each stage"),
        ({"stages": 2, "precision": "half"}, stolon.InputError, "precision must be"),
        ({"stages": 2, "device": ["cpu", "tpu"]}, stolon.DeviceError, "there is no device 'tpu'"),
        ({"stages": 2, "placement": {"nothing*": "cpu"}}, stolon.InputError, "matches no node"),
    ],
)
def test_a_failed_load_says_why_and_leaves_nothing(options, error, message, temporary):
    before = workers_of(os.getpid())
    with pytest.raises(error, match=message):
        stolon.load(LAYERS, **options)
    assert (workers_of(os.getpid()), list(temporary.iterdir())) == (before, [])


def test_an_initializer_cannot_be_fed():
    model = onnx.ModelProto.FromString(LAYERS.SerializeToString())
    model.graph.input.append(onnx.helper.make_tensor_value_info("w0", onnx.TensorProto.FLOAT, [WIDTH, WIDTH]))
    with staged(model) as (loaded, _):
        with pytest.raises(stolon.InputError, match="'w0' is an initializer"):
            loaded.run(feeds_of(2) | {"w0": WEIGHTS["w1"]})
        assert_right(loaded.run(feeds_of(2)), feeds_of(2))


def test_what_needs_one_process_refuses_stages(three):
    with pytest.raises(stolon.InputError, match="other processes"):
        three.bind(weights=bytearray(64))
    with stolon.Runtime() as runtime, pytest.raises(stolon.InputError, match=r"stolon\.load"):
        runtime.load(LAYERS, stages=2)
    with pytest.raises(stolon.InputError, match="distributed=True"):
        stolon.Trainer(LAYERS, stages=2)


SCRIPT = """
import os, sys, time, stolon
os.chdir("decoy")
model = stolon.load("../model.onnx", stages=2, threads=1)
if sys.argv[1] == "fork" and os.fork() == 0:
    sys.stdin.read()
    os._exit(0)
print(model.summary().kernels, flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("ending", ["exit", "fork"])
def test_a_script_with_no_guard_leaves_nothing_however_it_ends(ending, tmp_path, temporary):
    onnx.save(LAYERS, tmp_path / "model.onnx")
    (tmp_path / "decoy").mkdir()
    (tmp_path / "decoy" / "stolon.py").write_text("raise ImportError")
    (tmp_path / "script.py").write_text(SCRIPT)
    command, pipe = [sys.executable, "-W", "ignore", "script.py", ending], subprocess.PIPE
    with subprocess.Popen(command, cwd=tmp_path, stdin=pipe, stdout=pipe) as owner:
        assert int(owner.stdout.readline()) > 0
        workers = workers_of(owner.pid)
        assert len(workers) == 2
        assert all(os.getpgid(pid) != os.getpgid(owner.pid) for pid in workers)
        for pid in workers:
            os.kill(pid, signal.SIGSTOP)
        if ending == "exit":
            owner.stdin.close()
        else:  # its child lives on, with copies of all its descriptors
            owner.kill()
        wait_until(lambda: not any(map(is_alive, workers)) and not list(temporary.iterdir()))
    assert owner.returncode == (0 if ending == "exit" else -signal.SIGKILL)


def test_the_command_line_takes_stages(tmp_path):
    feeds, paths = feeds_of(3), [str(tmp_path / name) for name in ("model.onnx", "in.npz", "out.npz")]
    onnx.save(LAYERS, paths[0])
    np.savez(paths[1], **feeds)
    flags = ["--inputs", paths[1], "-o", paths[2], "--stages", "2", "--device", "cpu,cpu"]
    assert CliRunner().invoke(app, ["run", paths[0], *flags]).exit_code == 0
    with np.load(paths[2]) as results:
        assert_right(dict(results), feeds)

import gc
import subprocess
import sys
import threading
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

import stolon
from benchmarks.stress import soak
from benchmarks.stress.mixed_runs import Stress
from benchmarks.stress.soak_generation import GenerationWork
from benchmarks.stress.soak_work import Work
from stolon.core import dims
from stolon.core.memo import Memo
from stolon.system import files
from tests.helpers.runtime import HANG, Ledger
from tests.helpers.systems import on_linux, press_ctrl_c
from tests.stress import interruptions
from tests.stress.benches import BENCHES, LanguageBench, TuningBench


@pytest.fixture
def _no_collector():
    """So that memory which only a reference cycle holds is always noticed."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("_no_collector")
def test_mixed_runs_from_four_threads_are_right_and_leave_nothing_behind():
    with stolon.Runtime(threads=2, allocator=(ledger := Ledger())) as runtime:
        stress = Stress(runtime)
        before = runtime.memory_stats().used
        assert stress.run(2000, threads=4, seed=0) == {"right": 2000}
        assert runtime.memory_stats().used == before
    assert not ledger.lent


def test_eight_processes_share_a_cold_cache_though_some_are_killed():
    command = [sys.executable, "-m", "benchmarks", "cache_race", "--rounds", "4"]
    race = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert race.returncode == 0, race.stdout + race.stderr


def test_a_full_memo_stays_full():
    memo = Memo(3)
    for key in range(5):
        assert memo.get(key, lambda key=key: -key) == -key
    assert [memo.find(key) for key in range(5)] == [None, None, -2, -3, -4]


@pytest.fixture
def _small_caches(monkeypatch, tmp_path):
    """So that a few rounds fill them."""
    monkeypatch.setenv("STOLON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Memo, "__init__", lambda memo, _, init=Memo.__init__: init(memo, 1))
    monkeypatch.setattr("stolon.runtime.executor.variants.MOST_VARIANTS", 8)


def sample_without_remembered_sizes():
    for function in vars(dims).values():
        if hasattr(function, "cache_clear"):
            function.cache_clear()
    return soak.sample()


@pytest.mark.usefixtures("_small_caches")
@pytest.mark.parametrize("kind", [Work, pytest.param(GenerationWork, marks=pytest.mark.slow)])
def test_ever_new_shapes_models_and_variants_leave_nothing_behind(kind):
    with closing(kind([soak.SETTINGS["plain"], soak.SETTINGS["limited"]], seed=0)) as work:
        samples = []
        for _ in range(2):
            for _ in range(12):
                work.do_a_round()
            samples.append(sample_without_remembered_sizes())
    growth = {name: samples[1][name] - early for name, early in samples[0].items()}
    assert growth["file descriptors"] <= 0
    assert growth["threads"] <= 4  # helpers start when they are first needed
    assert growth["thousands of Python's blocks"] < 2


QUICK = ["language", "lora"]
OTHERS = [x for x in BENCHES if x not in QUICK]


@on_linux
@pytest.mark.parametrize(
    "settings", [QUICK, pytest.param(OTHERS, marks=pytest.mark.slow)], ids=["quick", "others"]
)
def test_ctrl_c_breaks_no_language_model_trainer_or_session(settings):
    command = [sys.executable, interruptions.__file__, "--count", "8", *settings]
    lines = subprocess.check_output(command, text=True).splitlines()
    assert sum(int(line.split()[2]) for line in lines) > len(lines)  # or the presses have missed


@on_linux
def test_ctrl_c_as_a_stream_starts_or_is_dropped_cancels_its_request(monkeypatch):
    def start_and_drop():
        lm.stream("abc")

    monkeypatch.setattr(sys, "unraisablehook", lambda _: None)  # Ctrl-C in a finaliser
    monkeypatch.setattr("signal.signal", lambda *_: None)  # `interrupt` would take over SIGALRM
    with ExitStack() as stack:
        lm, is_held, may_go_on = LanguageBench(stack).lm, threading.Event(), threading.Event()
        stack.callback(may_go_on.set)
        lm.submit("abc", max_new_tokens=1, on_text=lambda _: is_held.set() or may_go_on.wait(HANG))
        assert is_held.wait(HANG)
        for point in range(interruptions.interrupt(start_and_drop)[1]):
            interruption, _ = interruptions.interrupt(start_and_drop, point)
            assert all(x.future.cancelled() for x in lm._batch._requests[1:]), (point, interruption)


@on_linux
def test_ctrl_c_does_not_part_an_exported_model_from_its_tokenizer(monkeypatch):
    def replace_and_press(*paths, replace=files.native.replace):
        replace(*paths)
        press_ctrl_c()

    with ExitStack() as stack:
        bench = TuningBench(stack)
        monkeypatch.setattr(files.native, "replace", replace_and_press)
        with pytest.raises(KeyboardInterrupt):
            bench.export()
        assert (bench.tuned / "model.onnx").exists()
        bench.after_export()

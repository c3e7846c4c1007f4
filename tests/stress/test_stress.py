import gc
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

import stolon
from benchmarks.stress import soak
from benchmarks.stress.mixed_runs import Stress
from benchmarks.stress.soak_work import Work
from stolon.core import dims
from stolon.core.memo import Memo
from tests.helpers.runtime import Ledger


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
def test_ever_new_shapes_models_and_variants_leave_nothing_behind():
    with closing(Work([soak.SETTINGS["plain"], soak.SETTINGS["limited"]], seed=0)) as work:
        samples = []
        for _ in range(2):
            for _ in range(12):
                work.do_a_round()
            samples.append(sample_without_remembered_sizes())
    growth = {name: samples[1][name] - early for name, early in samples[0].items()}
    assert growth["file descriptors"] <= 0
    assert growth["threads"] <= 4  # helpers start when they are first needed
    assert growth["thousands of Python's blocks"] < 2

"""Whoever else compiles a model must not hang a forked child, nor a run that has a timeout."""

import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
from llvmlite.binding import ffi

import stolon
from stolon.cache import Cache
from stolon.loading.onnx_compiler import OnnxCompiler
from stolon.system.file_access import close_locked, open_locked
from tests.helpers.models import assert_close, parse
from tests.helpers.runtime import DENSE, HANG, STEP, dense, eventually, rows
from tests.helpers.systems import forks

SUM = parse("g (float[N] a, float[M] b) => (float[?] y) { y = Add(a, b) }")
BROADCAST = {"a": np.float32([1, 2]), "b": np.float32([5])}  # which needs another variant


@pytest.fixture(autouse=True)
def cold_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STOLON_CACHE_DIR", str(tmp_path))


@pytest.fixture
def threads():
    with ThreadPoolExecutor(3) as threads:
        yield threads


def works_in_a_child(check):
    def check_and_exit():
        check()
        os._exit(0)  # Python's own exit fails in the child of an executor's thread

    child = multiprocessing.get_context("fork").Process(target=check_and_exit)
    child.start()
    child.join(HANG)
    child.kill()
    return child.exitcode == 0


def load_and_run():
    assert_close(stolon.load(DENSE).run(rows(3)).values(), [dense(rows(3))])


@contextmanager
def compiled_elsewhere(monkeypatch):
    """Holds each lock that is asked for through a file of its own, as another process would."""
    compiling, asked = Cache.compiling, []

    def take_it_first(cache, family, *stop):
        if family not in asked:
            held.callback(close_locked, open_locked(cache._files.file(family, "lock"), "a", wait=True))
            asked.append(family)
        return compiling(cache, family, *stop)

    with ExitStack() as held, monkeypatch.context() as patch:
        patch.setattr(Cache, "compiling", take_it_first)
        yield asked


@pytest.mark.parametrize("during", ["a load", "a run"])
@forks
def test_a_child_that_is_forked_while_a_thread_compiles_can_compile(threads, monkeypatch, during):
    def compile_slowly(*arguments):
        monkeypatch.setattr(OnnxCompiler, "compile", compile_quickly)
        with ffi.lib._lock:  # as in any call to LLVM
            started.set()
            threading.Event().wait(0.2)
        return compile_quickly(*arguments)

    def check():
        load_and_run()
        assert model.run(BROADCAST)["y"].tolist() == [6, 7]

    model, started, compile_quickly = stolon.load(SUM), threading.Event(), OnnxCompiler.compile
    monkeypatch.setattr(OnnxCompiler, "compile", compile_slowly)
    work = threads.submit(load_and_run) if during == "a load" else threads.submit(model.run, BROADCAST)
    assert started.wait(HANG)
    assert works_in_a_child(check)
    work.result(HANG)


@forks
def test_steady_loads_neither_starve_forks_nor_hang_their_children(threads):
    def load_for_ever():
        while not done.is_set():
            stolon.load(STEP).run({"x": [1.0]})

    done = threading.Event()
    load_and_run()
    loads = [threads.submit(load_for_ever) for _ in range(2)]
    try:
        assert all(works_in_a_child(load_and_run) for _ in range(8))
    finally:
        done.set()
    assert [load.exception(HANG) for load in loads] == [None, None]


@forks
def test_a_fork_does_not_wait_for_another_process(threads, monkeypatch):
    model = stolon.load(SUM)
    with compiled_elsewhere(monkeypatch) as asked:
        run = threads.submit(model.run, BROADCAST)
        eventually(lambda: asked)
        assert threads.submit(works_in_a_child, lambda: model.run({"a": [1.0], "b": [2.0]})).result(HANG)
    assert run.result(HANG)["y"].tolist() == [6, 7]


FORK_DURING_A_DOWNLOAD = """
import contextlib, os, sys, threading, time, stolon
from stolon.system import forks
with contextlib.suppress(stolon.ModelError):
    stolon.load("hf://no/such/model.onnx")
import filelock

def download():
    with forks.excluded():
        started.set()
        while not forks._FORKING:
            time.sleep(0.01)
        with filelock.FileLock(sys.argv[1]):
            pass

started = threading.Event()
threading.Thread(target=download).start()
started.wait()
os.fork() or os._exit(0)
"""


@forks
def test_a_fork_lets_a_compile_take_the_locks_of_a_download(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    subprocess.run(
        [sys.executable, "-c", FORK_DURING_A_DOWNLOAD, tmp_path / "lock"], check=True, timeout=HANG
    )


@pytest.mark.parametrize("limit", [None, "4MiB"])
@pytest.mark.parametrize("is_second", [False, True], ids=["first", "behind a thread"])
@pytest.mark.parametrize("call", ["run", "submit"])
def test_a_timeout_ends_the_wait_for_another_process(threads, monkeypatch, call, is_second, limit):
    def run():
        result = getattr(model, call)(BROADCAST, timeout=0.05)
        return result if call == "run" else result.result()

    model = stolon.load(SUM, memory_limit=limit)
    with compiled_elsewhere(monkeypatch) as asked:
        if is_second:
            threads.submit(model.run, BROADCAST)
            eventually(lambda: asked)
        assert isinstance(threads.submit(run).exception(HANG), stolon.Timeout)
    assert model.run(BROADCAST)["y"].tolist() == [6, 7]

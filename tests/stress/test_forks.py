"""A fork in the middle of any call leaves a child that works or is refused at once, and a sound parent."""

import atexit
import faulthandler
import itertools
import os
import random
import re
import signal
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import pytest

import stolon
from stolon.generate import grammar
from stolon.system import files
from tests.helpers.language_models import greedy_tokens, tiny_folder
from tests.helpers.manual import ROOT
from tests.helpers.runtime import DENSE, HANG, dense, held, in_a_new_process, rows
from tests.helpers.systems import forks, on_linux, starts_threads_after_a_fork
from tests.stress.benches import BENCHES

pytestmark = [on_linux, starts_threads_after_a_fork]

PAUSE_SECONDS = 0.03  # the longest that a call waits for the fork, which may be waiting for the call
# A trainer is for one thread at a time, and to use a copy that was made during a step would break that rule.
ONLY_BETWEEN = ("step", "fit")
QUICK = ["language"]
OTHERS = [x for x in BENCHES if x not in QUICK]


def fork(work, patience=HANG):
    """Returns the child, which prints its traceback if it fails or hangs."""
    if child := os.fork():
        return child
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        faulthandler.register(signal.SIGALRM, sys.__stderr__, chain=True)
        signal.alarm(patience)
        work()
        os._exit(0)
    except BaseException:
        traceback.print_exc(file=sys.__stderr__)
    finally:
        os._exit(1)


def succeeds(child):
    return os.waitpid(child, 0)[1] == 0


def counting(call, point=None, at_point=None):
    """Returns the number of points that the call passed: the starts and ends of functions."""
    points = itertools.count()
    sys.setprofile(lambda *_: next(points) == point and at_point())
    try:
        call()
    finally:
        sys.setprofile(None)
    return next(points)


@contextmanager
def paused(call, point, elsewhere):
    """The call waits at that point on another thread, or has ended. It must then end well."""
    reached, forked = threading.Event(), threading.Event()
    ended = elsewhere.submit(counting, call, point, lambda: reached.set() or forked.wait(PAUSE_SECONDS))
    ended.add_done_callback(lambda _: reached.set())
    assert reached.wait(HANG)
    yield forked
    ended.result(HANG)


def fork_in_each_call(settings, count):
    for setting in settings:
        make, names = BENCHES[setting]
        with ExitStack() as stack, ThreadPoolExecutor(1) as elsewhere:
            bench = make(stack)
            for name in names.split():
                if not (has_stages(bench) and name in ("load", "close")):  # which take seconds
                    _fork_in(bench, name, stack, elsewhere, count, random.Random(f"{setting} {name}"))


def has_stages(bench):
    return "stages" in getattr(bench, "options", ())


def _fork_in(bench, name, stack, elsewhere, count, chance):
    call, prepare = getattr(bench, name), getattr(bench, f"before_{name}", lambda: None)

    def in_child():
        if has_stages(bench):
            with pytest.raises(stolon.StolonError, match="load it again"):
                call()
        else:
            bench.check()
            if name != "export":  # whose path is the parent's
                prepare()
                call()
                bench.check()
        stack.close()
        atexit._run_exitfuncs()

    for _ in range(2):  # the first may compile
        prepare()
        points = counting(call)
        bench.check()
    for point in chance.sample(range(points), min(count, points)):
        prepare()
        with paused(call, None if name in ONLY_BETWEEN else point, elsewhere) as forked:
            is_sound = succeeds(fork(in_child))
            forked.set()
        assert is_sound, f"the child that was forked in {type(bench).__name__}.{name}, at point {point}"
        bench.check()


@forks
@pytest.mark.parametrize(
    "settings", [QUICK, pytest.param(OTHERS, marks=pytest.mark.slow)], ids=["quick", "others"]
)
def test_a_fork_in_any_call_harms_neither_process(settings):
    """Set STOLON_FORKS to try more points of each call."""
    in_a_new_process(fork_in_each_call, settings, int(os.getenv("STOLON_FORKS", "2")))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_folder(tmp_path_factory.mktemp("tiny"))


@forks
def test_a_child_is_refused_the_requests_that_were_in_flight(folder):
    def in_child():
        for wait in (future.result, future.exception, lambda: list(pieces)):
            with pytest.raises(stolon.DeviceError, match="forked"):
                wait()
        assert done.result().tokens == lm.generate("abc", max_new_tokens=3).tokens == greedy_tokens("abc", 3)

    with stolon.LanguageModel(folder, threads=1) as lm:
        (done := lm.submit("abc", max_new_tokens=3)).result()
        forked = threading.Event()
        future = lm.submit("abc", max_new_tokens=3, on_text=lambda _: forked.wait(HANG))
        with closing(lm.stream("abd", max_new_tokens=3)) as pieces:
            child = fork(in_child, patience=10)
            forked.set()
            assert list("".join(pieces).encode()) == greedy_tokens("abd", 3)
        assert future.result().tokens == greedy_tokens("abc", 3)
    assert succeeds(child)


@forks
def test_a_child_is_refused_the_runs_that_were_pending():
    def in_child():
        with pytest.raises(stolon.DeviceError, match="forked"):
            future.result()

    with stolon.load(DENSE, threads=1) as model:
        with held(stolon.device().default_stream):
            future = model.submit(rows(2))
            child = fork(in_child, patience=10)
        assert future.result()["y"] == pytest.approx(dense(rows(2)), abs=1e-5)
    assert succeeds(child)


@forks
def test_a_child_that_is_forked_during_the_first_schema_can_follow_one(folder, monkeypatch):
    """Python 3.11's `cached_property` holds a lock while it computes, which the child would find held."""
    parent, reached, forked, build = os.getpid(), threading.Event(), threading.Event(), grammar.token_trie

    def slowly(tokenizer):
        reached.set()
        assert os.getpid() != parent or forked.wait(HANG)
        return build(tokenizer)

    def ask():
        assert lm.generate("Sure?", json_schema={"const": 42}).text == "42"

    monkeypatch.setattr(grammar, "token_trie", slowly)
    with stolon.LanguageModel(folder, threads=1) as lm, ThreadPoolExecutor(1) as elsewhere:
        asked = elsewhere.submit(ask)
        assert reached.wait(HANG)
        child = fork(ask, patience=10)
        forked.set()
        asked.result()
    assert succeeds(child)


def test_no_module_takes_the_cached_property_that_locks():
    pattern = re.compile(r"from functools import .*cached_property|functools\.cached_property")
    assert [x.name for x in (ROOT / "src").rglob("*.py") if pattern.search(x.read_text())] == ["memo.py"]


def write_while_a_child_exits(path):
    """As exports and checkpoints are written."""
    with files.replacing(path) as temporary:
        temporary.write_text("whole")
        assert succeeds(fork(atexit._run_exitfuncs))


@forks
def test_a_child_that_exits_leaves_the_file_that_its_parent_is_writing(tmp_path):
    in_a_new_process(write_while_a_child_exits, tmp_path / "file")
    assert {x.name: x.read_text() for x in tmp_path.iterdir()} == {"file": "whole"}

import importlib
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from stolon.system import interrupts
from tests.helpers.systems import forks


@pytest.fixture(autouse=True)
def usual_handler():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def press():
    signal.raise_signal(signal.SIGINT)


def steps_until_interrupted(work):
    steps = []
    with pytest.raises(KeyboardInterrupt):
        work(steps.append)
    return steps


def test_ctrl_c_comes_at_the_end_of_the_outermost_section():
    @interrupts.deferred()
    def work(note):
        with interrupts.deferred():
            press()
            press()
            note("inner")
        note("outer")

    assert steps_until_interrupted(work) == steps_until_interrupted(work) == ["inner", "outer"]


def test_ctrl_c_is_not_lost_when_the_section_fails():
    @interrupts.deferred()
    def work(note):
        press()
        raise ValueError

    assert steps_until_interrupted(work) == []


def test_a_section_may_stop_where_it_says_and_still_tidies_up():
    @interrupts.deferred()
    def work(note):
        interrupts.deliver()
        press()
        note("before")
        try:
            interrupts.deliver()
            note("after")
        finally:
            press()
            note("tidied")

    assert steps_until_interrupted(work) == ["before", "tidied"]


def test_allowed_work_is_interrupted_at_once_but_for_its_own_sections():
    @interrupts.deferred()
    def work(note):
        with pytest.raises(KeyboardInterrupt), interrupts.allowed():
            press()
        try:
            with interrupts.allowed():
                with interrupts.deferred():
                    press()
                    note("whole")
                note("after")
        finally:
            press()
            note("tidied")

    assert steps_until_interrupted(work) == ["whole", "tidied"]


def test_a_section_stays_whole_whatever_it_calls():
    @interrupts.deferred()
    def stoppable():
        press()
        interrupts.deliver()
        with interrupts.allowed():
            press()

    @interrupts.deferred()
    def work(note):
        stoppable()
        note("whole")

    assert steps_until_interrupted(work) == ["whole"]


def test_an_import_in_allowed_work_is_finished_first(tmp_path, monkeypatch):
    (tmp_path / "slow_to_import.py").write_text("import signal; signal.raise_signal(signal.SIGINT); end = 1")
    monkeypatch.syspath_prepend(tmp_path)

    def work(note):
        with interrupts.deferred(), interrupts.allowed():
            note(importlib.import_module("slow_to_import").end)

    assert steps_until_interrupted(work) == [1]


def test_the_programs_own_handler_is_called_and_kept():
    heard = []
    signal.signal(signal.SIGINT, handler := lambda number, frame: heard.append(number))
    with interrupts.deferred():
        press()
        assert not heard
    assert heard == [signal.SIGINT]
    assert signal.signal(signal.SIGINT, signal.default_int_handler) is handler


def test_other_threads_neither_defer_nor_take_the_main_threads_ctrl_c():
    def elsewhere():
        with interrupts.deferred(), interrupts.allowed():
            interrupts.deliver()

    @interrupts.deferred()
    def work(note):
        press()
        note(thread.submit(elsewhere).exception())

    with ThreadPoolExecutor(1) as thread:
        thread.submit(elsewhere).result()
        assert steps_until_interrupted(work) == [None]


@forks
def test_a_child_of_another_thread_can_be_interrupted():
    def fork():
        if not (child := os.fork()):
            os._exit(signal.getsignal(signal.SIGINT) is not signal.default_int_handler)
        statuses.append(os.waitpid(child, 0)[1])

    statuses = []
    with interrupts.deferred():
        (thread := threading.Thread(target=fork)).start()
        thread.join()
    assert statuses == [0]


@pytest.mark.sweep
@pytest.mark.skipif(sys.platform != "linux", reason="counts files and workers in /proc")
@pytest.mark.parametrize("settings", ["plain limited bound", "loading limited-loading", "stages", "opencl"])
def test_no_call_is_broken_by_ctrl_c(request, settings):
    if settings == "opencl":
        request.getfixturevalue("opencl")
    script, count = (
        Path(__file__).parents[1] / "stress/interruptions.py",
        "40" if "bound" in settings else "16",
    )
    command = [sys.executable, script, "--count", count, *settings.split()]
    lines = subprocess.check_output(command, text=True).splitlines()
    assert sum(int(line.split()[2]) for line in lines) > len(lines)  # or the presses have missed

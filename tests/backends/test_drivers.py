"""What every `Driver` promises."""

import gc
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing

import numpy as np
import pytest

from stolon import DeviceError
from stolon.backends.discovery import drivers
from stolon.backends.gpu.driver import DeviceAddress
from tests.backends.rig import OPENCL, Rig, first_driver
from tests.helpers.systems import forks


@pytest.fixture(scope="module", params=["opencl", "cuda"])
def rig(request):
    with closing(Rig(request.param)) as rig:
        yield rig


def test_a_device_has_a_name_and_a_description(rig):
    assert rig.driver.name == f"{rig.driver.target.dialect}:0"
    assert "GiB" in rig.driver.description


def test_addresses_add_up_in_copies_and_fills(rig):
    x, y = rig.put(np.arange(1, 7)), rig.put(np.full(6, -1))
    rig.queue.copy(y + 8, x + 24, 24)
    rig.queue.zero(y + 16, 8)
    assert rig.get(y, 6) == [-1, 4, 0, 6, -1, -1]
    assert rig.get(x + 32, 2) == [5, 6]


def test_a_kernel_gets_pointers_and_64_bit_integers(rig):
    x, y = rig.put(np.arange(8)), rig.put(np.zeros(8, np.int64))
    rig.add(y + 8, x + 16, -(2**40), groups=6)
    assert rig.get(y, 8) == [0, *range(2 - 2**40, 8 - 2**40), 0]
    rig.add(y, x, 1, groups=2, threads=4)
    assert rig.get(y, 8) == list(range(1, 9))


def test_empty_work_does_nothing(rig):
    empty, x = rig.put(np.arange(0)), rig.put(np.array([7]))
    rig.queue.copy(x, empty, 0)
    rig.queue.zero(x, 0)
    rig.add(x, x, 1, groups=0)
    assert empty != 0
    assert (rig.get(empty, 0), rig.get(x, 1)) == ([], [7])


def test_a_mark_passes_without_being_waited_for(rig):
    x, host = rig.put(np.array([1])), rig.driver.pinned(8)
    began = time.perf_counter_ns()
    start = rig.queue.mark()
    rig.add(x, x, 1)
    rig.queue.download(host, x)
    end = rig.queue.mark()
    while not rig.has_passed(end):
        assert time.perf_counter_ns() - began < 60e9
        time.sleep(0.001)
    assert host.view(np.int64)[0] == 2
    assert rig.has_passed(start)
    assert 0 < end.nanoseconds_since(start) < time.perf_counter_ns() - began


def test_each_replay_does_its_own_work_once(rig):
    x = rig.put(np.array([0]))
    for amount in [1, 100, 1, 1, 100, 1, 100]:
        rig.queue.replay((x, amount), rig.module, lambda amount=amount: rig.add(x, x, amount))
    assert rig.get(x, 1) == [304]


def test_threads_share_a_kernel(rig):
    x = rig.put(np.zeros(4, np.int64))

    def count(index):
        queue, counter = rig.driver.queue(index - 2), DeviceAddress(x + 8 * index)
        for _ in range(200):
            queue.launch(rig.module, "add", 1, 1, [counter, counter, index + 1])
        queue.mark().synchronize()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(count, range(4)))
    assert rig.get(x, 4) == [200, 400, 600, 800]


def test_a_view_keeps_pinned_memory(rig):
    view = rig.driver.pinned(1 << 20)[-8:]
    gc.collect()
    rig.queue.download(view, rig.put(np.array([5])))
    rig.queue.mark().synchronize()
    assert view.view(np.int64)[0] == 5


def test_no_room_is_a_memory_error(rig):
    with pytest.raises(MemoryError, match="no room for 1,125,899,906,842,624 bytes"):
        rig.driver.allocate(2**50, 64)
    assert rig.get(rig.put(np.array([3])), 1) == [3]


def test_bad_code_and_bad_launches_are_device_errors(rig):
    with pytest.raises(DeviceError, match=r"undeclared_name|cuModuleLoadData"):
        rig.driver.load(b"kernel void f() { undeclared_name; }")
    with pytest.raises(DeviceError, match=r"INVALID_KERNEL_NAME|NOT_FOUND"):
        rig.queue.launch(rig.module, "absent", 1, 1, [])
    x = rig.put(np.array([0]))
    with pytest.raises(DeviceError, match="INVALID"):
        rig.add(x, x, 1, threads=1 << 20)


@forks
def test_a_forked_child_is_refused(rig):
    mark = rig.queue.mark()
    if not (child := os.fork()):
        status = 1
        try:
            signal.alarm(20)
            for use in (mark.synchronize, rig.queue.mark, lambda: rig.driver.allocate(8, 8)):
                with pytest.raises(DeviceError, match="spawn"):
                    use()
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(("kind", "package"), [("opencl", "pyopencl"), ("cuda", "cuda.bindings")])
def test_a_missing_package_names_the_extra(monkeypatch, kind, package):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, f"stolon.backends.{kind}.devices", raising=False)
    with pytest.raises(DeviceError, match=rf"stolon\[{kind}\]"):
        drivers(kind)


@pytest.mark.filterwarnings("error")
def test_opencl_builds_in_silence(capfd):
    first_driver("opencl").load(OPENCL + f"\nconstant long uncached = {time.time_ns()};".encode())
    assert capfd.readouterr() == ("", "")


def test_opencl_addresses_are_reused_and_may_point_before_their_buffer():
    driver = first_driver("opencl")
    driver.free(address := driver.allocate(8, 8))
    assert driver.allocate(8, 8) == address
    buffer, _ = driver._buffers.locate(address)
    assert driver._buffers.locate(address - 8) == (buffer, -8)
    driver.free(address)


def test_opencl_names_an_unwritable_cache(monkeypatch):
    def refuse(*_):
        raise PermissionError("read-only")

    with closing(Rig("opencl")) as rig:
        monkeypatch.setattr("pyopencl.Kernel", refuse)
        x = rig.put(np.array([0]))
        with pytest.raises(DeviceError, match=r"read-only.*PYOPENCL_NO_CACHE"):
            rig.add(x, x, 1)


def test_opencl_refuses_too_few_arguments_and_freed_memory():
    with closing(Rig("opencl")) as rig:
        x = rig.driver.allocate(8, 8)
        with pytest.raises(DeviceError, match="5 parameters, and got 2"):
            rig.queue.launch(rig.module, "add", 1, 1, [DeviceAddress(x)])
        rig.driver.free(x)
        with pytest.raises(DeviceError, match="not an address"):
            rig.add(x, x, 1)


def test_opencl_queues_take_turns_on_a_buffer():
    cl = pytest.importorskip("pyopencl")
    with closing(Rig("opencl")) as rig:
        shared, own, other = rig.put(np.array([0, 0])), rig.put(np.array([0])), rig.driver.queue(0)
        gate = cl.UserEvent(rig.queue._queue.context)
        try:
            cl.enqueue_barrier(rig.queue._queue, wait_for=[gate])
            rig.add(shared, shared, 1)
            rig.driver._buffers._last_users.pop(own >> 40)
            other.zero(own, 8)
            other.mark().synchronize()  # which is held up by nothing
            other.copy(shared + 8, shared, 8)
            copied = other.mark()
            time.sleep(0.1)
            assert not rig.has_passed(copied)
        finally:
            gate.set_status(cl.command_execution_status.COMPLETE)
        assert rig.get(shared, 2) == [1, 1]


def test_opencl_waits_for_a_new_buffer_to_migrate():
    cl, driver = pytest.importorskip("pyopencl"), first_driver("opencl")
    gate = cl.UserEvent(driver._open().context)
    cl.enqueue_barrier(driver._open(), wait_for=[gate])
    with ThreadPoolExecutor() as threads:
        allocating = threads.submit(driver.allocate, 64, 64)
        was_held_up = not wait([allocating], 0.1).done
        gate.set_status(cl.command_execution_status.COMPLETE)
    driver.free(allocating.result())
    assert was_held_up

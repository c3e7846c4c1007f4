"""What only the stand-in can see of the CUDA driver. `test_stand_in.py` runs these."""

import ctypes
import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from stolon import DeviceError
from stolon.backends.cuda.devices import TOOLKIT, find_devices
from stolon.backends.cuda.queues import MOST_RECORDINGS
from stolon.backends.gpu.abi import BLAS_MATMUL, BlasMatmul
from tests.backends.rig import Rig, code_for

KINDS = ["dead", "device", "host", "stream", "event", "module", "graph", "exec", "blas"]
library = ctypes.CDLL("libcuda.so.1")


def variable(name):
    return ctypes.c_int.in_dll(library, name)


def live():
    gc.collect()
    return dict(zip(KINDS, (ctypes.c_int * len(KINDS)).in_dll(library, "live"), strict=True))


@pytest.fixture(params=["cuda"])
def rig(request):
    with closing(Rig(request.param)) as rig:
        yield rig
    assert library.contexts_on_this_thread() == 0


def test_the_target_is_the_devices(rig):
    assert rig.driver.description == "Stand-in, 1.0 GiB (sm_86)"


@pytest.mark.skipif(TOOLKIT != 13, reason="needs the extra `cuda`")
def test_a_driver_that_is_older_than_the_toolkit_is_named(monkeypatch):
    monkeypatch.setattr(variable("driver_version"), "value", 12080)
    with pytest.raises(DeviceError, match=r"driver is for CUDA 12, and CUDA 13 is .*stolon\[cuda12\]"):
        find_devices.__wrapped__()


def test_higher_priorities_are_lower_numbers_within_the_range(rig):
    levels = [rig.driver.queue(p) and variable("last_priority").value for p in (-99, -1, 0, 1, 99)]
    assert levels == [0, -2, -3, -4, -5]


def test_a_graph_is_made_the_second_time(rig):
    x, calls = rig.put(np.array([0])), []
    variable("direct_launches").value = variable("graph_launches").value = 0
    for step in range(4):
        rig.queue.replay("key", rig.module, lambda step=step: (calls.append(step), rig.add(x, x, 1)))
    assert (calls, variable("direct_launches").value, variable("graph_launches").value) == ([0, 1], 1, 3)


def test_graphs_are_bounded_and_go_with_their_module(rig):
    x, before = rig.put(np.array([0])), live()
    for step in range(2 * (MOST_RECORDINGS + 5)):
        rig.queue.replay(step // 2, rig.module, lambda: rig.add(x, x, 1))
    assert live() == before | {"exec": before["exec"] + MOST_RECORDINGS}
    rig.module = rig.driver.load(code_for(rig.driver))
    assert live() == before


def test_kernels_on_both_sides_of_a_matmul_replay_in_order(rig):
    x, before = rig.put(np.array([0])), live()
    y = rig.put(np.float32([2, 0]))

    def enqueue():
        rig.add(x, x, 1), rig.add(x, x, 10)
        rig.queue.launch(rig.module, BLAS_MATMUL, 1, 1, BlasMatmul(y, y, y, 1, 1, 1, 0, 0, 1, 1, 1, 0, 0, 0))
        rig.add(x, x, 100)

    for _ in range(3):
        rig.queue.replay("key", rig.module, enqueue)
    assert (rig.get(x, 1), rig.get(y, 1, np.float32), live()["exec"]) == ([333], [256], before["exec"] + 2)


@pytest.mark.parametrize(("threads", "failure"), [(1 << 20, DeviceError), ("many", TypeError)])
def test_a_graph_that_cannot_be_built_leaves_nothing(rig, threads, failure):
    x, before = rig.put(np.array([7])), live()
    rig.queue.replay("key", rig.module, lambda: None)
    with pytest.raises(failure):
        rig.queue.replay("key", rig.module, lambda: rig.add(x, x, 1, threads=threads))
    assert (rig.get(x, 1), live()) == ([7], before)


@pytest.mark.parametrize(("precision", "compute_type"), [(0, 68), (1, 77), (2, 75)])
def test_everything_is_released_on_a_new_thread(precision, compute_type):
    before = live()
    with closing(Rig("cuda")) as rig:
        x = rig.put(np.ones(1, np.float32))
        product = BlasMatmul(x, x, x, 1, 1, 1, 0, 0, 1, 1, 1, 0, 0, precision)
        rig.queue.launch(rig.module, BLAS_MATMUL, 1, 1, product)
        garbage = [rig, rig.queue.mark(), rig.driver.pinned(8)]
    del rig
    with ThreadPoolExecutor() as threads:
        threads.submit(garbage.clear).result()
    assert (live(), variable("last_compute_type").value) == (before, compute_type)

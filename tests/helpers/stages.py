"""A model to cut into stages, and the processes that run them."""

import os
import time
from contextlib import contextmanager, suppress

import numpy as np
import psutil

import stolon
from tests.helpers.models import parse

WORKER = "stolon.distributed.workers.worker"
WIDTH = 128
RANDOM = np.random.default_rng(0)
WEIGHTS = {f"w{i}": RANDOM.standard_normal((WIDTH, WIDTH), np.float32) / 11 for i in range(6)}

# `a` and the input skip stages, `early` leaves from the first, and `pick` can fail it.
LAYERS = parse(
    f"""g (float[n, {WIDTH}] x, int64[k] pick) => (float[k, {WIDTH}] y, float[k, {WIDTH}] early) {{
        picked = Gather(x, pick)
        early = MatMul(picked, w0)
        a = Tanh(early)
        b = MatMul(a, w1)
        c = MatMul(b, w2)
        d = MatMul(c, w3)
        e = MatMul(d, w4)
        f = MatMul(e, w5)
        h = Gather(x, pick)
        y = Sum(f, a, h)
    }}""",
    **WEIGHTS,
)


def feeds_of(rows):
    random = np.random.default_rng(rows)
    return {"x": random.standard_normal((rows + 1, WIDTH), np.float32), "pick": np.arange(rows)[::-1].copy()}


def workers_of(parent):
    """The process of each stage that `parent` has started."""
    found = {}
    for process in psutil.process_iter(["ppid"]):
        with suppress(psutil.Error):
            if process.info["ppid"] == parent and WORKER in (words := process.cmdline()):
                found[process.pid] = int(words[words.index(WORKER) + 1].split("-")[1])
    return found


def is_alive(pid):
    with suppress(psutil.Error):
        return (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    return False


def kill(pid):
    psutil.Process(pid).kill()
    wait_until(lambda: not is_alive(pid))


def wait_until(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextmanager
def staged(model, stages=2, **options):
    """Also a function that gives the workers' processes, in the order of their stages."""
    others = workers_of(os.getpid())

    def pids():
        mine = {pid: stage for pid, stage in workers_of(os.getpid()).items() if pid not in others}
        return sorted(mine, key=mine.get)

    with stolon.load(model, stages=stages, threads=1, **options) as loaded:
        yield loaded, pids
    assert pids() == []

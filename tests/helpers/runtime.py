"""Small models and stand-ins for the tests of the runtime."""

import multiprocessing
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

import numpy as np

from tests.helpers.models import parse

HANG = 30  # seconds after which something is taken to be stuck
FOREVER = 2**62
W = np.random.default_rng(0).standard_normal((16, 16), np.float32) / 4

DENSE = parse(
    "dense (float[N,16] x) => (float[N,16] y) { h = MatMul(x, w)  r = Relu(h)  y = MatMul(r, w) }", w=W
)
STEP = parse("step (float[N] x) => (float[N] y) { y = Add(x, one) }", one=np.float32(1))
LOOKUP = parse("lookup (int64[N] i) => (float[N,16] y) { rows = Gather(w, i)  y = MatMul(rows, w) }", w=W)


def loop(name, trips, state):
    """Text for a Loop node that adds `one` to `state`, `trips` times."""
    return f"""{name} = Loop({trips}, "", {state}) <body = {name}_body (int64 {name}_i, bool {name}_c,
        float[N] {name}_s) => (bool {name}_d, float[N] {name}_t) {{
            {name}_d = Identity({name}_c)  {name}_t = Add({name}_s, one) }}>"""


COUNTER = parse(
    f"counter (float[N] x, int64 n) => (float[N] y) {{ {loop('y', 'n', 'x')} }}", one=np.float32(1)
)


def rows(count, seed=0):
    return {"x": np.random.default_rng(seed).standard_normal((count, 16), np.float32)}


def dense(feeds):
    return np.maximum(feeds["x"] @ W, 0) @ W


def count_to(n):
    return {"x": np.zeros(3, np.float32), "n": np.array(n)}


def eventually(condition):
    deadline = time.monotonic() + HANG
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def in_a_new_process(function, *arguments):
    """For a measure of a whole process, such as `tracemalloc`'s, which earlier tests would add to."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


@contextmanager
def held(stream):
    """Later work on the stream waits until the block ends."""
    gate = threading.Event()
    stream.enqueue(lambda: gate.wait(HANG))
    try:
        yield stream
    finally:
        gate.set()


def aligned_bytes(count):
    spacious = np.zeros(count + 64, np.uint8)
    return spacious[-spacious.ctypes.data % 64 :][:count]


class Ledger:
    """An allocator that knows what it has lent, and lends at most `limit` bytes."""

    def __init__(self, limit=2**40):
        self.limit, self.lent, self.allocations = limit, {}, 0

    def __len__(self):
        return len(self.lent)

    def allocate(self, nbytes, alignment):
        if nbytes + sum(buffer.nbytes for buffer in self.lent.values()) > self.limit:
            raise MemoryError
        buffer = aligned_bytes(nbytes)
        self.lent[buffer.ctypes.data] = buffer
        self.allocations += 1
        return buffer.ctypes.data

    def free(self, address):
        self.lent.pop(address)[:] = 0xFF

"""Presses Ctrl-C in the middle of every public call, and checks that nothing is broken or lost.

Most presses come at a seeded one of the points where CPython looks for signals: the start of a function, or
the end of a call into C. The others are real signals from a timer, which also land in waits and loops.
The interruption's traceback is kept during the checks, as an interactive session keeps it.
"""

import argparse
import dis
import faulthandler
import gc
import io
import itertools
import os
import random
import signal
import sys
import tempfile
import threading
import time
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, redirect_stderr
from functools import partial
from pathlib import Path

import numpy as np

import stolon
from stolon.cache import Cache
from stolon.compat import ort
from stolon.runtime.offload.budget import Use
from tests.helpers.models import assert_close, parse
from tests.helpers.runtime import DENSE, HANG, Ledger, aligned_bytes, dense, eventually, loop, rows
from tests.stress.benches import BENCHES

RESUME = dis.opmap["RESUME"]
FEEDS = rows(5)
LOOPS = parse(
    f"""loops (float[N] x, int64 n) => (float[N] y) {{
        m = Neg(x)  {loop("a", "n", "x")}  {loop("b", "n", "m")}  y = Add(a, b) }}""",
    one=np.float32(1),
)
cpu = stolon.device("cpu")
unheard = []  # presses that have not come out as a KeyboardInterrupt
faults_in_finalisers = []


def on_unraisable(raised):
    """Python drops a Ctrl-C that lands in a finaliser, but nothing else may go wrong in one."""
    if raised.exc_type is KeyboardInterrupt:
        unheard.clear()
    else:
        faults_in_finalisers.append(traceback.format_exception(raised.exc_value))


def press(frame):
    unheard.append(frame.f_code)
    signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)


def interrupt(call, point=None, seconds=0):
    """Returns the interruption, if it came out of the call, and the number of points that were passed."""
    points, is_over = itertools.count(), False

    def on_event(frame, event, _):
        starts = event == "call" and frame.f_code.co_code[frame.f_lasti] == RESUME
        if (starts or event == "c_return") and not is_over and next(points) == point:
            sys.setprofile(None)
            press(frame)

    signal.signal(signal.SIGALRM, lambda _, frame: is_over or press(frame))
    try:
        try:
            signal.setitimer(signal.ITIMER_REAL, seconds) if seconds else sys.setprofile(on_event)
            call()
        finally:
            is_over = True
    except KeyboardInterrupt as interruption:
        unheard.clear()
        return interruption, next(points)
    finally:
        sys.setprofile(None)
        signal.setitimer(signal.ITIMER_REAL, 0)
    return None, next(points)


class Bench:
    """A runtime with two models, and calls on them. `check` must pass whichever of them was cut short."""

    MAKERS = ("tensors", "profile")  # whose frames hold what they were making, until the traceback goes

    def __init__(self, stack, **options):
        self.options, self.device = options, stolon.device(options.get("device", "cpu"))
        self.runtime = stack.enter_context(stolon.Runtime(threads=2, **options))
        self.model, self.loops = self.runtime.load(DENSE), self.runtime.load(LOOPS)
        self.stream, self.sizes = self.device.stream(priority=1), itertools.count(6)
        self.fed, self.out = (stolon.tensor(FEEDS["x"], self.device) for _ in range(2))
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))

    def run(self):
        self.model.run(FEEDS)

    def run_on_new_shapes(self):
        self.model.run(rows(next(self.sizes) % 2000), timeout=HANG)

    def run_with_tensors(self):
        self.model.run({"x": self.fed}, out={"y": self.out})
        self.model.run({"x": self.fed}, on_device=True)

    def run_loops(self):
        for actor in self.loops._variants().latest._actors:
            actor.seconds = 1  # so that helpers are called
        self.loops.run({"x": np.ones(3, np.float32), "n": np.array(2)})

    def submit(self):
        first, second = self.model.submit(FEEDS, self.stream), self.model.submit(FEEDS)
        second.cancel()
        first.add_done_callback(lambda _: None)
        first.result()

    def submit_with_tensors(self):
        self.model.submit({"x": self.fed}, self.stream, out={"y": self.out})
        self.out.numpy()

    def map(self):
        list(self.model.map([FEEDS] * 3))

    def leave_a_map(self):
        results = self.model.map(itertools.repeat(FEEDS))
        try:
            next(results)
        finally:
            results.close()

    def summary(self):
        self.model.summary({"x": (next(self.sizes) % 2000, 16)})

    def tensors(self):
        stolon.tensor(FEEDS["x"], self.device)
        self.fed.to("cpu", blocking=False)
        self.fed.to(self.device)

    def streams(self):
        start, end = self.device.event(timing=True), self.device.event(timing=True)
        self.stream.record(start)
        self.device.default_stream.wait(start)
        self.device.stream().record(end)
        start.elapsed_ms(end)
        self.stream.query()
        self.device.synchronize()

    def trim(self):
        self.model.run(FEEDS)
        self.device.trim()
        self.device.reset_peak_stats()
        self.device.memory_stats()

    def profile(self):
        with stolon.profile(self.folder / "trace.json"):
            self.model.run(FEEDS)

    def load_and_unload(self):
        self.runtime.load(DENSE, name="twin").run(FEEDS)
        self.runtime.unload("twin")

    def check(self):
        assert_close(self.model.run(FEEDS, timeout=HANG).values(), [dense(FEEDS)])
        assert_close(self.model.submit({"x": self.fed}, self.stream).result(HANG).values(), [dense(FEEDS)])
        assert self.loops.run({"x": np.ones(3, np.float32), "n": np.array(2)})["y"].tolist() == [4] * 3
        if "twin" in self.runtime:
            assert_close(self.runtime["twin"].run(FEEDS).values(), [dense(FEEDS)])
            self.runtime.unload("twin")

    def usage(self):
        cpu.synchronize()
        self.device.synchronize()
        if limit := self.runtime._shared.limit:
            for cache in limit.weight_caches.values():
                while cache.drop_oldest():
                    pass
        budget = limit and (limit.budget.room(*Use), len(limit.budget._line))
        return cpu.memory_stats().used, self.device.memory_stats().used, budget


class BoundBench(Bench):
    def __init__(self, stack):
        super().__init__(stack)
        self.needs = self.model.summary({"x": (2000, 16)})
        self.bind()

    def bind(self):
        sizes = self.needs.weight_bytes, self.needs.workspace_bytes
        self.model.bind(weights=aligned_bytes(sizes[0]), workspace=aligned_bytes(sizes[1]))


class StagedBench(Bench):
    MAKERS = ("run_with_tensors", "profile", "load_in_stages")

    def __init__(self, stack):
        super().__init__(stack)
        self.model = stack.enter_context(stolon.load(DENSE, stages=2, threads=1))

    def load_in_stages(self):
        stolon.load(DENSE, stages=2, threads=1).close()

    def usage(self):
        workers = [Path(x).read_text().split() for x in map(str, Path("/proc/self/task").glob("*/children"))]
        return super().usage(), self.model._open()._job.running().calls(), sum(map(len, workers))


class LoadingBench:
    """Each call has a runtime of its own. Nothing of it may be left, nor any lock in the cache."""

    MAKERS = ("load", "load_and_drop", "compile", "runtime", "drop_in")

    def __init__(self, stack, **options):
        self.options, self.ledger = options, Ledger()
        self.path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "dense.onnx")
        self.path.write_bytes(DENSE.SerializeToString())

    def load(self):
        with stolon.load(self.path, threads=2, **self.options) as model:
            model.run(FEEDS)

    def load_and_drop(self):
        stolon.load(self.path, threads=2, **self.options).run(FEEDS, on_device=True)

    def compile(self):
        self.load()

    def before_compile(self):
        gc.collect()
        Cache().clear()
        assert not [x for x in Cache().folder.iterdir() if x.suffix != ".stolon-digest"]

    def runtime(self):
        with stolon.Runtime(threads=2, allocator=self.ledger, **self.options) as runtime:
            tensor = runtime.load(self.path).run(FEEDS, on_device=True)
        del tensor

    def drop_in(self):
        ort.InferenceSession(str(self.path)).run(None, FEEDS)

    def check(self):
        with stolon.load(self.path, threads=1, **self.options) as model:
            assert_close(model.run(FEEDS).values(), [dense(FEEDS)])

    def usage(self):
        return cpu.memory_stats().used, len(self.ledger), len(os.listdir("/proc/self/fd"))  # noqa: PTH208


RUNS = "run run_on_new_shapes run_with_tensors submit submit_with_tensors map leave_a_map summary profile"
ALL = f"{RUNS} run_loops tensors streams trim load_and_unload"
SETTINGS = {
    "plain": (Bench, ALL),
    "limited": (partial(Bench, memory_limit="4MiB"), ALL),
    "bound": (BoundBench, "run run_with_tensors submit bind"),
    "opencl": (partial(Bench, device="opencl"), ALL),
    "limited-opencl": (partial(Bench, device="opencl", memory_limit="4MiB"), RUNS),
    "stages": (StagedBench, f"{RUNS} load_in_stages"),
    "loading": (LoadingBench, " ".join(LoadingBench.MAKERS)),
    "limited-loading": (partial(LoadingBench, memory_limit="4MiB"), "load load_and_drop runtime"),
    **BENCHES,
}
SLOW = {"compile": 10, "load_in_stages": 100, "load": 3, "load_and_drop": 3, "runtime": 3, "drop_in": 3}
SLOW |= dict.fromkeys(("close", "make", "load_a_loop", "pickle"), 3)
SLOW |= dict.fromkeys(("staged-language load", "staged-language close"), 100)


def torment(setting, count, seed, only=None):
    """Yields each call's name, how often it was interrupted, and its number of points."""
    make, names = SETTINGS[setting]
    with ExitStack() as stack, ThreadPoolExecutor(1) as elsewhere, redirect_stderr(io.StringIO()):
        bench = make(stack)
        for name in [only] if only else names.split():
            if presses := count // SLOW.get(f"{setting} {name}", SLOW.get(name, 1)):
                chance = random.Random(f"{seed} {setting} {name}")
                yield name, *_torment(bench, name, presses, chance, elsewhere)


def _torment(bench, name, count, chance, elsewhere):
    call = getattr(bench, name)
    prepare, inspect = (getattr(bench, f"{when}_{name}", lambda: None) for when in ("before", "after"))

    def state():
        feeding = [thread for thread in threading.enumerate() if thread.name == "stolon-data"]
        return bench.usage(), feeding, cpu.trace, signal.getsignal(signal.SIGINT)

    def check():
        elsewhere.submit(bench.check).result()  # where a lock that the main thread has kept is in the way

    prepare()
    call()
    check()
    prepare()
    start, (_, points) = time.monotonic(), interrupt(call)
    seconds, landed = time.monotonic() - start, 0
    check()
    eventually(lambda: not state()[1])
    gc.collect()
    usual = state()
    exact = [{"point": x} for x in chance.sample(range(points), min(count - count // 8, points))]
    for moment in exact + [{"seconds": chance.uniform(1e-6, seconds / 2)} for _ in range(count // 8)]:
        faulthandler.dump_traceback_later(4 * HANG, exit=True, file=sys.__stderr__)
        prepare()
        interruption, _ = interrupt(call, **moment)
        landed += interruption is not None
        try:
            if name in bench.MAKERS:
                interruption = None
            assert not unheard, unheard
            inspect()
            check()
            assert not faults_in_finalisers, faults_in_finalisers
            deadline = time.monotonic() + HANG
            while (now := state()) != usual:
                assert time.monotonic() < deadline, (now, usual)
                gc.collect()
                time.sleep(0.002)
        except BaseException as error:
            error.add_note(f"after Ctrl-C in {name}, at {moment}")
            raise error from interruption
    faulthandler.cancel_dump_traceback_later()
    return landed, points


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", help=f"any of {', '.join(SETTINGS)}; all by default")
    parser.add_argument(
        "--count", type=int, default=1000, help="presses for each call, or fewer if it is slow"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--call", help="only this one")
    options = parser.parse_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it
    warnings.simplefilter("ignore", ResourceWarning)
    sys.unraisablehook = on_unraisable
    gc.freeze()  # which makes each collection quick
    with tempfile.TemporaryDirectory() as os.environ["STOLON_CACHE_DIR"]:
        for setting in options.settings or SETTINGS:
            for name, landed, points in torment(setting, options.count, options.seed, options.call):
                print(f"{setting:17}{name:20}{landed:6} interruptions among {points:7} points", flush=True)


if __name__ == "__main__":
    main()

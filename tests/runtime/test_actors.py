"""The scheduler, on programs as they are compiled and on actors made to order."""

import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import stolon
from stolon.core.dims import symbol
from stolon.core.guards import Guard, GuardFailed
from stolon.ir.origin import Origin
from stolon.program.program import HostCall, Operand
from stolon.runtime.executor.actors import connect
from stolon.runtime.executor.host_actor import HostActor
from stolon.runtime.executor.memory_policy import MemoryPolicy
from stolon.runtime.executor.request import PLAIN
from stolon.runtime.executor.resources import MOST_HELPERS, SharedResources
from stolon.runtime.executor.scheduler import Run
from tests.helpers.models import assert_close, parse
from tests.helpers.runtime import COUNTER, DENSE, FOREVER, HANG, LOOKUP, W, count_to, eventually, loop
from tests.helpers.systems import press_ctrl_c

TWO_LOOPS = parse(
    f"""g (float[N] x, int64 n, int64 m) => (float[N] y, float[N] z) {{
        p = Neg(x)  {loop("a", "n", "p")}  y = Neg(a)
        q = Abs(x)  {loop("b", "m", "q")}  z = Neg(b) }}""",
    one=np.float32(1),
)


def actor(name, reads=(), creates=(), does=lambda request: None, op="call", guards=()):
    operands = tuple(Operand(slot, ()) for slot in reads)

    def fire(arrays, bindings, request):
        assert all(slot in arrays for slot in reads)
        bindings[f"{name}/0.0"] = 1
        does(request)
        arrays.update(dict.fromkeys(creates, name))

    step = HostCall(op, {}, operands, tuple(creates), Origin(name, op), name, tuple(guards))
    return SimpleNamespace(name=name, step=step, symbols=set, fire=fire)


def schedule(*behaviours, shared=None):
    reads = [slot for behaviour in behaviours for slot in behaviour.step.reads]
    readers = {slot: reads.count(slot) for slot in reads}
    return Run(connect(behaviours), readers, shared or SharedResources(stolon.device(), 1), {}, {}, PLAIN)


def throw(error):
    raise error


def until_stopped(request):
    eventually(request.stop)


def test_a_chain_runs_on_the_callers_thread_and_drops_what_it_has_read():
    threads = []

    def note(_):
        threads.append(threading.current_thread())

    run = schedule(actor("a", [], [0], note), actor("b", [0], [1], note), actor("c", [1], [2], note))
    run.finish()
    assert threads == [threading.current_thread()] * 3
    assert run._arrays == {2: "c"}


def test_a_helper_goes_on_to_the_successors():
    meeting = threading.Barrier(2, timeout=HANG)
    run = schedule(
        actor("a", [], [0], lambda _: meeting.wait()),
        actor("b", [], [1]),
        actor("c", [1], [2], lambda _: meeting.wait()),
        actor("d", [0, 2], [3]),
    )
    run.finish()
    assert run._arrays == {3: "d"}


@pytest.mark.parametrize("helpers", ["busy", "gone"])
def test_a_run_needs_no_helper(helpers):
    shared, gate = SharedResources(stolon.device(), 1), threading.Event()
    for _ in range(MOST_HELPERS):
        shared.helpers.submit(gate.wait)
    if helpers == "gone":
        shared.close()
    run = schedule(actor("a", [], [0]), actor("b", [], [1]), shared=shared)
    try:
        run.finish()
    finally:
        gate.set()
    assert run._arrays == {0: "a", 1: "b"}


def test_the_earliest_failure_wins_and_stops_what_follows():
    failed, started = threading.Event(), threading.Barrier(3, timeout=HANG)

    def fail_last(_):
        started.wait()
        failed.wait(HANG)
        raise KeyError("first in order")

    def linger(request):
        started.wait()
        try:
            until_stopped(request)
        finally:
            failed.set()

    run = schedule(
        actor("a", [], [0], fail_last),
        actor("b", [], [1], lambda _: (started.wait(), throw(ValueError("first in time")))),
        actor("c", [], [2], linger),
        actor("d", [1], [3]),
    )
    with pytest.raises(KeyError):
        run.finish()
    assert run.describe() == ["a: failed", "b: failed", "c: stopped", "d: waiting for its inputs"]


def test_an_interruption_waits_for_the_helpers_to_stop():
    started = threading.Barrier(2, timeout=HANG)
    run = schedule(
        actor("a", does=lambda _: (started.wait(), throw(KeyboardInterrupt))),
        actor("b", does=lambda request: (started.wait(), until_stopped(request))),
    )
    with pytest.raises(KeyboardInterrupt):
        run.finish()
    assert run.describe()[1] == "b: stopped"


def test_a_failed_guard_reports_no_facts_of_later_actors():
    later = threading.Event()
    run = schedule(
        actor("a", does=lambda _: (later.wait(HANG), throw(GuardFailed(run._bindings)))),
        actor("b", does=lambda _: later.set()),
    )
    with pytest.raises(GuardFailed) as caught:
        run.finish()
    assert caught.value.bindings == {"a/0.0": 1}


OWN, OTHER, THIRD = map(symbol, ("a/0.0", "in0.0", "in1.0"))


@pytest.mark.parametrize(
    ("op", "guards", "waits"),
    [
        ("call", [], False),
        ("call", [Guard(OWN, "==", OTHER), Guard(symbol("a/0.rank"), "==", 1)], False),
        ("call", [Guard(OTHER, "<=", THIRD)], True),
        ("call", [Guard(OWN, "<=", OTHER), Guard(OWN, "==", THIRD)], True),
        ("call", [Guard(OWN, "==", OTHER), Guard(OWN, "==", THIRD)], True),
        ("bind", [Guard(symbol("a[0]"), "==", 3)], True),
    ],
)
def test_a_later_step_waits_for_any_guard_that_it_could_rely_on(op, guards, waits):
    first, second = connect([actor("a", op=op, guards=guards), actor("b")])
    assert (first.successors, second.waits_for) == (([1], 1) if waits else ([], 0))


def test_loops_that_run_step_by_step_overlap(monkeypatch):
    monkeypatch.setattr(MemoryPolicy, "runs_regions", False)
    model, fire, meeting = (
        stolon.load(TWO_LOOPS, threads=1),
        HostActor.fire,
        threading.Barrier(2, timeout=HANG),
    )
    monkeypatch.setattr(HostActor, "fire", lambda *arguments: (meeting.wait(), fire(*arguments)))
    results = model.run({"x": [-1.0], "n": 2, "m": 5})
    assert [x.item() for x in results.values()] == [-3, -6]


def test_a_loop_that_needs_another_keeps_one_segment_between_them():
    text = f"""g (float[N] x, int64 n) => (float[N] y, float[N] z) {{
        {loop("a", "n", "x")}  y = Neg(a)  q = Abs(a)  {loop("z", "n", "q")} }}"""
    model = stolon.load(parse(text, one=np.float32(1)), threads=1)
    assert [x.item() for x in model.run({"x": [-9.0], "n": 2}).values()] == [7, 9]
    assert len(model._variants().latest.tables) == 2


def test_compiled_kernels_overlap_a_host_call(monkeypatch):
    text = "g (float[N,16] x) => (int64[2,K] y, float[N,16] z) { y = NonZero(x)  z = MatMul(x, w) }"
    model, fire = stolon.load(parse(text, w=W), threads=1), HostActor.fire

    def after_the_kernels(self, arrays, *others):
        eventually(lambda: len(arrays) > 1)
        fire(self, arrays, *others)

    monkeypatch.setattr(HostActor, "fire", after_the_kernels)
    assert_close(model.run({"x": W}).values(), [np.array(W.nonzero()), W @ W])


def test_runs_never_mix():
    model = stolon.load(TWO_LOOPS, threads=1)

    def results(n):
        return [x.item() for x in model.run({"x": [0.0], "n": n, "m": 2 * n}).values()]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(results, range(60))) == [[-n, -2 * n] for n in range(60)]


def test_each_value_of_an_input_gets_its_own_sizes_and_guards():
    model = stolon.load(parse("g (float[1] x, int64[1] n) => (float[N] y) { e = Expand(x, n)  y = Neg(e) }"))
    for n in (3, 5, 3, 1, 0, *range(100)):
        assert model.run({"x": [2.0], "n": [n]})["y"].tolist() == [-2] * n
    with pytest.raises(stolon.InputError, match="Expand"):
        model.run({"x": [2.0], "n": [-4]})


def test_a_failure_names_the_node_frees_its_memory_and_leaves_the_model_usable():
    with stolon.Runtime(threads=1) as runtime:
        model = runtime.load(LOOKUP)
        with pytest.raises(stolon.InputError, match="Gather node 'rows': an index is out of range"):
            model.run({"i": [99]})
        assert runtime.memory_stats().used == 0
        assert_close(model.run({"i": [3]}).values(), [W[[3]] @ W])


@pytest.mark.parametrize("graph", [COUNTER, TWO_LOOPS], ids=["one", "two"])
@pytest.mark.parametrize("ending", [stolon.Timeout, KeyboardInterrupt, CancelledError])
@pytest.mark.parametrize("is_native", [True, False])
def test_an_endless_loop_can_be_ended(graph, ending, is_native, monkeypatch):
    monkeypatch.setattr(MemoryPolicy, "runs_regions", is_native)
    model = stolon.load(graph, threads=1)
    short, endless = (count_to(n) | ({"m": n} if graph is TWO_LOOPS else {}) for n in (2, FOREVER))
    expected = model.run(short)

    def end():
        if ending is CancelledError:
            eventually((future := model.submit(endless)).running)
            assert future.cancel()
            eventually(stolon.device().default_stream.query)
            future.result()
        elif ending is KeyboardInterrupt:
            threading.Timer(0.05, press_ctrl_c).start()
        model.run(endless, timeout=0.05 if ending is stolon.Timeout else HANG)

    with pytest.raises(ending):
        end()
    assert_close(model.run(short).values(), expected.values())


@pytest.mark.parametrize("timeout", [-1, float("nan"), "2"])
def test_refuses_a_wrong_timeout(timeout):
    with pytest.raises(stolon.InputError, match="a timeout is"):
        stolon.load(DENSE).run({"x": W}, timeout=timeout)

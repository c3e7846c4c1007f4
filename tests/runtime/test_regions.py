"""Loops, branches and sizes that depend on data run in the native driver, and give ONNX Runtime's results."""

import gc
import json
import random
import weakref
from collections import Counter

import numpy as np
import pytest

import stolon
from stolon.backends.cpu.instructions import Assign
from stolon.backends.cpu.segment import SegmentTable
from stolon.core.dims import evaluate, maximum, minimum, symbol
from stolon.program.program import Segment
from stolon.runtime.executor import variants
from stolon.runtime.executor.host_actor import HostActor
from stolon.runtime.executor.regions import native
from stolon.runtime.executor.regions.table import RegionTable, _call_range
from tests.helpers.fences import guarded_memory
from tests.helpers.models import parse, run_onnxruntime
from tests.helpers.runtime import eventually

NUMBERS = {"go": True, "zero": [0], "one": [1], "back": [-3], "far": [99999]}
LOOP = """g (int64 n, float[a] x, float[b] y) => (p, q, rows) {{
    p, q, rows = Loop(n, go, x, y) <body = step (int64 i, bool c, float[] u, float[] v)
        => (bool d, float[] s, float[] t, float[] row)
        {{ f = Cast <to = 1> (i) single = Unsqueeze(f, zero) {} }}> }}"""
BODIES = {
    "steady": "s = Add(u, f) t = Sin(v) row = Mul(u, f)",
    "growing": "s = Concat <axis = 0> (u, single) t = Identity(v) row = ReduceMax(s)",
    "swapping": "s = Identity(v) t = Identity(u) row = ReduceSum(u)",
    "swapping and growing": "s = Concat <axis = 0> (v, single) t = Identity(u) row = ReduceSum(u)",
    "a window that fills up": """whole = Concat <axis = 0> (u, single) s = Slice(whole, back, far)
        t = Neg(v) row = ReduceSum(s)""",
    "ending itself": """s = Add(u, f) t = Identity(v) row = Identity(single)
        most = ReduceMax <keepdims = 0> (s) limit = Constant <value_float = 500.0> ()
        d = Less(most, limit)""",
    "a size from data": """wave = Sin(f) bent = Abs(wave) three = Constant <value_float = 3.0> ()
        scaled = Mul(bent, three) whole = Cast <to = 7> (scaled) count = Add(whole, one)
        s = Expand(single, count) t = Concat <axis = 0> (v, u) row = ReduceSum(t)""",
    "branches of two sizes": """wave = Sin(f) nought = Sub(f, f) up = Greater(wave, nought)
        s = If(up) <then_branch = a () => (more) { more = Concat <axis = 0> (u, single, single) },
                    else_branch = b () => (less) { less = Slice(u, one, far) }>
        t = Identity(v) row = ReduceSum(s)""",
    "nested": """t = Identity(v)
        s, sums = Loop(i, go, u) <body = inner (int64 j, bool e, float[] w)
            => (bool h, float[] z, float[] sum) { h = Identity(e) z = Cos(w) sum = ReduceSum(z) }>
        row = ReduceSum <keepdims = 0> (sums)""",
}


def loop_of(body):
    return parse(LOOP.format(body if " d = " in body else f"d = Identity(c) {body}"), **NUMBERS)


def feeds_of(turns, length=2):
    return {"n": np.array(turns), "x": np.arange(length, dtype=np.float32), "y": np.ones(3, np.float32)}


@pytest.fixture
def calls(monkeypatch):
    """How often Python ran a step, and how often a run moved to a larger workspace."""
    counts = Counter()
    for owner, name in ((HostActor, "fire"), (RegionTable, "move")):
        method = getattr(owner, name)

        def counted(*arguments, name=name, method=method):
            counts[name] += 1
            return method(*arguments)

        monkeypatch.setattr(owner, name, counted)
    return counts


@pytest.mark.parametrize("way", BODIES)
def test_once_its_bodies_are_compiled_a_loop_needs_no_python(way, calls):
    model, cases = loop_of(BODIES[way]), [feeds_of(1, 1), feeds_of(5), feeds_of(70, 4), feeds_of(3, 300)]
    with guarded_memory(), stolon.load(model, threads=2) as loaded:
        for _ in range(2):
            calls.clear()
            for feeds in cases:
                results = loaded.run(feeds).values()
                for found, expected in zip(results, run_onnxruntime(model, feeds), strict=True):
                    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5, strict=True)
        assert not calls["fire"]
        assert loaded.summary().host_ops == []


def test_a_long_loop_moves_only_when_a_size_doubles(calls):
    with stolon.load(loop_of(BODIES["growing"])) as model:
        grown, _, peaks = model.run(feeds_of(5000)).values()
        assert np.array_equal(grown, [0, 1, *range(5000)])
        assert np.array_equal(peaks.ravel(), [1, *range(1, 5000)])
        assert calls["move"] <= 2 * 13
        assert not calls["fire"]
        calls.clear()
        model.run(feeds_of(4000))
        assert not calls


def test_a_loop_whose_memory_would_be_too_large_runs_step_by_step(calls, monkeypatch):
    monkeypatch.setattr(native, "MOST_BYTES_WITH_A_BODY", 20_000)
    with stolon.load(loop_of(BODIES["steady"])) as model:
        for turns, is_native in ((3, True), (300, False), (3, True)):
            calls.clear()
            assert np.array_equal(model.run(feeds_of(turns, 50))["p"], np.arange(50) + sum(range(turns)))
            assert bool(calls["fire"]) != is_native


def test_a_loop_that_launches_nothing_honours_the_timeout():
    body = "step (int64 i, bool c, float[1] u) => (bool c, float[1] u) {}"
    model = parse(f"g (int64 n, float[1] x) => (y) {{ y = Loop <body = {body}> (n, go, x) }}", go=True)
    with stolon.load(model) as loaded, pytest.raises(stolon.Timeout):
        loaded.run({"n": np.array(2**62), "x": np.ones(1, np.float32)}, timeout=0.05)


def test_a_runaway_loop_leaves_no_memory_behind():
    with stolon.Runtime(threads=1) as runtime:
        model = runtime.load(loop_of(BODIES["steady"]))
        model.run(feeds_of(50, 16))
        usual, runaway = runtime.memory_stats().reserved, model.submit(feeds_of(2**62, 16))
        eventually(lambda: runtime.memory_stats().reserved > 4 * usual)
        runaway.cancel()
        assert model.submit(feeds_of(50, 16)).result()["rows"].shape == (50, 16)
        assert runtime.memory_stats().idle <= usual


def test_a_size_that_a_kernel_computes_is_read_by_the_driver(calls):
    nodes = """sum = ReduceSum(x) count = Cast <to = 7> (sum) y = Expand(x, count) z = Sin(y)"""
    with stolon.load(parse(f"g (float[1] x) => (z) {{ {nodes} }}")) as model:
        for size in (5, 900, 2):
            x = np.float32([size])
            np.testing.assert_allclose(model.run({"x": x})["z"], np.full(size, np.sin(size)), atol=1e-6)
        assert not calls["fire"]
        for size, error in ((-2, stolon.InputError), (2.0**62, stolon.MemoryLimitError)):
            with pytest.raises(error):
                model.run({"x": np.float32([size])})


def test_a_profile_has_one_span_for_all_turns_of_a_kernel(tmp_path):
    with stolon.load(loop_of(BODIES["steady"])) as model:
        model.run(feeds_of(40))
        with stolon.profile(tmp_path / "trace.json"):
            model.run(feeds_of(40))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    (sine,) = (event for event in events if event["name"] == "t")
    assert (sine["args"]["turns"], sine["dur"] > 0) == (40, True)


def test_the_driver_computes_sizes_as_python_does():
    draw, names = random.Random(0), {name: symbol(name, signed=True) for name in ("a", "b", "known")}

    def size(depth):
        if not depth:
            return draw.choice([*names.values(), draw.randint(1, 5)])
        a, b = size(depth - 1), size(draw.randrange(depth))
        return draw.choice([a + b, a - b, a * b, minimum(a, b), maximum(a, b), a // b if b != 0 else a])

    sizes = {f"size{i}": size(3) for i in range(100)}
    code = [Assign(name, symbol(f"given {name}", signed=True)) for name in "ab"]
    code += [Assign(name, dim) for name, dim in sizes.items()]
    with stolon.load(parse("g (float[1] x) => (y) { y = Neg(x) }")) as model:
        threads = model._variants().latest.threads
    table = SegmentTable(Segment((), (0,), (), (), ()), [], [], {}, threads, code)
    for _ in range(30):
        values = {name: draw.randint(-9, 9) for name in names}
        sized = table.sized({f"given {name}": x for name, x in values.items()} | values)
        workspace = np.empty(sized.workspace_bytes, np.uint8)
        assert threads.run(sized.address, workspace.ctypes.data, (), 0, 0) == 0
        found = table.registers_in(workspace.ctypes.data)
        assert {name: found[name] for name in sizes} == {n: evaluate(x, values) for n, x in sizes.items()}


def test_the_range_of_a_quotient_is_exact():
    ranges = [(low, high) for low in range(-4, 5) for high in range(low, 5)]
    for left in ranges:
        for right in ranges:
            pairs = ((a, b) for a in range(left[0], left[1] + 1) for b in range(right[0], right[1] + 1))
            quotients = [a // b if b else 0 for a, b in pairs]
            assert _call_range("floordiv", left, right) == (min(quotients), max(quotients))


LISTS = """g (int64 n, float[2, a] x) => (y) {{
    start = {start}
    list = Loop(n, go, start) <body = step (int64 i, bool c, seq(float[]) old) => (bool d, seq(float[]) new)
        {{ d = Identity(c) f = Cast <to = 1> (i) item = Add(x, f) {body} }}>
    {end} }}"""
EMPTY, APPEND, JOIN = (
    "SequenceEmpty()",
    "new = SequenceInsert(old, item)",
    "y = ConcatFromSequence <{}> (list)",
)
LIST_USES = {
    "joined": (EMPTY, APPEND, JOIN.format("axis = 0")),
    "stacked inside": ("SequenceConstruct(x, x)", APPEND, JOIN.format("axis = -2, new_axis = 1")),
    "of many sizes": (
        EMPTY,
        "end = Add(i, one) part = Slice(item, zero, end, one) new = SequenceInsert(old, part)",
        JOIN.format("axis = 1"),
    ),
    "read as it grows": (
        "SequenceConstruct(x)",
        """count = SequenceLength(old) middle = Div(count, two) a = SequenceAt(old, middle)
        b = SequenceAt(old, last) sum = Sub(a, b) both = Add(sum, item) new = SequenceInsert(old, both)""",
        "y = SequenceAt(list, last)",
    ),
    "extended in some turns": (
        "SequenceConstruct(x)",
        """wave = Sin(f) nought = Sub(f, f) up = Greater(wave, nought)
        new = If(up) <then_branch = a () => (more) { more = SequenceInsert(old, item) },
                      else_branch = b () => (same) { same = Identity(old) }>""",
        JOIN.format("axis = 0, new_axis = 1"),
    ),
}
IN_PYTHON = {
    "extended twice": (
        EMPTY,
        APPEND,
        """minus = Neg(x) a = SequenceInsert(list, x) b = SequenceInsert(list, minus)
        p = SequenceAt(a, last) q = SequenceAt(b, last) y = Sub(p, q)""",
    ),
    "at its front": (
        EMPTY,
        "first = Sub(i, i) new = SequenceInsert(old, item, first)",
        JOIN.format("axis = 0"),
    ),
    "returned": (EMPTY, APPEND, "y = Identity(list)"),
}


@pytest.mark.parametrize("way", [*LIST_USES, *IN_PYTHON])
def test_a_list_that_a_loop_fills(way, calls):
    start, body, end = (LIST_USES | IN_PYTHON)[way]
    model = parse(LISTS.format(start=start, body=body, end=end), **NUMBERS, two=2, last=-1)
    with guarded_memory(), stolon.load(model) as loaded:
        for _ in range(2):
            calls.clear()
            for turns, width in ((1, 3), (9, 5), (40, 1)):
                feeds = {"n": np.array(turns), "x": np.arange(2 * width, dtype=np.float32).reshape(2, -1)}
                np.testing.assert_allclose(
                    loaded.run(feeds)["y"], run_onnxruntime(model, feeds)[0], strict=True
                )
        assert bool(calls["fire"]) == bool(loaded.summary().host_ops) == (way in IN_PYTHON)


@pytest.mark.parametrize(
    ("body", "end", "cause"),
    [
        (LIST_USES["of many sizes"][1], JOIN.format("axis = 0"), "ConcatFromSequence"),
        (APPEND, "y = SequenceAt(list, n)", "out of range"),
    ],
)
def test_a_wrong_use_of_a_list_is_an_error(body, end, cause):
    with stolon.load(parse(LISTS.format(start=EMPTY, body=body, end=end), **NUMBERS)) as model:
        for _ in range(2):
            with pytest.raises(stolon.InputError, match=cause):
                model.run({"n": np.array(3), "x": np.ones((2, 5), np.float32)})


def test_what_reads_a_scan_output_has_room_for_the_last_turn():
    text = """g (int64 n) => (y) {
        rows = Loop(n, go) <body = step (int64 i, bool c) => (bool d, int64 row)
            { d = Identity(c) row = Neg(i) }>
        longer = Concat <axis = 0> (rows, back) y = ReduceSum(longer) }"""
    with guarded_memory(), stolon.load(parse(text, **NUMBERS)) as model:
        for turns in (1, 1, 2, 3, 5):
            assert model.run({"n": np.array(turns)})["y"] == -sum(range(turns)) - 3


def test_the_length_of_a_list_lasts_through_a_loop_that_follows_at_once(calls):
    text = """g (int64 n, bool go) => (y) {
        empty = SequenceEmpty <dtype = 7> ()
        start = Loop(n, go, empty) <body = fill (int64 i, bool c, seq(int64[]) old)
            => (bool c, seq(int64[]) new) { new = SequenceInsert(old, i) }>
        count = SequenceLength(start)
        list = Loop(count, go, start) <body = extend (int64 i, bool c, seq(int64[]) old)
            => (bool c, seq(int64[]) new)
            { left = Sub(count, i) item = SequenceAt(old, i) both = Mul(left, item)
              new = SequenceInsert(old, both) }>
        y = ConcatFromSequence <axis = 0, new_axis = 1> (list) }"""
    with stolon.load(parse(text)) as model:
        for _ in range(2):
            calls.clear()
            found = model.run({"n": np.array(4), "go": np.array(True)})["y"]
            assert found.tolist() == [0, 1, 2, 3, 0, 3, 4, 3]
        assert not calls["fire"]


def test_the_ranges_of_an_earlier_run_do_not_make_another_too_large(calls, monkeypatch):
    monkeypatch.setattr(native, "MOST_BYTES_WITH_A_BODY", 100_000)
    with stolon.load(loop_of(BODIES["steady"])) as model:
        for turns, length in ((2000, 2), (3, 500), (2000, 2)):
            found = model.run(feeds_of(turns, length))["p"]
            assert np.array_equal(found, np.arange(length) + sum(range(turns)))
        assert not calls["fire"]


def test_a_run_keeps_the_code_of_a_variant_that_is_dropped_meanwhile(monkeypatch):
    text = """g (int64 n, int64[1] stride, float[6] x) => (rows) {
        rows = Loop(n, go) <body = step (int64 i, bool c) => (bool c, float[] row)
            { part = Slice(x, zero, far, zero, stride) row = Neg(part) }> }"""
    x, move = np.arange(6, dtype=np.float32), RegionTable.move

    def check(turns, stride):
        rows = model.run({"n": np.array(turns), "stride": np.array([stride]), "x": x})["rows"]
        assert np.array_equal(rows, [-x[::stride]] * turns)

    def interrupted(*arguments):  # as by another thread
        monkeypatch.setattr(RegionTable, "move", move)
        code = weakref.ref(body.latest.code)
        check(1, 3), check(1, 3), gc.collect()
        assert code() not in (None, body.latest.code)
        move(*arguments)

    monkeypatch.setattr(variants, "MOST_VARIANTS", 1)
    with stolon.load(parse(text, **NUMBERS)) as model:
        check(1, 2)
        (body,) = model._variants().latest.bodies.values()
        monkeypatch.setattr(RegionTable, "move", interrupted)
        check(5, 2)
        assert RegionTable.move is move

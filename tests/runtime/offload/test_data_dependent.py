"""The memory limit through selection, loops, sequences and whatever runs in NumPy."""

import os
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import stolon
from stolon.core.boxes import box, unbox
from stolon.ir.primitives import PRIMITIVES
from stolon.runtime.offload import account
from tests.helpers.models import assert_close, parse, run_compiled
from tests.helpers.offloaded_models import MIB, noise
from tests.helpers.random_irregular import IrregularSketch
from tests.helpers.runtime import Ledger, in_a_new_process

GRAPHS = int(os.environ.get("STOLON_RANDOM_GRAPHS", "10"))
PYTHON_BYTES = 3 * MIB // 4  # for plans and tables of each size, which no limit covers
ROWS, WIDTH = 48, 10_000

ROW = "row = Gather(x, i)  d = Identity(c)"
APPEND = f"""none = SequenceEmpty()  all = Loop(n, , none) <body = b (int64 i, bool c, seq(float[?]) s)
    => (bool d, seq(float[?]) t) {{ {ROW}  r = Neg(row)  t = SequenceInsert(s, r) }}>"""
BOUNDED = {
    "top-k": "k = Shape<start=1>(x)  y, at = TopK(x, k)",
    "top-k of a count": "k = ArgMax<keepdims=1>(line)  y, at = TopK(line, k)",
    "nonzero": "r = Relu(x)  at = NonZero(r)  y = Cast<to=1>(at)",
    "compress": "kept = Greater(line, zero)  some = Compress(line, kept)  y = Softmax(some)",
    "unique": "u, first, group, count = Unique(x)  y = Gather(u, group)",
    "suppress": """boxes = Reshape(x, corners)  scores = ReduceMax(boxes, two)
        s = Transpose<perm=[0,2,1]>(scores)  at = NonMaxSuppression(boxes, s, two)  y = Cast<to=1>(at)""",
    "slice from data": "at = ArgMin(line)  end = Shape(line)  s = Slice(line, at, end)  y = Neg(s)",
    "branch": """most = ReduceMax<keepdims=0>(x)  c = Greater(most, zero)  z = If(c) <
        then_branch = a () => (float[?] p) { p = Tile(line, two) },
        else_branch = b () => (float[?] q) { q = Neg(line) }>  y = Softmax(z)""",
    "scan outputs": f"""y = Loop(n, ) <body = b (int64 i, bool c) => (bool d, float[?] r)
        {{ {ROW}  r = Neg(row) }}>""",
    "growing": f"""size = Shape<end=1>(x)  first = Gather(line, two)
        y = Loop(size, , first) <body = b (int64 i, bool c, float[?] s) => (bool d, float[?] t)
        {{ {ROW}  t = Concat<axis=0>(s, row) }}>""",
    "scan": "y = Scan(x) <num_scan_inputs=1, body = b (float[?] row) => (float[?] r) { r = Tile(row, two) }>",
    "append and join": f"{APPEND}  y = ConcatFromSequence<axis=0, new_axis=1>(all)",
    "split and join": "r = Neg(x)  parts = SplitToSequence(r)  y = ConcatFromSequence<axis=1>(parts)",
    "determinant": "m = Reshape(x, squares)  y = Det(m)",
    "random": "r = RandomNormalLike<seed=1.0>(x)  y = Add(x, r)",
    "eight bits": """e = Cast<to=17>(x)  t = Transpose(e)  f = Cast<to=1>(t)  l = Reshape(f, flat)
        y = Softmax(l)""",
}
SEQUENCE_OUTPUT = parse(f"g (float[N,M] x, int64 n) => (seq(float[?]) all) {{ {APPEND} }}")


def model_of(nodes):
    constants = {
        "flat": [-1],
        "two": [2],
        "corners": [1, -1, 4],
        "squares": [-1, 4, 4],
        "zero": np.float32(0),
    }
    return parse(
        f"g (float[N,M] x, int64 n) => (float[] y) {{ line = Reshape(x, flat)  {nodes} }}", **constants
    )


def needed_after(limit, model, feeds, call=stolon.Model.run):
    with stolon.load(model, memory_limit=limit) as loaded, pytest.raises(stolon.MemoryLimitError) as caught:
        call(loaded, feeds)
    assert f"Set memory_limit to {caught.value.needed_bytes} or more" in str(caught.value)
    return caught.value.needed_bytes


def attempt(model, feeds, limit):
    """The outputs or the refusal, and the peak of all that is allocated, the pool included."""
    with stolon.Runtime(memory_limit=limit, threads=2, allocator=Ledger()) as runtime:
        loaded = runtime.load(model)
        loaded.summary({name: x.shape for name, x in feeds.items()})  # links the bodies
        tracemalloc.start()
        try:
            result = list(loaded.run(feeds).values())
        except stolon.MemoryLimitError as error:
            result = error.needed_bytes
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak <= limit + PYTHON_BYTES, f"a peak of {peak} under a limit of {limit}"
    return result


def check_limits(names):
    for name in names:
        model, random = model_of(BOUNDED[name]) if name else SEQUENCE_OUTPUT, np.random.default_rng(0)
        feeds = {"x": noise(ROWS, WIDTH), "n": np.array(ROWS)}
        expected, enough = run_compiled(model, feeds), needed_after(1, model, feeds)
        assert enough < 40 * feeds["x"].nbytes, name
        for limit in (enough, *(int(enough * 0.1**power) for power in random.uniform(0, 1, 3))):
            if isinstance(result := attempt(model, feeds, limit), int):
                assert limit < enough, name
                result = run_compiled(model, feeds, memory_limit=result, threads=2)
            assert_close(result, expected, 0)


def test_no_peak_is_above_the_limit_and_the_limit_that_is_named_works():
    in_a_new_process(check_limits, ["nonzero", "append and join"])


@pytest.mark.slow
def test_the_same_for_every_kind_of_step():
    in_a_new_process(check_limits, [*BOUNDED, None])


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(GRAPHS))
def test_irregular_graphs_keep_the_limit_that_is_named(seed):
    sketch = IrregularSketch(seed)
    model, feeds = sketch.model(), sketch.pick(sketch.feeds)
    expected = run_compiled(model, feeds, threads=2)
    with stolon.Runtime(memory_limit=(limit := needed_after(1, model, feeds))) as runtime:
        assert_close(runtime.load(model).run(feeds).values(), expected, 0)
        assert runtime.memory_stats().peak_reserved <= limit


def test_a_run_that_fits_is_not_refused_for_its_worst_case():
    model, x = model_of(BOUNDED["nonzero"]), np.eye(ROWS, WIDTH, dtype=np.float32)
    feeds = {"x": x, "n": np.array(0)}
    limit = needed_after(1, model, feeds) // 4
    assert_close(run_compiled(model, feeds, memory_limit=limit), [np.float32(np.nonzero(x))])
    dense = feeds | {"x": np.ones_like(x)}
    assert run_compiled(model, dense, memory_limit=needed_after(limit, model, dense))[0].shape == (2, x.size)


def test_the_limit_that_is_named_for_a_batch_works():
    def submit(loaded, feeds):
        return loaded.submit(feeds).result()["y"]

    model, feeds = model_of(BOUNDED["scan outputs"]), {"x": noise(ROWS, WIDTH), "n": np.array(ROWS)}
    with stolon.load(model, memory_limit=needed_after(1, model, feeds, submit)) as loaded:
        assert_close([submit(loaded, feeds)], [-feeds["x"]])


def test_an_endless_loop_is_stopped_by_the_limit():
    model = model_of(
        "y = Loop(, ) <body = b (int64 i, bool c) => (bool d, float[?] r) { d = Identity(c) r = Neg(line) }>"
    )
    assert MIB < needed_after(MIB, model, {"x": noise(4, 1000), "n": np.array(0)}) < 4 * MIB


def undeclared_bytes():
    """What each primitive allocates, beyond what it declares and its results' elements."""
    matrices, words = noise(5000, 4, 4), np.array([str(i % 999) for i in range(50_000)], object)
    rows = [*noise(5000, 8)]
    cases = {
        "cast": ([matrices.astype(ml_dtypes.float8_e4m3fn)], {"dtype": np.dtype(np.int64)}),
        "determinant": ([matrices], {}),
        "cofactors": ([matrices], {}),
        "running_log_sum_exp": ([matrices], {"axis": 0}),
        "ranks": ([words], {}),
        "parse_numbers": ([words], {"dtype": np.dtype(np.int64)}),
        "murmur_hash": ([words[:10_000]], {"seed": 0}),
        "zip_map": ([noise(2000, 11)], {"keys": tuple(range(11))}),
        "split_to_sequence": ([matrices, np.array(1)], {"axis": 0, "squeeze": True, "longest": 1}),
        "join_sequence": ([box(rows)], {"axis": 1, "new_axis": True}),
    }
    excess = {}
    for name, (operands, attrs) in cases.items():
        tracemalloc.start()
        (result,) = PRIMITIVES[name].run(operands, attrs)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        foreseen = 0 if name == "join_sequence" else result.nbytes
        excess[name] = peak - foreseen - PRIMITIVES[name].temporary_bytes(*operands, **attrs)
    return excess


@pytest.mark.slow
def test_numpy_allocates_no_more_than_is_declared():
    assert not {name: excess for name, excess in in_a_new_process(undeclared_bytes).items() if excess > 0}


def test_appending_looks_at_no_earlier_item(monkeypatch):
    looks, root_of = [], account.root_of
    monkeypatch.setattr(account, "root_of", lambda array: looks.append(0) or root_of(array))
    counts = []
    with stolon.load(SEQUENCE_OUTPUT, memory_limit=16 * MIB) as loaded:
        for turns in (20, 200):
            assert_close(loaded.run({"x": noise(turns, 2), "n": np.array(turns)})["all"], -noise(turns, 2))
            counts.append(len(looks) - sum(counts))
    assert 0 < counts[1] <= 10 * counts[0]


def test_sequences_that_share_their_items_stay_apart():
    insert, items = PRIMITIVES["sequence_insert"].evaluate, [np.array(i) for i in range(4)]
    start = insert(box([]), items[0])
    first, second = insert(start, items[1]), insert(start, items[2])
    longer = insert(first, items[3])
    assert [list(unbox(x)) for x in (start, first, second, longer)] == [[0], [0, 1], [0, 2], [0, 1, 3]]
    assert unbox(longer)._items is unbox(start)._items
    assert unbox(first)[-1] == 1


def test_a_size_that_only_a_guard_knows_is_left_out_of_the_plan():
    model = parse(
        """g (int64 n, float[3] x) => (float[3] y) {
            y = Loop(n, , x) <body = turn (int64 i, bool go, float[3] s) => (bool on, float[3] t) {
                on = Identity(go) pair = SequenceConstruct(s, x) items = SequenceInsert(pair, s)
                place = Mod(i, two) item = SequenceAt(items, place) t = Add(s, item) }> }""",
        two=np.int64(2),
    )
    with stolon.load(model, memory_limit=1 << 20) as loaded:
        assert loaded.run({"n": 4, "x": np.float32([0, 1, 2])})["y"].tolist() == [0, 7, 14]
        assert 0 < loaded.summary().min_memory_bytes < 1 << 20

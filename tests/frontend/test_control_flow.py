import subprocess
import sys
import threading

import numpy as np
import pytest

import stolon
from stolon.loading.onnx_compiler import OnnxCompiler
from tests.helpers.models import assert_close, parse, run_onnxruntime

f32, i64 = np.float32, np.int64
rng = np.random.default_rng(0)
X = rng.standard_normal((3, 4), f32)

ON_DATA = """g (float[N,4] x) => (float[] y) <float zero = {0}> {
    s = ReduceSum<keepdims=0>(x) c = Greater(s, zero) outer = Neg(x)
    y = If<then_branch = a () => (p) { p = MatMul(outer, w) },
           else_branch = b () => (q) { q = ReduceMax<keepdims=0>(x) }>(c) }"""
ON_INPUT = """g (float[N,4] x, int64 rate) => (float[N,4] y) <int64 usual = {16000}> {
    c = Equal(rate, usual)
    y = If<then_branch = a () => (p) { p = Relu(x) }, else_branch = b () => (q) { q = Neg(x) }>(c) }"""
GROWING = """g (int64 n, float[N,4] x) => (float[M,4] y, float[T,4] peaks) {
    y, peaks = Loop<body = b (int64 i, bool go, float[] grown) => (bool more, float[] next, float[4] peak) {
        more = Identity(go) k = Cast<to=1>(i) step = Mul(x, k) next = Concat<axis=0>(grown, step)
        axis = Constant<value_ints=[0]>() peak = ReduceMax<keepdims=0>(next, axis) }>(n, "", x) }"""
ENDLESS = """g (float[2] x) => (float[2] y) {
    y = Loop<body = b (int64 i, bool go, float[2] v) => (bool more, float[2] w) {
        more = Identity(go) w = Neg(v) }>("", "", x) }"""
W = rng.standard_normal((4, 32), f32)


@pytest.fixture
def compiled(monkeypatch, tmp_path):
    """The specialisations that are compiled, into an empty cache."""
    specialisations, compile_ = [], OnnxCompiler.compile
    monkeypatch.setenv("STOLON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(
        OnnxCompiler, "compile", lambda self, r, *rest: specialisations.append(r) or compile_(self, r, *rest)
    )
    return specialisations


def check(run, model, **feeds):
    feeds = {name: np.asarray(feed) for name, feed in feeds.items()}
    assert_close(run(model, feeds), run_onnxruntime(model, feeds))


def undeclared(text, **options):
    """The text form has no way to leave out the rank of an output."""
    model = parse(text, **options)
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    return model


@pytest.mark.parametrize("sign", [1, -1])
def test_branches_of_different_ranks(run, sign):
    check(run, undeclared(ON_DATA, w=W), x=sign * np.abs(X))


def test_a_condition_on_an_input_is_inlined_and_may_flip(compiled):
    with stolon.load(parse(ON_INPUT), threads=1) as model:
        for rate in (16000, 8000, 16000, 44100):
            expected = np.maximum(X, 0) if rate == 16000 else -X
            assert_close(model.run({"x": X, "rate": rate}).values(), [expected])
            assert model.summary().host_ops == []
    assert len(compiled) == 2


@pytest.mark.parametrize("flag", [True, False])
def test_a_merged_decoder_takes_the_inlined_path(flag):
    text = """g (float[N,4] x, float[P,4] past, bool[1] use_cache_branch) => (float[M,32] y) {
        y = If<then_branch = a () => (p) { all = Concat<axis=0>(past, x) p = MatMul(all, w) },
               else_branch = b () => (q) { q = MatMul(x, w) }>(use_cache_branch) }"""
    with stolon.load(parse(text, w=W), threads=1) as model:
        (y,) = model.run({"x": X, "past": -X, "use_cache_branch": [flag]}).values()
        assert_close([y], [(np.vstack([-X, X]) if flag else X) @ W])
        assert model.summary().host_ops == []


@pytest.mark.parametrize("rows", [1, 3])
def test_a_branch_that_fits_only_the_sizes_that_take_it(run, rows):
    text = """g (float[N,4] x) => (float[] y) <int64[1] one = {1}, int64[1] axis = {0}> {
        n = Shape<end=1>(x) c = Equal(n, one)
        y = If<then_branch = a () => (p) { p = Squeeze(x, axis) },
               else_branch = b () => (q) { q = Identity(x) }>(c) }"""
    check(run, undeclared(text), x=X[:rows])


def test_many_flags_do_not_multiply_variants(compiled):
    names = [f"c{i}" for i in range(7)]
    steps = (
        f"v{i + 1} = If<then_branch = a () => (p) {{ p = Add(v{i}, v{i}) }},"
        f" else_branch = b () => (q) {{ q = Neg(v{i}) }}>(c{i})"
        for i in range(7)
    )
    text = f"g (float[3,4] v0, bool {', bool '.join(names)}) => (float[3,4] v7) {{ {' '.join(steps)} }}"
    with stolon.load(parse(text), threads=1) as model:
        compiled.clear()
        for last in np.ndindex(2, 2, 2):
            flags = [True] * 4 + list(map(bool, last))
            got = model.run({"v0": X, **dict(zip(names, flags, strict=True))})
            assert_close(got.values(), [X * f32(np.prod(np.where(flags, 2, -1)))])
    assert not compiled


@pytest.mark.parametrize("trips", [-1, 0, 1, 5])
def test_a_loop_whose_state_grows(run, trips):
    check(run, parse(GROWING), n=trips, x=X)


def test_bodies_are_compiled_at_load_and_serve_all_sizes(compiled):
    with stolon.load(parse(GROWING), threads=1) as model:
        assert [bool(specialisation.body) for specialisation in compiled] == [False, True]
        for trips in (0, 1, 40):
            assert model.run({"n": trips, "x": X})["y"].shape == (3 * trips + 3, 4)
        assert model.summary().host_ops == []
    with stolon.load(parse(GROWING), threads=1) as model:
        model.run({"n": 3, "x": X[:2]})
    assert len(compiled) == 2


def test_a_guard_that_fails_in_a_body_recompiles_only_that_body(compiled):
    text = """g (int64 n, float[3,4] x) => (float[3,4] y) <int64 third = {2}> {
        y = Loop<body = b (int64 i, bool go, float[3,4] v) => (bool more, float[3,4] next) {
            more = Identity(go) c = Equal(i, third)
            next = If<then_branch = t () => (p) { p = Neg(v) },
                      else_branch = e () => (q) { u = MatMul(v, w) q = Add(u, x) }>(c) }>(n, "", x) }"""
    model, feeds = parse(text, w=W[:, :4]), {"n": np.array(5), "x": X}
    for _ in range(2):
        with stolon.load(model, threads=1) as loaded:
            assert_close(loaded.run(feeds).values(), run_onnxruntime(model, feeds))
        assert [bool(specialisation.body) for specialisation in compiled] == [False, True, True]


@pytest.mark.parametrize(("trips", "start"), [('""', True), ("n", True), ("n", False), ("fixed", True)])
def test_a_loop_that_ends_itself(run, trips, start):
    text = f"""g (int64 n, bool c, float x) => (float y, int64[T] steps)
            <float top = {{100}}, int64 fixed = {{9}}> {{
        y, steps = Loop<body = b (int64 i, bool go, float v) => (bool more, float w, int64 step) {{
            w = Add(v, v) more = Less(w, top) step = Identity(i) }}>({trips}, c, x) }}"""
    check(run, parse(text), n=4, c=start, x=f32(3))


def test_a_short_loop_is_unrolled():
    model = parse(GROWING.replace("int64 n, ", ""), n=i64(3))
    with stolon.load(model, threads=1) as loaded:
        assert_close(loaded.run({"x": X}).values(), run_onnxruntime(model, {"x": X}))
        assert loaded.summary().host_ops == []


@pytest.mark.parametrize(
    ("declared", "length", "limit", "turns"), [(1, 1, 8, 3), ("N", 1500, 4000, 2), ("N", 2500, 4000, 1)]
)
def test_an_unrolled_loop_ends_when_a_size_says_so(run, declared, length, limit, turns):
    text = f"""g (float[{declared}] x) => (float[M] y, int64[T] sizes) {{
        y, sizes = Loop<body = b (int64 i, bool go, float[K] v) => (bool more, float[L] w, int64 size) {{
            w = Concat<axis=0>(v, v) size = Size(w) more = Less(size, limit) }}>(n, "", x) }}"""
    y, sizes = run(parse(text, n=i64(6), limit=i64(limit)), {"x": np.ones(length, f32)})
    assert y.shape == (length << turns,)
    assert sizes.tolist() == [length << turn for turn in range(1, turns + 1)]


@pytest.mark.parametrize("constant", [False, True])
def test_nested_loops_capture_from_every_level(run, constant):
    text = """g (int64 n, float[N,4] x) => (float[N,4] y) <float zero = {0}> {
        y = Loop<body = outer (int64 i, bool go, float[N,4] v) => (bool more, float[N,4] next) {
            more = Identity(go) t = Tanh(v)
            next = Loop<body = inner (int64 j, bool on, float[N,4] u) => (bool still, float[N,4] r) {
                still = Identity(on) s = ReduceSum<keepdims=0>(u) c = Greater(s, zero)
                r = If<then_branch = a () => (p) { p = Sub(u, x) },
                       else_branch = b () => (q) { m = MatMul(t, w) q = Add(u, m) }>(c) }>(i, "", v)
        }>(n, "", x) }"""
    if constant:
        check(run, parse(text.replace("int64 n, ", ""), w=W[:, :4], n=i64(4)), x=X)
    else:
        check(run, parse(text, w=W[:, :4]), n=4, x=X)


def test_a_size_that_depends_on_data_inside_a_loop(run):
    text = """g (int64 n, float[N] x) => (float[M] y) {
        y = Loop<body = b (int64 i, bool go, float[K] v) => (bool more, float[L] kept) {
            more = Identity(go) mean = ReduceMean(v) above = Greater(v, mean) kept = Compress(v, above)
        }>(n, "", x) }"""
    check(run, parse(text), n=3, x=X.ravel())


def test_a_loop_hands_back_no_feed():
    with stolon.load(parse(GROWING), threads=1) as model:
        assert not np.shares_memory(model.run({"n": 0, "x": X})["y"], X)


@pytest.mark.parametrize("length", ["4", "T"])
@pytest.mark.parametrize("backwards", [0, 1])
def test_scan_along_any_axis(run, length, backwards):
    text = f"""g (float[3] h, float[3,{length}] x, float[{length}] k)
            => (float[3] last, float[3,{length}] y) {{
        last, y = Scan<num_scan_inputs=2, scan_input_axes=[-1,0], scan_input_directions=[{backwards},0],
            scan_output_axes=[1], scan_output_directions=[{backwards}],
            body = b (float[3] s, float[3] v, float f) => (float[3] t, float[3] o) {{
                m = Mul(s, f) t = Add(m, v) o = Sub(t, h) }}>(h, x, k) }}"""
    check(run, parse(text), h=X[:, 0].copy(), x=X, k=X[1])


def test_scan_over_nothing(run):
    text = """g (float[4] h, float[T,4] x) => (float[4] last, float[T,4] y) {
        last, y = Scan<num_scan_inputs=1, body = b (s, v) => (t, o) { t = Add(s, v) o = Neg(t) }>(h, x) }"""
    assert_close(run(parse(text), {"h": X[0], "x": X[:0]}), [X[0], X[:0]])


def test_scan_of_opset_8_has_a_batch_and_lengths(run):
    text = """g (int64[2] n, float[2,2] h, float[2,3,2] x) => (float[2,2] last, float[2,3,2] y) {
        last, y = Scan<num_scan_inputs=1, directions=[1],
            body = b (float[2] s, float[2] v) => (float[2] t, float[2] o) { t = Add(s, v) o = Neg(t)
            }>(n, h, x) }"""
    check(run, parse(text, opset=8), n=[3, 2], h=X[:2, :2].copy(), x=X.reshape(2, 3, 2))


def test_a_scan_output_that_changes_its_shape_is_an_error(run):
    text = GROWING.replace("ReduceMax<keepdims=0>(next, axis)", "Neg(next)")
    with pytest.raises(stolon.InputError, match="Loop node 'y': a scan output must keep its shape"):
        run(parse(text), {"n": np.array(2), "x": X})


def test_an_error_in_a_body_names_both_nodes(run):
    text = """g (int64 n, float[3,4] x) => (float[T,4] y) {
        y = Loop<body = b (int64 i, bool go) => (more, row) { more = Identity(go) row = Gather(x, i)
            }>(n, "") }"""
    with pytest.raises(stolon.InputError, match="Loop node 'y': Gather node 'row'"):
        run(parse(text), {"n": np.array(4), "x": X})


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('("", "", x)', '("", "", x, x)', "has 2 outputs, and needs 3"),
        ("float[2] v)", "float[2] v, float u)", "gives 3 values to a graph of 4 inputs"),
        ('("", "", x)', '(x, "", x)', "the trip count must be int64"),
        ("Loop<body", "Loop<trunk", "Loop node 'y' is unsupported"),
        ("Neg(v)", "Concat(v, v)", "Concat node 'w' is invalid"),
    ],
)
def test_a_malformed_loop_is_refused_at_load(old, new, cause):
    with pytest.raises(stolon.ModelError, match=cause):
        stolon.load(parse(ENDLESS.replace(old, new)))


def test_an_endless_loop_honours_the_timeout_and_another_thread():
    class Stopped(Exception):
        pass

    def stop():
        if asked.is_set():
            raise Stopped

    asked = threading.Event()
    with stolon.load(parse(ENDLESS), threads=1) as model:
        with pytest.raises(stolon.Timeout):
            model.run({"x": [1.0, 2.0]}, timeout=0.05)
        threading.Timer(0.05, asked.set).start()
        with pytest.raises(Stopped):
            model._run_until({"x": [1.0, 2.0]}, None, stop)


def test_an_endless_loop_starts_without_onnx_and_honours_ctrl_c(tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(parse(ENDLESS).SerializeToString())
    stolon.load(path).close()
    script = f"""
import signal, sys, threading, stolon
model = stolon.load({str(path)!r}, threads=1)
threading.Timer(1, signal.raise_signal, [signal.SIGINT]).start()
try:
    model.run({{"x": [1.0, 2.0]}})
except KeyboardInterrupt:
    print("onnx" in sys.modules)"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=60, check=True
    )
    assert done.stdout == "False\n"

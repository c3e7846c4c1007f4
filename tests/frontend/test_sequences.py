import numpy as np
import pytest

import stolon
from stolon.loading.onnx_compiler import OnnxCompiler
from tests.helpers.models import assert_close, parse, run_onnxruntime

X = np.random.default_rng(0).standard_normal((5, 4), np.float32)
GROW = """g (int64 n, float[N,4] x) => (seq(float[N,4]) s, float[T,N,4] y) { none = SequenceEmpty()
    s = Loop<body = b (int64 i, bool go, seq(float[N,4]) before) => (bool more, seq(float[N,4]) after) {
        more = Identity(go) k = Cast<to=1>(i) v = Mul(x, k) after = SequenceInsert(before, v) }>(n, "", none)
    y = ConcatFromSequence<axis=0, new_axis=1>(s) }"""


def check(run, text, **feeds):
    assert_close(run(parse(text), feeds), run_onnxruntime(parse(text), feeds))


@pytest.mark.parametrize("rows", ["5", "N"])
@pytest.mark.parametrize(
    "split", ["<keepdims=0>(x)", "(x)", "(x, two)", "(x, parts)", "(x, n)", "<axis=-1, keepdims=0>(x)"]
)
def test_split_to_sequence(run, rows, split):
    text = f"""g (float[{rows},4] x, int64 n) => (seq(float[]) s, int64 count)
            <int64 two = {{2}}, int64[3] parts = {{1,0,4}}> {{
        s = SplitToSequence{split} count = SequenceLength(s) }}"""
    check(run, text, x=X, n=np.array(3))


@pytest.mark.parametrize("position", [-2, -1, 0, 1])
@pytest.mark.parametrize("constant", [False, True])
def test_insert_erase_and_at(run, position, constant):
    text = """g (float[5,4] x, int64 p) => (seq(float[]) more, seq(float[]) fewer, float[5,4] y) {
        a = Neg(x) b = Abs(x) s = SequenceConstruct(x, a)
        more = SequenceInsert(s, b, p) fewer = SequenceErase(s, p) y = SequenceAt(more, p) }"""
    feeds = {"x": X} if constant else {"x": X, "p": np.array(position)}
    model = parse(text.replace(", int64 p", ""), p=np.int64(position)) if constant else parse(text)
    assert_close(run(model, feeds), run_onnxruntime(model, feeds))


def test_a_sequence_of_known_length_costs_nothing():
    text = """g (float[N,4] x) => (float[N,2] y) <int64 two = {2}, int64 first = {0}, int64 last = {-1}> {
        s = SplitToSequence<axis=1>(x, two)
        t = SequenceMap<body = b (float[N,2] v) => (float[N,2] w) { w = Neg(v) }>(s)
        a = SequenceAt(t, first) b = SequenceAt(s, last) y = Mul(a, b) }"""
    with stolon.load(parse(text), threads=1) as model:
        assert_close(model.run({"x": X}).values(), [-X[:, :2] * X[:, 2:]])
        assert (model.summary().kernels, model.summary().host_ops) == (1, [])


def test_a_loop_grows_a_sequence_without_compiling(monkeypatch):
    with stolon.load(parse(GROW), threads=1) as model:
        monkeypatch.delattr(OnnxCompiler, "compile")
        for trips in (1, 30):
            items = [X * np.float32(i) for i in range(trips)]
            assert_close(model.run({"n": trips, "x": X}).values(), [items, np.stack(items)])


@pytest.mark.parametrize("items", [[], [X[0], X[1, :2], X[2, :0]]])
def test_sequence_map_over_an_input(run, items):
    text = """g (seq(float[N]) s, float k) => (seq(float[N]) t, seq(int64[1]) sizes) {
        t, sizes = SequenceMap<body = b (float[N] v, float f) => (float[N] w, int64[1] n) {
            w = Mul(v, f) n = Shape(v) }>(s, k) }"""
    got = run(parse(text), {"s": items, "k": np.array(2, np.float32)})
    assert_close(got, [[2 * x for x in items], [np.array(x.shape) for x in items]])


def test_the_caller_owns_a_sequence_and_its_feed_is_untouched():
    text = "g (seq(float[4]) s) => (seq(float[4]) t) { t = SequenceInsert(s, k) }"
    fed = [X[0].copy()]
    with stolon.load(parse(text, k=X[1]), threads=1) as model:
        assert str(model.inputs[0]) == "sequence of float32[4]"
        for _ in range(2):
            t = model.run({"s": fed})["t"]
            assert_close([t, fed], [[X[0], X[1]], [X[0]]])
            for array in t:
                array[:] = 0


def test_an_optional_input_may_come_and_go():
    text = """g (optional(float[N]) o, float[N] x) => (float[N] y, optional(float[N]) same) {
        has = OptionalHasElement(o) same = Identity(o)
        y = If<then_branch = a () => (p) { v = OptionalGetElement(o) p = Add(x, v) },
               else_branch = b () => (q) { q = Identity(x) }>(has) }"""
    with stolon.load(parse(text), threads=1) as model:
        for given in ({"o": X[1]}, {"o": None}, {}, {"o": X[2]}):
            o = given.get("o")
            assert_close(model.run({"x": X[0], **given}).values(), [X[0] if o is None else X[0] + o, o])


@pytest.mark.parametrize("sign", [1, -1])
def test_an_optional_that_depends_on_data(run, sign):
    text = """g (float x) => (optional(float) y, bool has) <float zero = {0}> { c = Less(zero, x)
        y = If<then_branch = a () => (p) { p = Optional(x) },
               else_branch = b () => (q) { q = Optional<type = float>() }>(c)
        has = OptionalHasElement(y) }"""
    x = np.array(sign, np.float32)
    assert_close(run(parse(text), {"x": x}), [x if sign > 0 else None, np.array(sign > 0)])


@pytest.mark.parametrize(
    ("feeds", "cause"),
    [
        ({"s": X, "p": 0}, "input 's' is a sequence of float32.*takes a list"),
        ({"s": [X[0].astype(np.float64)], "p": 0}, "convert it to float32"),
        ({"s": [X[0]], "p": 1}, "SequenceAt node 'y': position 1 is out of range for a sequence of 1"),
    ],
)
def test_bad_feeds(feeds, cause):
    model = stolon.load(parse("g (seq(float[4]) s, int64 p) => (float[4] y) { y = SequenceAt(s, p) }"))
    with pytest.raises(stolon.InputError, match=cause):
        model.run(feeds)


@pytest.mark.parametrize("node", ["Relu(s)", "SequenceAt(x, x)", "Add(x, s)", "Shape(s)"])
def test_a_sequence_is_no_tensor(node):
    with pytest.raises(stolon.ModelError, match="node 'y'"):
        stolon.load(parse(f"g (float[4] x) => (float[4] y) {{ s = SequenceConstruct(x) y = {node} }}"))


def test_outputs_need_no_declared_type():
    model = parse("g (float[5,4] x) => (float[5,4] y) { a = Neg(x) s = SequenceConstruct(a) y = Relu(a) }")
    for name in "as":
        model.graph.output.add(name=name)
    with stolon.load(model, threads=1) as loaded:
        assert loaded.outputs[1].dtype == np.float32
        assert_close(loaded.run({"x": X}).values(), [np.maximum(-X, 0), -X, [-X]])

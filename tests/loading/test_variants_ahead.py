"""`stolon compile` builds the variants that runs will need, and a run that compiles says why."""

import logging
import subprocess
import sys
from functools import partial

import numpy as np
import onnx
import pytest

import stolon
from stolon.backends.cpu.target import LEVELS, named_target, runnable_targets
from stolon.cache import Cache
from stolon.loading import stalls
from tests.helpers.cli import assert_refused, invoke
from tests.helpers.models import assert_close, load_for, parse, run_onnxruntime

MODEL = "model.onnx"
rng = np.random.default_rng(0)


def noise(*shape):
    return rng.standard_normal(shape, np.float32)


def decoder(condition, inputs=""):
    """One layer of attention, in two branches, as Optimum merges them."""
    attend = """t{0} = Transpose<perm=[0,2,1]>(k{0})  s{0} = MatMul(x, t{0})  p{0} = Softmax(s{0})
                y{0} = MatMul(p{0}, k{0})"""
    text = f"""g (float[B,N,8] x, float[B,P,8] past {inputs}) => (float[B,N,8] y, float[B,T,8] present) {{
        {condition}
        y, present = If(c) <
            then_branch = a () => (float[B,N,8] y1, float[B,T,8] k1) {{
                new = MatMul(x, w)  k1 = Concat<axis=1>(past, new)  {attend.format(1)} }},
            else_branch = b () => (float[B,N,8] y2, float[B,T,8] k2) {{
                k2 = MatMul(x, w)  {attend.format(2)} }}> }}"""
    return parse(text, w=noise(8, 8), zero=np.int64([0]), one=np.int64([1]), rate=np.int64(16000))


def step(new, past, **others):
    return {"x": noise(1, new, 8), "past": noise(1, past, 8)} | {k: np.array(v) for k, v in others.items()}


MERGED = decoder("c = Identity(warm)", ", bool[1] warm")
SUM = parse("g (float[N] a, float[M] b) => (float[?] y) { y = Add(a, b) }")
BROADCAST = {"a": noise(3), "b": noise(1)}
LOOP = parse("""g (int64 n, float[N] a, float[M] b) => (float[?] y) <bool go = {1}> {
    y = Loop(n, go, a) <body = turn (int64 i, bool c, float[?] s) => (bool d, float[?] t) {
        t = Add(s, b)  d = Identity(c) }> }""")
REDUCE = parse("g (float[2,3] x, int64[1] axes) => (float[?,?] y) { y = ReduceSum(x, axes) }")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STOLON_CACHE_DIR", str(tmp_path / "cache"))
    caplog.set_level(logging.INFO, "stolon")


@pytest.fixture
def compile_ahead(capfd):
    def run(model, *flags):
        onnx.save(model, MODEL)
        return invoke(capfd, "compile", MODEL, *flags)

    return run


def compiled_by(model, runs, load=stolon.load):
    """How many programs the runs add to the cache. Their results must be right."""
    before = Cache().info().entries
    with load(MODEL) as loaded:
        for feeds in runs:
            assert_close(loaded.run(feeds).values(), run_onnxruntime(model, feeds))
    return Cache().info().entries - before


@pytest.mark.parametrize(
    ("model", "runs", "variants"),
    [
        pytest.param(
            MERGED,
            [step(5, 0, warm=[False]), step(1, 5, warm=[True]), step(2, 6, warm=[True])],
            2,
            id="a flag",
        ),
        pytest.param(
            decoder("c = Equal(sr, rate)", ", int64 sr"),
            [step(2, 3, sr=8000), step(2, 3, sr=16000)],
            2,
            id="a rate",
        ),
        pytest.param(
            decoder("p = Shape<start=1, end=2>(past)  c = Greater(p, zero)"),
            [step(5, 0), step(1, 5)],
            2,
            id="an empty cache",
        ),
        pytest.param(
            decoder("n = Shape<start=1, end=2>(x)  m = Equal(n, one)  c = Not(m)"),
            [step(5, 3), step(1, 8)],
            2,
            id="a single token",
        ),
        pytest.param(
            decoder(
                "p = Shape<start=1, end=2>(past)  f = Greater(p, zero)  c = And(f, warm)", ", bool[1] warm"
            ),
            [step(5, past, warm=[warm]) for past in (0, 3) for warm in (False, True)],
            None,
            id="both",
        ),
        pytest.param(SUM, [{"a": noise(3), "b": noise(3)}], 1, id="nothing to choose"),
    ],
)
def test_compile_builds_the_variants_that_the_guards_point_to(compile_ahead, caplog, model, runs, variants):
    assert compile_ahead(model).status == 0
    entries = Cache().info().entries
    assert variants in (entries, None)
    assert compiled_by(model, runs) == 0
    assert compile_ahead(model).status == 0
    assert (Cache().info().entries, caplog.messages) == (entries, [])


def test_a_question_mark_is_no_name_that_two_axes_share(caplog):
    model = parse("g (float[H,W] x) => (float[?,?] y) { y = Relu(x) }")
    for axis in model.graph.input[0].type.tensor_type.shape.dim:
        axis.dim_param = "?"
    assert stolon.load(model).run({"x": noise(2, 3)})["y"].shape == (2, 3)
    assert caplog.messages == []


def test_a_branch_that_cannot_be_compiled_does_not_fail_the_command(compile_ahead):
    model = parse("""g (float[2] x, bool c) => (float[2] y) <float[3] three = {1, 2, 3}> {
        y = If(c) <then_branch = a () => (float[2] p) { p = Neg(x) },
                   else_branch = b () => (float[2] q) { q = Add(x, three) }> }""")
    assert compile_ahead(model).status == 0
    with stolon.load(MODEL) as loaded:
        assert loaded.run({"x": [1.0, 2.0], "c": True})["y"].tolist() == [-1, -2]
        with pytest.raises(stolon.InputError, match="do not broadcast"):
            loaded.run({"x": [1.0, 2.0], "c": False})


@pytest.mark.parametrize(
    ("model", "samples"),
    [
        pytest.param(SUM, [BROADCAST, {"a": noise(1), "b": noise(3)}], id="sizes"),
        pytest.param(REDUCE, [{"x": noise(2, 3), "axes": np.array([axis])} for axis in (0, 1)], id="values"),
        pytest.param(LOOP, [BROADCAST | {"n": np.array(3)}], id="a body"),
    ],
)
def test_runs_on_the_samples_compile_nothing(compile_ahead, caplog, model, samples):
    for number, sample in enumerate(samples):
        np.savez(f"{number}.npz", **sample)
    outcome = compile_ahead(model, *(f"--inputs={number}.npz" for number in range(len(samples))))
    assert (outcome.status, outcome.err, caplog.messages) == (0, "", [])
    assert compiled_by(model, samples) == 0


def test_a_sample_may_be_only_shapes_and_is_compiled_for_the_target(compile_ahead):
    level = next(name for name in reversed(LEVELS) if named_target(name) in runnable_targets())
    assert compile_ahead(SUM, "--shape", "a=3", "--shape", "b=1", "--target", level).status == 0
    assert compiled_by(SUM, [BROADCAST], partial(load_for, targets=[named_target(level)], threads=1)) == 0


def test_samples_need_a_target_that_runs_here(compile_ahead):
    level = next(name for name in LEVELS if named_target(name) not in runnable_targets())
    assert compile_ahead(MERGED, "--target", level).status == 0
    assert Cache().info().entries == 2
    assert_refused(compile_ahead(SUM, "--shape", "a=3", "--target", level), f"cannot run code for {level}")


@pytest.mark.parametrize(
    ("model", "feeds", "what", "cause"),
    [
        (
            SUM,
            BROADCAST,
            "model",
            "assumed that b.shape[0] == a.shape[0], but a.shape[0] is 3 and b.shape[0] is 1",
        ),
        (MERGED, step(5, 0, warm=[False]), "model", "assumed that warm[0] != 0, but warm[0] is 0"),
        (REDUCE, {"x": noise(2, 3), "axes": [1]}, "model", "values that only a run can give"),
        (LOOP, BROADCAST | {"n": 3}, "a branch or a loop in model", "(the body's input 3).shape[0] is 1"),
        (
            parse("g (float[2] x, float[2] w) => (float[2] y) { y = Add(x, w) }", w=noise(2)),
            {"x": noise(2), "w": noise(2)},
            "model",
            "no code for feeds that replace 'w'",
        ),
        (
            parse("""g (float[N] x, float[M] b) => (float[?] y) <float zero = {0}> {
                m = Greater(x, zero)  [pick] kept = Compress(x, m)  y = Add(kept, b) }"""),
            {"x": [1.0, -1.0], "b": noise(3)},
            "model",
            "(a value for Compress node 'pick')[0] is 1",
        ),
    ],
    ids=["sizes", "a flag", "an axis", "a body", "an initializer", "a count"],
)
def test_a_run_that_compiles_says_why_and_only_then(caplog, model, feeds, what, cause):
    onnx.save(model, MODEL)
    stolon.load(MODEL).run(feeds)
    assert any(f"s to compile {what}, since" in x and cause in x for x in caplog.messages), caplog.messages
    assert all("stolon compile --inputs" in message for message in caplog.messages)
    caplog.clear()
    stolon.load(MODEL).run(feeds)
    assert caplog.messages == []


def test_a_short_wait_is_no_warning(caplog, monkeypatch):
    monkeypatch.setattr(stalls, "NOTICEABLE_SECONDS", float("inf"))
    stolon.load(SUM).run(BROADCAST)
    assert [record.levelname for record in caplog.records] == ["INFO"]


def test_a_noticeable_wait_is_printed_by_default():
    onnx.save(SUM, MODEL)
    code = f"""import stolon, stolon.loading.stalls as stalls; stalls.NOTICEABLE_SECONDS = 0
stolon.load({MODEL!r}).run({{"a": [1.0, 2.0], "b": [1.0]}})"""
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stderr
    assert printed.startswith("a run waited")

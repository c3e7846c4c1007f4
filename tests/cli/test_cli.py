"""The command line, on small models."""

import json
import math
import re
import subprocess
import sys
import tracemalloc
from functools import partial
from html.parser import HTMLParser
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
import typer
from numpy.testing import assert_array_equal

from stolon import load
from stolon.cli import saving, tools
from stolon.cli.app import app, main
from stolon.cli.timing.engine import TimingJob, start
from stolon.cli.timing.race import Timing, relative_error, speedup
from stolon.core.errors import StolonError
from tests.helpers.cli import (
    GRAPH,
    IDS,
    MODEL,
    Outcome,
    X,
    Y,
    assert_refused,
    invoke,
    save_graph,
    saved_output,
)
from tests.helpers.runtime import in_a_new_process


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STOLON_CACHE_DIR", str(tmp_path / "cache"))
    onnx.save(onnx.parser.parse_model(GRAPH), MODEL)


@pytest.fixture
def stolon(capfd):
    return partial(invoke, capfd)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "store",
    [np.asarray, np.asfortranarray, lambda array: array.astype(array.dtype.newbyteorder(">"))],
    ids=["plain", "fortran", "big-endian"],
)
def test_run_reads_any_layout(stolon, save, store):
    save("my données.npz", x=store(X), ids=store(IDS))
    outcome = stolon("run", MODEL, "--inputs", "my données.npz", "-o", "out.npz")
    assert outcome == (0, "y: float32[2, 3]\n", "wrote out.npz\n")
    assert_array_equal(saved_output(), Y, strict=True)


def test_run_converts_widths_and_says_so(stolon):
    np.save("x=1.npy", X.astype(">f8"))
    np.save("ids.npy", IDS.astype(np.int32))
    outcome = stolon("run", MODEL, "--input", "x=x=1.npy", "--input", "ids=ids.npy", "-o", "out.npz")
    assert "'x' from float64 to float32" in outcome.err
    assert "'ids' from int32 to int64" in outcome.err
    assert_array_equal(saved_output(), Y, strict=True)


def test_run_prints_the_outputs_that_it_does_not_save(stolon):
    np.savez("in.npz", x=X, ids=IDS)
    outcome = stolon("run", MODEL, "--inputs", "in.npz", "--threads", "1", "--no-fallback")
    assert outcome == (0, f"y: float32[2, 3]\n{Y}\n", "")


def test_run_generates_inputs_and_says_so(stolon):
    outcome = stolon("run", MODEL, "-o", "out.npz")
    assert "generated input 'x': float32[1, 64]" in outcome.err
    assert "generated input 'ids': int64[1, 64]" in outcome.err
    assert_array_equal(np.floor(saved_output()), np.full((1, 64), 20))


@pytest.mark.parametrize(
    "shape", ["2x5", "2X5", "2 x 5", "2\N{MULTIPLICATION SIGN}5", "2*5", "2,5", "(2, 5)", "[2,5]"]
)
def test_one_shape_sizes_the_inputs_that_share_its_dimensions(stolon, shape):
    assert stolon("run", MODEL, "--shape", f"x={shape}").out.startswith("y: float32[2, 5]")


def test_beside_files_an_input_is_generated_only_on_request(stolon):
    np.save("x.npy", X)
    assert_refused(stolon("run", MODEL, "--input", "x=x.npy"), "ids")
    stolon("run", MODEL, "--input", "x=x.npy", "--shape", "ids=2x3", "-o", "out.npz")
    assert_array_equal(saved_output(), X + 20)


@pytest.mark.parametrize(
    ("feeds", "cause"),
    [
        ({"ids": IDS + 0.5}, "'ids' must be int64, but its file holds float64"),
        ({"ids": np.full((2, 3), 2**63, np.uint64)}, f"cannot hold its value {2**63}"),
        ({"x": np.full((2, 3), 1e300)}, "cannot hold its value 1e+300"),
        ({"x": X.astype(object)}, "cannot read 'x' in in.npz: object arrays"),
        ({"typo": X}, "typo"),
    ],
)
def test_run_refuses_wrong_arrays(stolon, feeds, cause):
    np.savez("in.npz", **{"x": X, "ids": IDS} | feeds)
    assert_refused(stolon("run", MODEL, "--inputs", "in.npz"), cause)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--inputs", "absent.npz"], "cannot read absent.npz: No such file"),
        (["--inputs", MODEL], "neither a .npy nor a .npz"),
        (["--inputs", "cut.npz"], "cannot read cut.npz"),
        (["--inputs", "x.npy"], "one unnamed array"),
        (["--input", "x.npy"], "NAME=FILE.npy"),
        (["--input", "x=in.npz"], "--inputs"),
        (["--shape", "2x3"], "NAME=1x128"),
        (["--shape", "x=2xx3"], "NAME=1x128"),
        (["--shape", "x=-1x3"], "NAME=1x128"),
        (["--shape", "x=1,024"], "NAME=1x128"),
        (["--shape", "x=1x16,384"], "NAME=1x128"),
        (["--shape", "x=batch,3"], "NAME=1x128"),
        (["--shape", "x=2x3,ids=2x3"], "give each its own --shape"),
        (["--shape", "z=2x3"], "['x', 'ids']"),
        (["--shape", f"x={10**17}x{10**17}"], "cannot generate input 'x'"),
        (["--inputs", "in.npz", "--shape", "x=1x3"], "--shape says (1, 3)"),
    ],
)
def test_run_refuses_wrong_flags(stolon, flags, cause):
    np.save("x.npy", X)
    np.savez("in.npz", x=X, ids=IDS)
    Path("cut.npz").write_bytes(Path("in.npz").read_bytes()[:100])
    assert_refused(stolon("run", MODEL, *flags), cause)


def test_any_output_can_be_saved_without_pickle():
    outputs = {"file": X, "text": np.array(["a", "é"], object), "a/b": X.astype(ml_dtypes.bfloat16)}
    saving.write(Path("out.npz"), outputs)
    with np.load("out.npz", allow_pickle=False) as saved:
        assert {name: saved[name].tolist() for name in saved} == {
            name: array.tolist() for name, array in outputs.items()
        }


def run_in_batches(stolon, size, *flags):
    return stolon("run", MODEL, "--inputs", "in.npz", "-o", "out.npz", "--batch-size", str(size), *flags)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("size", [1, 4, 5, 10, 99])
def test_batches_join_to_the_whole_result(stolon, save, size):
    x, ids = np.arange(30).reshape(10, 3).astype(">f8"), np.tile(IDS, (5, 1))
    save("in.npz", x=x, ids=ids)
    outcome = run_in_batches(stolon, size)
    assert outcome[:2] == (0, "y: float32[10, 3]\n")
    assert "10/10 rows" in outcome.err
    assert outcome.err.count("from float64 to float32") == 1
    assert_array_equal(saved_output(), (x + 10 * (ids + 1)).astype(np.float32), strict=True)


@pytest.mark.parametrize(
    ("declared", "shape", "flags"),
    [("", (), []), ("[3]", (3,), []), ("[n]", (3,), []), ("[m]", (3,), ["--whole", "w"])],
)
def test_an_input_with_no_batch_axis_goes_whole_into_every_batch(stolon, declared, shape, flags):
    save_graph(f"(float[b, n] x, float{declared} w) => (float[b, n] y) {{ y = Mul(x, w) }}")
    x, w = np.random.default_rng(0).random((3, 3), np.float32), np.full(shape, 2, np.float32).cumsum()
    np.savez("in.npz", x=x, w=w.reshape(shape))
    assert "'w' goes whole" in run_in_batches(stolon, 1, *flags).err
    assert_array_equal(saved_output(), x * w)


def test_a_fixed_batch_size_must_divide_the_rows(stolon):
    save_graph("(float[2, 3] x) => (float[2, 3] y) { y = Neg(x) }")
    np.savez("in.npz", x=np.vstack([X, Y]))
    run_in_batches(stolon, 2)
    assert_array_equal(saved_output(), -np.vstack([X, Y]))
    assert_refused(run_in_batches(stolon, 4), "exactly 2 rows")
    np.savez("in.npz", x=np.vstack([X, Y[:1]]))
    assert_refused(run_in_batches(stolon, 2), "exactly 2 rows")


def test_text_of_any_width_is_joined(stolon):
    save_graph("(string[b] x) => (string[b] y) { y = Identity(x) }")
    np.savez("in.npz", x=["a", "", "the longest", "é"])
    run_in_batches(stolon, 1)
    assert saved_output().tolist() == ["a", "", "the longest", "é"]


@pytest.mark.parametrize(
    ("feeds", "cause"),
    [
        ({"ids": IDS[:1]}, "differ in their rows"),
        ({"x": X[:0], "ids": IDS[:0]}, "no rows"),
        ({"x": np.float32(1), "ids": np.array(1)}, "no input has a batch axis"),
        ({"x": np.asfortranarray(X)}, "Fortran order"),
        ({"x": X * np.array([[1], [1e300]])}, "cannot hold its value"),
        ({"ids": IDS + np.array([[0], [9]])}, "out of range"),
    ],
)
def test_a_failed_stream_leaves_the_old_output(stolon, feeds, cause):
    np.savez("in.npz", **{"x": X, "ids": IDS} | feeds)
    Path("out.npz").write_text("old")
    assert_refused(run_in_batches(stolon, 1), cause)
    assert Path("out.npz").read_text() == "old"
    assert {path.name for path in Path().iterdir()} == {MODEL, "cache", "in.npz", "out.npz"}


@pytest.mark.parametrize(
    "body",
    [
        "y = Transpose(x)",  # square by chance
        "y = ReduceMax<keepdims = 0>(x)",
        "t = Transpose(x)  y = MatMul(x, t)",  # narrower in the last batch
    ],
)
def test_outputs_that_do_not_follow_the_rows_are_refused(stolon, body):
    save_graph(f"(float[b, 3] x) => (float[] y) {{ {body} }}")
    np.savez("in.npz", x=np.ones((7 if "MatMul" in body else 6, 3), np.float32))
    assert_refused(run_in_batches(stolon, 3), "cannot join output 'y'")


def test_a_stream_notices_a_file_that_is_cut_short(stolon):
    save_graph("(float[b, 3] x) => (float[b, 3] y) { y = Neg(x) }")
    np.save("x.npy", X)
    Path("in.npz").write_bytes(Path("x.npy").read_bytes()[:-1])
    assert_refused(run_in_batches(stolon, 1), "ends before")


def peak_of_a_stream():
    def stolon(*arguments):
        with pytest.raises(SystemExit, match="0"):
            main(arguments)

    run_in_batches(stolon, 2)  # which imports all that it needs
    tracemalloc.start()
    run_in_batches(stolon, 2)
    return tracemalloc.get_traced_memory()[1]


def test_a_stream_holds_only_a_few_batches(stolon):
    save_graph("(float[b, n] x) => (float[b, n] y) { y = Neg(x) }")
    x = np.arange(2**23, dtype=np.float32).reshape(128, -1)
    np.savez("in.npz", x=x)
    stolon("compile", MODEL)
    assert in_a_new_process(peak_of_a_stream) < x.nbytes / 4
    assert_array_equal(saved_output(), -x)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--batch-size", "2"], "needs input files and -o"),
        (["--whole", "x"], "needs --batch-size"),
        (["-o", "absent/out.npz"], "cannot write absent/out.npz"),
        (["-o", "."], "it is a folder"),
        (["--profile", "absent/trace.json"], "cannot write absent/trace.json"),
    ],
)
def test_run_refuses_flags_that_cannot_work(stolon, flags, cause):
    assert_refused(stolon("run", MODEL, *flags), cause)


def test_a_sequence_is_printed_but_not_saved(stolon):
    save_graph("(float[2] x) => (seq(float[2]) y) { y = SequenceConstruct(x, x) }")
    assert stolon("run", MODEL).out.startswith("y: sequence of float32[2]\n[array(")
    assert_refused(stolon("run", MODEL, "-o", "out.npz"), "only tensors")


def test_a_sequence_is_fed_only_from_python(stolon):
    save_graph("(seq(float[2]) x) => (int64 y) { y = SequenceLength(x) }")
    assert_refused(stolon("run", MODEL), "only Python can feed")


@pytest.mark.parametrize("name", list(typer.main.get_command(app).commands))
def test_help_is_shown_with_its_brackets(stolon, name):
    outcome = stolon(name, "--help")
    assert outcome.status == 0
    for parameter in typer.main.get_command(app).commands[name].params:
        for word in re.findall(r"\S*\[\S*", parameter.help or ""):
            assert word.replace("\\", "") in outcome.out


def test_version(stolon):
    assert re.fullmatch(r"stolon \d+\.\d+\S*\n", stolon("--version").out)


def test_run_writes_a_profile(stolon):
    assert "1 runs" in stolon("run", MODEL, "--profile", "trace.json").err
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert {event["name"] for event in events if event.get("cat") == "kernel"} <= {"pick", "add"}
    assert any(event.get("cat") == "kernel" for event in events)


def test_devices(stolon):
    cpu, *others = stolon("devices").out.splitlines()
    assert re.fullmatch(r"cpu  .+, (128|256|512)-bit vectors, \d+ cores?", cpu)
    assert all(re.fullmatch(r"(cuda|opencl)(:\d+  .+|  not available: .+)", line) for line in others)
    assert {line[:4] for line in others} == {"cuda", "open"}


CHAIN = """(float[n, n] x) => (float[n, n] y) {
    a = MatMul(x, x)  b = MatMul(a, a)  c = MatMul(b, a)  y = MatMul(c, c)
}"""


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.structure, self.text = [], ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.structure += [tag, *(name for name, _ in attributes)]

    def handle_data(self, data):
        self.text += data


def test_names_stay_text_in_a_report(stolon):
    hostile = "\"'></title></svg></style><script>alert(1)</script><img src=x onerror=alert(1)>&amp;<!--"
    save_graph(CHAIN)
    model = onnx.load(MODEL)
    for number, node in enumerate(model.graph.node):
        node.name = f"{hostile}{number}"
    model.graph.input[0].name = model.graph.node[0].input[0] = model.graph.node[0].input[1] = hostile
    onnx.save(model, "<img src=x>.onnx")
    assert stolon("inspect", "<img src=x>.onnx", "--html", "report.html").status == 0
    page = Page("report.html")
    assert page.structure.count("rect") == 3
    assert not {"script", "img", "src", "href", "onerror"} & set(page.structure)
    for text in (
        "<img src=x>.onnx",
        f"{hostile}: float32[1, 1]",
        f"4 B · {hostile}0 (MatMul)",
        f"{hostile}3",
    ):
        assert text in page.text


def test_a_model_without_kernels_has_a_report(stolon):
    save_graph("(float[2] x) => (float[2] y) { y = Identity(x) }")
    assert stolon("inspect", MODEL, "--html", "report.html").status == 0
    assert "No kernel ran" in Page("report.html").text


def test_a_report_has_the_true_sizes_and_flops():
    save_graph(CHAIN)
    with load(MODEL, threads=1) as model:
        kernels = tools.time_kernels(model, {"x": np.ones((32, 32), np.float32)}, runs=3)
        (arena,) = tools.memory_plans(model)
    assert sum(kernel.flops for kernel in kernels) == 4 * 2 * 32**3
    assert kernels == sorted(kernels, key=lambda kernel: -kernel.seconds)
    assert sorted(buffer.offset for buffer in arena.buffers) == [0, 4096, 8192]
    assert arena.height == arena.lower_bound == 3 * 4096


def test_every_turn_of_a_native_loop_is_counted():
    save_graph("(float[t, 1, 8] x, float[1, 8, 8] w) => (float[] y) { y = RNN<hidden_size = 8>(x, w, w) }")
    feeds = {"x": np.ones((20, 1, 8), np.float32), "w": np.ones((1, 8, 8), np.float32)}
    with load(MODEL, threads=1) as model:
        assert sum(kernel.flops for kernel in tools.time_kernels(model, feeds, runs=1)) == 20 * 2 * (
            2 * 8 * 8
        )


def test_an_error_is_a_message_without_a_traceback():
    command = [sys.executable, "-m", "stolon", "run", "absent.onnx"]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert_refused(Outcome(process.returncode, process.stdout, process.stderr), "absent.onnx")
    assert "Traceback" not in process.stderr


def test_inspect_shows_the_signature(stolon):
    assert "ids: int64[batch, length]" in stolon("inspect", MODEL).out
    save_graph("(float[2] x) => (seq(float[2]) y) { y = SequenceConstruct(x, x) }")
    assert "y: sequence of float32[2]" in stolon("inspect", MODEL).out


def test_inspect_as_json(stolon):
    summary = json.loads(stolon("inspect", MODEL, "--shape", "x=2x5", "--json").out)
    assert summary["inputs"][0] == {"name": "x", "dtype": "float32", "shape": ["batch", "length"]}
    assert summary["output_shapes"] == {"y": [2, 5]}
    assert summary["kernels"] >= 1


def test_inspect_shows_the_ir_and_the_assembly(stolon):
    assert "gather" in stolon("inspect", MODEL, "--ir").out.lower()
    assert "ret" in stolon("inspect", MODEL, "--assembly", "*").out
    assert_refused(stolon("inspect", MODEL, "--ir", "--json"), "only one of")


def test_inspect_shows_host_calls_between_segments(stolon):
    save_graph("(float[n] x) => (int64[1, k] y) { [up] e = Exp(x) [where] i = NonZero(e) y = Neg(i) }")
    lines = stolon("inspect", MODEL, "--launches").out.splitlines()
    assert lines[:2] == ["program(slot0: float32[in0.0])", "  segment on cpu"]
    assert sum("= host." in line and "'where'" in line for line in lines) == 1
    assert lines.count("  segment on cpu") == 2


def test_compile_fills_the_cache_and_clear_empties_it(stolon):
    assert "entries  0" in stolon("cache").out
    assert stolon("compile", MODEL).status == 0
    assert "entries  0" not in stolon("cache", "info").out
    assert stolon("cache", "clear").out.startswith("freed")
    assert "entries  0" in stolon("cache").out


def test_demo_pairs_the_sentences_that_mean_the_same(stolon):
    outcome = stolon("demo")
    rows = [line.split() for line in outcome.out.splitlines() if "1.00" in line.split()[-4:]]
    similarities = np.array([row[-4:] for row in rows[:4]], float)
    assert (similarities - np.eye(4)).argmax(axis=1).tolist() == [1, 0, 3, 2]
    assert "latency" in outcome.out
    assert "MiB" in outcome.out


def test_bench_alone(stolon):
    assert " ms" in stolon("bench", MODEL, "--rounds", "1", "--threads", "1").out


def test_bench_against_a_peer(stolon):
    outcome = stolon("bench", MODEL, "--against", "onnxruntime", "--rounds", "2", "--threads", "1", "--json")
    ours, theirs = json.loads(outcome.out)["engines"].values()
    assert len(ours["rounds_ms"]) == len(theirs["rounds_ms"]) == 2
    assert ours["peak_bytes"] > 2**20
    assert theirs["error"] == 0


def test_bench_names_the_engines_that_it_knows(stolon):
    assert_refused(stolon("bench", MODEL, "--against", "abacus"), "onnxruntime, openvino")


def test_an_engine_that_fails_is_named():
    job = TimingJob("absent.onnx", {}, {"threads": 1})
    with pytest.raises(StolonError, match=r"onnxruntime failed: .*absent\.onnx"), start("onnxruntime", job):
        pass


def test_speedups_pair_the_rounds():
    assert speedup(Timing([1, 10, 4], 0), Timing([2, 20, 4], 0)) == 2


@pytest.mark.parametrize(
    ("actual", "error"),
    [([3, 4, np.nan], 0), ([3, 5, np.nan], 0.2), ([3, 4, 0], math.inf), ([3, 4], math.inf)],
)
def test_relative_error(actual, error):
    assert relative_error([np.array(actual)], [np.array([3, 4, np.nan])]) == pytest.approx(error)


def test_relative_error_looks_inside_sequences_and_maps():
    expected = [[np.ones(1), np.ones(2)], [{"cat": 3.0, "dog": 4.0}], None]
    assert relative_error(expected, expected) == 0
    assert relative_error([expected[0], [{"dog": 5.0, "cat": 3.0}], None], expected) == pytest.approx(0.2)
    assert relative_error([expected[0][:1], *expected[1:]], expected) == math.inf
    assert relative_error([expected[0], [{"cat": 3.0}], None], expected) == math.inf

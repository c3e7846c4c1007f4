"""The command line, on small models."""

import json
import math
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

from stolon.cli import arrays
from stolon.cli.app import main
from stolon.cli.timing.engine import Job, start
from stolon.cli.timing.race import Timing, relative_error, speedup
from stolon.core.errors import StolonError

MODEL = "my modèle.onnx"
GRAPH = """
<ir_version: 9, opset_import: ["" : 18]>
lookup (float[batch, length] x, int64[batch, length] ids) => (float[batch, length] y)
<float[3] table = {10, 20, 30}>
{
    [pick] picked = Gather(table, ids)
    [add] y = Add(x, picked)
}
"""
X = np.array([[0, 1, 2], [3, 4, 5]], np.float32)
IDS = np.array([[0, 1, 2], [2, 1, 0]])
Y = np.array([[10, 21, 32], [33, 24, 15]], np.float32)


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STOLON_CACHE_DIR", str(tmp_path / "cache"))
    onnx.save(onnx.parser.parse_model(GRAPH), MODEL)


@pytest.fixture
def stolon(capfd):
    def invoke(*arguments):
        with pytest.raises(SystemExit) as exited:
            main(arguments)
        return Outcome(exited.value.code, *capfd.readouterr())

    return invoke


def saved_output():
    with np.load("out.npz") as archive:
        return archive["y"]


def assert_refused(outcome, cause):
    assert (outcome.status, outcome.out) == (1, "")
    assert outcome.err.splitlines()[-1].startswith("error: ")
    assert cause in outcome.err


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


@pytest.mark.parametrize("shape", ["2x5", "2X5", "2,5", "(2, 5)", "[2, 5]"])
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
        ({"x": X.astype(object)}, "cannot read in.npz: Object arrays"),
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
    arrays.write(Path("out.npz"), outputs)
    with np.load("out.npz", allow_pickle=False) as saved:
        assert {name: saved[name].tolist() for name in saved} == {
            name: array.tolist() for name, array in outputs.items()
        }


def test_an_error_is_a_message_without_a_traceback():
    command = [sys.executable, "-m", "stolon", "run", "absent.onnx"]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert_refused(Outcome(process.returncode, process.stdout, process.stderr), "absent.onnx")
    assert "Traceback" not in process.stderr


def test_inspect_shows_the_signature(stolon):
    assert "ids: int64[batch, length]" in stolon("inspect", MODEL).out


def test_inspect_as_json(stolon):
    summary = json.loads(stolon("inspect", MODEL, "--shape", "x=2x5", "--json").out)
    assert summary["inputs"][0] == {"name": "x", "dtype": "float32", "shape": ["batch", "length"]}
    assert summary["output_shapes"] == {"y": [2, 5]}
    assert summary["kernels"] >= 1


def test_inspect_shows_the_ir_and_the_assembly(stolon):
    assert "gather" in stolon("inspect", MODEL, "--ir").out.lower()
    assert "ret" in stolon("inspect", MODEL, "--assembly", "*").out
    assert_refused(stolon("inspect", MODEL, "--ir", "--json"), "only one of")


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
    job = Job("absent.onnx", {}, {"threads": 1})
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

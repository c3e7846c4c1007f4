"""Files, paths and sizes as people have them and type them, in a shell and in Python."""

import gzip
import json
import os
import subprocess
import sys
import zipfile
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

from stolon import InputError, ModelError, StolonError, load
from stolon.core.sizes import parse_size
from tests.helpers.cli import GRAPH, IDS, MODEL, X, Y, assert_refused, invoke, save_graph, saved_output
from tests.helpers.models import parse
from tests.helpers.small_run import files_limited_to

NEGATE = "(float[b, n] x) => (float[b, n] y) { y = Neg(x) }"
W = np.arange(9, dtype=np.float32).reshape(3, 3)
WEIGHTS = "poids d'été.bin"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 90387606\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx.parser.parse_model(GRAPH), MODEL)
    np.savez("in.npz", x=X, ids=IDS)


@pytest.fixture
def stolon(capfd):
    return partial(invoke, capfd)


def save_with_external_weights(path):
    model = parse("g (float[b, 3] x) => (float[b, 3] y) { h = MatMul(x, w)  y = MatMul(h, v) }", w=W, v=-W)
    onnx.save(model, MODEL, save_as_external_data=True, location=WEIGHTS, size_threshold=0)
    Path(MODEL).rename(path)
    Path(WEIGHTS).rename(Path(path).with_name(WEIGHTS))


def save_identity(dtype, shape, name="x"):
    kind = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    ports = [[onnx.helper.make_tensor_value_info(each, kind, shape)] for each in (name, "y")]
    graph = onnx.helper.make_graph([onnx.helper.make_node("Identity", [name], ["y"])], "g", *ports)
    onnx.save(onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 21)]), MODEL)


def contents():
    return {path.name: path.is_file() and path.read_bytes() for path in Path().iterdir()}


# Paths


@pytest.fixture(
    params=["mes données [1] 50% ?", os.fsdecode(b"latin-1 \xe9t\xe9")], ids=["accents", "no-utf-8"]
)
def home(request, tmp_path, monkeypatch):
    """A home folder with an awkward name, a model, its data and the cache."""
    (home := tmp_path / request.param).mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("STOLON_CACHE_DIR", "~/mon caché")
    save_with_external_weights(home / MODEL)
    np.savez(home / "entrée 1.npz", x=X)
    np.savez(home / "à lire.npz", x=X, target=[0, 2])
    return home


def test_every_command_takes_awkward_paths(stolon, home):
    model, inputs = f"~/{MODEL}", "~/entrée 1.npz"
    assert stolon("compile", model).out.startswith(f"compiled {model}")
    assert "entries  1" in stolon("cache").out
    assert list((home / "mon caché").iterdir())
    for flags in ([], ["--batch-size", "1"]):
        stolon("run", model, "--inputs", inputs, "-o", "~/é 1.npz", "--profile", "~/é 1.json", *flags)
        with np.load(home / "é 1.npz") as saved:
            assert_array_equal(saved["y"], X @ W @ -W)
        assert json.loads((home / "é 1.json").read_text())["traceEvents"]
        (home / "é 1.npz").unlink()
    assert stolon("inspect", f"{home.name}/{MODEL}", "--inputs", inputs, "--html", "~/é 1.html").status == 0
    assert MODEL in (home / "é 1.html").read_text("utf-8")
    assert stolon("cache", "clear").status == 0


def test_training_takes_awkward_paths(stolon, home):
    command = "train", f"~/{MODEL}", "~/à lire.npz", "-o", "~/réglé 1.onnx", "--threads", "1"
    command += "--checkpoints", "~/étapes 1", "--tensorboard", "~/journal é", "--optimizer", "sgd"
    assert stolon(*command).status == 0
    assert "resumed after step 1" in stolon(*command, "--epochs", "2").err
    assert list((home / "journal é").rglob("events.*"))
    with load("~/réglé 1.onnx", threads=1) as tuned:
        assert 0 < np.abs(tuned.run({"x": X})["y"] - X @ W @ -W).max() < 100


def test_workers_take_awkward_paths(stolon, home):
    arguments = f"{home.name}/{MODEL}", "--inputs", "~/entrée 1.npz", "--threads", "1"
    outcome = stolon("run", *arguments, "--stages", "2", "-o", "out.npz", "--profile", "~/é 1.json")
    assert outcome.status == 0, outcome.err
    assert_array_equal(saved_output(), X @ W @ -W)
    assert json.loads(stolon("bench", *arguments, "--rounds", "1", "--json").out)["engines"]["stolon"]


def test_a_tilde_that_names_no_user_is_part_of_the_name(stolon):
    Path("in.npz").rename("~$in.npz")
    assert stolon("run", MODEL, "--inputs", "~$in.npz", "-o", "~$out.npz").status == 0
    Path("~$out.npz").rename("out.npz")
    assert_array_equal(saved_output(), Y)


def test_a_relative_path_outlives_a_change_of_folder(monkeypatch):
    Path("models").mkdir()
    save_with_external_weights(f"models/{MODEL}")
    with load(f"models/../models/{MODEL}", threads=1) as model:
        monkeypatch.chdir("/")
        assert_array_equal(model.run({"x": X})["y"], X @ W @ -W)


@pytest.mark.parametrize("locale", [{"LC_ALL": "C"}, {"PYTHONIOENCODING": "latin-1"}], ids=["c", "latin-1"])
def test_names_need_not_fit_the_locale(locale):
    save_identity(np.float32, [2, 3], name="入力 é")
    command = [sys.executable, "-m", "stolon", "inspect", MODEL]
    printed = subprocess.run(command, env=os.environ | locale, capture_output=True, check=True).stdout
    assert (
        "入力 é: float32[2, 3]".encode(locale.get("PYTHONIOENCODING", "utf-8"), "backslashreplace") in printed
    )


# Arrays


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("stored", ["<f4", ">f4", ">f8", "<f2"])
def test_an_array_of_three_axes_keeps_its_values(stolon, order, stored):
    save_identity(np.float32, [2, 3, 4])
    np.save("x.npy", (x := np.arange(24, dtype=np.float32).reshape(2, 3, 4)).astype(stored, order=order))
    stolon("run", MODEL, "--input", "x.npy", "-o", "out.npz")
    assert_array_equal(saved_output(), x, strict=True)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("bytes_order", ["<", ">"])
def test_python_takes_what_numpy_loads(order, bytes_order):
    feeds = {
        "x": X.astype(f"{bytes_order}f4", order=order),
        "ids": IDS.astype(f"{bytes_order}i8", order=order),
    }
    np.savez_compressed("in.npz", **feeds)
    np.save("x.npy", feeds["x"])
    with load(MODEL, threads=1) as model, np.load("in.npz") as archive:
        assert_array_equal(model.run(archive)["y"], Y, strict=True)
        assert_array_equal(model.run(feeds | {"x": np.load("x.npy", mmap_mode="r")})["y"], Y, strict=True)


@pytest.mark.parametrize(
    ("feeds", "cause"),
    [
        ({"x": X.astype(np.float64)}, "but is float64.*convert it to float32"),
        ({"ids": IDS.astype(np.int32)}, "but is int32.*convert it to int64"),
        ({"x": X.astype(object)}, "but is object"),
        ({"x": [[1e300] * 3] * 2}, r"cannot hold its value 1e\+300"),
        ({"ids": [[2**63] * 3] * 2}, f"cannot hold its value {2**63}"),
    ],
)
def test_python_converts_no_array_and_loses_no_number(feeds, cause):
    with load(MODEL, threads=1) as model, pytest.raises(InputError, match=cause):
        model.run({"x": X, "ids": IDS} | feeds)


@pytest.mark.parametrize(
    ("dtype", "stored", "expected"),
    [
        (np.float32, np.array(0.1, ">f8"), np.float32(0.1)),
        (np.float32, np.array([np.inf, np.nan, -1e-60]), [np.inf, np.nan, 0]),
        (np.float32, np.zeros((0, 3)), np.zeros((0, 3))),
        (np.int64, np.array(-7, ">i4"), -7),
        (np.int64, np.array([True, False]), [1, 0]),
        (np.bool_, np.array([1, 0]), [True, False]),
        (ml_dtypes.bfloat16, np.array([1.5, -3.0]), [1.5, -3]),
        (object, np.array(["été", ""], ">U3"), ["été", ""]),
        (object, np.array(["été".encode(), b""]), ["été", ""]),
        (object, np.array("été".encode()), "été"),
    ],
)
def test_a_files_values_survive_conversion(stolon, dtype, stored, expected):
    save_identity(dtype, stored.shape)
    np.save("x.npy", stored)
    assert stolon("run", MODEL, "--inputs", "x.npy", "-o", "out.npz").status == 0
    assert saved_output().shape == stored.shape
    assert_array_equal(saved_output(), expected)


@pytest.mark.parametrize(
    ("dtype", "stored", "cause"),
    [
        (np.float16, np.array(7e4), "cannot hold its value 70000.0"),
        (np.int32, np.array([1, 2**31]), f"cannot hold its value {2**31}"),
        (np.uint8, np.array([-1]), "cannot hold its value -1"),
        (np.bool_, np.array([2]), "cannot hold its value 2"),
        (np.float32, np.array([255], np.uint8), "must be float32, but its file holds uint8"),
        (np.float32, np.array([1j]), "its file holds complex128"),
        (object, np.array(["été".encode("latin-1")]), "not UTF-8"),
        (object, np.array(["été"], object), "object arrays are pickled"),
    ],
)
def test_values_that_would_not_survive_are_refused(stolon, dtype, stored, cause):
    save_identity(dtype, stored.shape)
    np.save("x.npy", stored)
    assert_refused(stolon("run", MODEL, "--inputs", "x.npy"), cause)


@pytest.mark.parametrize("stray", [np.nan, None, b"b"])
@pytest.mark.parametrize("make", [list, partial(np.array, dtype=object)], ids=["list", "array"])
def test_a_column_of_text_holds_only_text(make, stray):
    save_graph("(string[n] x) => (string[n] y) { y = Identity(x) }")
    with load(MODEL, threads=1) as model:
        assert model.run({"x": make(["é", "a\0"])})["y"].tolist() == ["é", "a\0"]
        with pytest.raises(InputError, match=f"takes strings, but holds {stray!r}"):
            model.run({"x": make(["é", stray])})


@pytest.mark.parametrize("name", ["/net/input:0", "a=b", "x.npy", "arr_0", "entrée 1"])
def test_an_input_may_have_any_name(stolon, name):
    save_identity(np.float32, ["b", "n"], name)
    np.savez("in.npz", **{name: X})
    np.save("lr=1.npy", X)
    for flags in (["--inputs", "in.npz"], ["--input", f"{name}=lr=1.npy", "--shape", f"{name}=2x3"]):
        assert stolon("run", MODEL, *flags).out == f"y: float32[2, 3]\n{X}\n"


def test_only_a_models_one_input_may_go_unnamed(stolon):
    np.savez("one.npz", X)
    np.savez("two.npz", X, IDS)
    assert_refused(stolon("run", MODEL, "--inputs", "two.npz"), "unnamed arrays: name them ['x', 'ids']")
    assert_refused(stolon("run", MODEL, "--inputs", "one.npz"), "one unnamed array")
    save_graph(NEGATE)
    for flags in (["--inputs", "one.npz"], ["--input", "one.npz"], ["--input", "x=one.npz"]):
        assert stolon("run", MODEL, *flags).out.endswith(f"{-X}\n")
    assert stolon("run", MODEL, "--shape", "2x5").out.startswith("y: float32[2, 5]")


def zipped(name):
    with zipfile.ZipFile("zipped", "w") as archive:
        archive.writestr(name, b"\x80\x02")
    return Path("zipped").read_bytes()


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda npy, npz: b"", "it is empty"),
        (lambda npy, npz: npy[:40], "array header"),
        (lambda npy, npz: npy[:-1], "ends before"),
        (lambda npy, npz: npy + npy, "more follows"),
        (lambda npy, npz: npz[:-30], "cut short"),
        (lambda npy, npz: npz.replace(X.tobytes(), Y.tobytes()), "CRC"),
        (lambda npy, npz: gzip.compress(npy), "gzip"),
        (lambda npy, npz: LFS_POINTER, "git lfs pull"),
        (lambda npy, npz: zipped("x/data.pkl"), "no .npz file, since it holds 'x/data.pkl'"),
        (lambda npy, npz: b"0,1,2\n3,4,5\n", "neither a .npy nor a .npz"),
    ],
)
def test_a_spoilt_file_is_named_with_its_fault(stolon, spoil, cause):
    save_graph(NEGATE)
    np.save("x.npy", X)
    np.savez("in.npz", x=X)
    Path("in.npz").write_bytes(spoil(Path("x.npy").read_bytes(), Path("in.npz").read_bytes()))
    for flags in ([], ["--batch-size", "1"]):
        outcome = stolon("run", MODEL, "--inputs", "in.npz", "-o", "out.npz", *flags)
        assert_refused(outcome, cause)
        assert "in.npz" in outcome.err
        assert not Path("out.npz").exists()


# Sizes and shapes


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [("1g", 2**30), ("512 MB", 512 * 10**6), ("1.5GiB", 3 * 2**29), ("64\N{NO-BREAK SPACE}MiB", 2**26)],
)
def test_a_size_is_read_as_it_is_typed(stolon, text, nbytes):
    assert parse_size(text, "a size") == nbytes
    assert stolon("run", MODEL, "--inputs", "in.npz", "--memory-limit", text).out.endswith(f"{Y}\n")


@pytest.mark.parametrize("text", ["1,5GB", "1,024 MiB", "1.5", "50%", "2 gigs"])
@pytest.mark.parametrize("command", ["run", "compile", "inspect", "bench"])
def test_a_doubtful_size_is_refused(stolon, command, text):
    assert_refused(stolon(command, MODEL, "--memory-limit", text), "--memory-limit is a number of bytes")


@pytest.mark.parametrize("shape", ["2x5", 5, (2.0, 5), (None, 5), (10**17, 10**17)])
def test_a_summary_refuses_what_is_no_shape(shape):
    with load(MODEL, threads=1) as model, pytest.raises(InputError, match="'x'"):
        model.summary({"x": shape})


# Models


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda model: b"", "empty"),
        (lambda model: model[: len(model) // 2], "truncated"),
        (lambda model: LFS_POINTER, "git lfs pull"),
        (lambda model: b"\n<!DOCTYPE html>\n<title>404</title>", "HTML"),
        (lambda model: b'{"error": "Entry not found"}', "JSON"),
        (gzip.compress, "gzip"),
        (lambda model: zipped("model/data.pkl"), "PyTorch"),
        (lambda model: Path("in.npz").read_bytes(), ".npz"),
        (lambda model: safetensors.numpy.save({"w": W}), "safetensors"),
        (lambda model: b"\x14\0\0\0ORTM" + bytes(64), ".ort"),
    ],
)
def test_what_is_given_in_place_of_a_model_is_named(stolon, content, cause):
    Path(MODEL).write_bytes(content(Path(MODEL).read_bytes()))
    with pytest.raises(ModelError, match=cause):
        load(MODEL)
    for command in (["run"], ["compile"], ["inspect", "--ir"], ["bench"], ["run", "--stages", "2"]):
        assert_refused(stolon(*command, MODEL), cause)
    assert_refused(stolon("train", MODEL, "in.npz", "-o", "tuned.onnx"), cause)


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        (".", f"is a folder: give an .onnx file, such as {MODEL}"),
        ("", "path is empty"),
        ("pipe", "is a pipe"),
        ("https://models.invalid/m.onnx", "download it first"),
        ("m" * 300, "name too long"),
    ],
)
def test_a_path_that_leads_to_no_file_is_refused(path, cause):
    os.mkfifo("pipe")
    with pytest.raises(StolonError, match=cause):
        load(path)


@pytest.mark.parametrize(
    ("weights", "cause"), [(None, "missing"), (b"", "too short"), (LFS_POINTER, "git lfs")]
)
def test_weights_that_did_not_arrive_are_named(stolon, weights, cause):
    save_with_external_weights(MODEL)
    assert stolon("run", MODEL).status == 0  # the cache must not hide it
    Path(WEIGHTS).unlink()
    if weights is not None:
        Path(WEIGHTS).write_bytes(weights)
    assert_refused(outcome := stolon("run", MODEL), cause)
    assert WEIGHTS in outcome.err


# Outputs


@pytest.mark.parametrize("writer", [["run", "-o"], ["run", "--profile"], ["inspect", "--html"]])
@pytest.mark.parametrize(
    ("path", "cause"),
    [
        (f"./{MODEL}", "would overwrite the model"),
        (WEIGHTS, "would overwrite the model's weights"),
        ("x.npy", "would overwrite an input"),
        ("link", "would overwrite an input"),
        ("absent/result", "No such file or directory: "),
        ("x.npy/result", "Not a directory"),
    ],
)
def test_a_bad_destination_is_refused_and_nothing_is_lost(stolon, writer, path, cause):
    save_with_external_weights(MODEL)
    np.save("x.npy", X)
    Path("link").symlink_to("x.npy")
    before = contents()
    assert_refused(stolon(*writer, path, MODEL, "--input", "x=x.npy"), cause)
    assert contents() == before


def test_two_outputs_need_two_files(stolon):
    assert_refused(stolon("run", MODEL, "-o", "out", "--profile", "out"), "would overwrite the file of -o")


def test_bad_inputs_leave_an_old_trace(stolon):
    Path("trace.json").write_text("old")
    assert_refused(stolon("run", MODEL, "--inputs", "absent.npz", "--profile", "trace.json"), "absent.npz")
    assert Path("trace.json").read_text() == "old"


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write anything")
@pytest.mark.parametrize(
    ("locked", "cause"), [("results", "Permission denied"), ("results/old", "read-only")]
)
def test_what_is_read_only_stays_so(stolon, locked, cause):
    Path("results").mkdir()
    Path("results/old").write_text("old")
    Path(locked).chmod(0o555)
    assert_refused(stolon("run", MODEL, "-o", "results/old"), cause)
    assert Path("results/old").read_text() == "old"


@pytest.mark.parametrize(
    "writer", [["run", "-o"], ["run", "--batch-size", "99", "-o"], ["inspect", "--html"]]
)
def test_a_full_disk_leaves_the_old_file(stolon, writer):
    np.savez("in.npz", x=np.tile(X, (99, 1)), ids=np.tile(IDS, (99, 1)))
    command = *writer, "result", MODEL, "--inputs", "in.npz"
    assert stolon(*command).status == 0
    before = contents()
    with files_limited_to(1000):
        outcome = stolon(*command)
    assert_refused(outcome, "cannot write result: File too large")
    assert contents() == before


def test_a_device_is_written_to(stolon):
    assert stolon("run", MODEL, "-o", "/dev/null").status == 0
    assert_refused(stolon("run", MODEL, "-o", "/dev/full"), "cannot write /dev/full: No space left")


def test_an_archive_under_the_name_of_one_array_is_pointed_out(stolon):
    assert "out.npy, which is a .npz archive" in stolon("run", MODEL, "-o", "out.npy").err


def test_a_closed_pipe_ends_the_command_quietly_with_its_file_saved():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "stolon", "run", MODEL, "--inputs", "in.npz", "-o", "out.npz"]
    with os.fdopen(writer) as closed:
        assert subprocess.run(command, stdout=closed, stderr=subprocess.PIPE, check=False).stderr == b""
    assert_array_equal(saved_output(), Y)


def test_compile_fails_if_it_can_keep_nothing(stolon, monkeypatch):
    monkeypatch.setenv("STOLON_CACHE_DIR", "in.npz/cache")
    assert_refused(stolon("compile", MODEL), "cannot fill the cache")
    assert "entries  0" in stolon("cache").out
    assert stolon("run", MODEL, "--inputs", "in.npz").out.endswith(f"{Y}\n")

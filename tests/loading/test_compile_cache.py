"""Loading through the cache: a warm start compiles nothing, and a stale entry is never used."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import stolon
from stolon.backends.cpu.target import LEVELS, named_target, runnable_targets
from stolon.cache import Cache, digests
from stolon.cli import tools
from stolon.loading.onnx_compiler import OnnxCompiler
from stolon.program import serialise
from tests.helpers.models import load_for, parse
from tests.helpers.stages import LAYERS, feeds_of, kill, staged
from tests.helpers.systems import let_the_clock_tick, on_linux

X = {"x": np.ones((1, 64), np.float32)}
WARM_START = """
import sys, numpy, stolon
print(stolon.load(sys.argv[1]).run({"x": numpy.ones((3, 64), "float32")})["y"][0, 0], "onnx" in sys.modules)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("STOLON_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def save(path, weight, **options):
    text = "g (float[N,64] x, float[M] b) => (float[N,64] y) { p = MatMul(x, w) y = Add(p, b) }"
    model = parse(text, w=np.full((64, 64), weight, np.float32), b=np.zeros(64, np.float32))
    path.with_name("weights").unlink(missing_ok=True)
    onnx.save(model, path, **options)
    return path


def in_new_process(path):
    return subprocess.run(
        [sys.executable, "-c", WARM_START, path], check=True, capture_output=True, text=True
    ).stdout


def first_output(path, **options):
    with stolon.load(path, **options) as model:
        return model.run(X)["y"][0, 0]


def test_a_warm_start_never_imports_onnx(tmp_path):
    path = save(tmp_path / "m.onnx", 1)
    assert first_output(path) == 64
    assert in_new_process(path) == "64.0 False\n"


@pytest.mark.parametrize("options", [{}, {"save_as_external_data": True, "location": "weights"}])
def test_changed_weights_are_noticed(tmp_path, options):
    for weight in (1, 2, 1):
        assert first_output(save(tmp_path / "m.onnx", weight, **options)) == 64 * weight
    assert Cache().info().entries == 2


@pytest.fixture(params=["disk", pytest.param("tmpfs", marks=on_linux)])
def models(request, tmp_path):
    """A folder for models, on each kind of file system."""
    parent = tmp_path if request.param == "disk" else "/dev/shm"
    with tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True) as name:  # a test may map a file
        yield Path(name)


def mapped_weight(path):
    start = path.read_bytes().index(np.ones(64 * 64, np.float32).tobytes())
    return np.memmap(path, np.float32, "r+", start, 64 * 64)


@pytest.mark.parametrize("file", ["m.onnx", "weights"])
def test_every_edit_through_one_mapping_is_noticed(models, file):
    path = save(models / "m.onnx", 1, save_as_external_data=file == "weights", location="weights")
    let_the_clock_tick(path)
    assert first_output(path) == 64
    weight = mapped_weight(models / file)
    for value in (2, 3, 1):
        weight += value - weight[0]  # reading first maps a page of tmpfs with no fault to write it
        let_the_clock_tick(models / file)
        assert first_output(path) == 64 * value


def test_a_variant_is_refused_after_an_edit_through_a_mapping(models):
    path = save(models / "m.onnx", 1, save_as_external_data=True, location="weights")
    weight = mapped_weight(models / "weights")
    weight[:] = 2
    let_the_clock_tick(models / "weights")
    model = stolon.load(path)
    weight[:] = 3
    with pytest.raises(stolon.ModelError, match="overwritten"):
        model.run(X | {"b": np.float32([3])})


def test_an_edit_while_compiling_leaves_no_stale_entry(tmp_path, monkeypatch):
    path = save(tmp_path / "m.onnx", 1, save_as_external_data=True, location="weights")
    weight, compile_ = mapped_weight(tmp_path / "weights"), OnnxCompiler.compile
    with monkeypatch.context() as patch:
        patch.setattr(OnnxCompiler, "compile", lambda *arguments: (compile_(*arguments), weight.fill(2))[0])
        with pytest.raises(stolon.ModelError, match="overwritten"):
            stolon.load(path)
    assert first_output(path) == 128


def test_a_stage_does_not_restart_on_weights_edited_through_a_mapping(tmp_path):
    model = onnx.ModelProto.FromString(LAYERS.SerializeToString())
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="weights")
    weights = np.memmap(tmp_path / "weights", np.float32, "r+")
    weights *= 2
    with staged(tmp_path / "m.onnx") as (loaded, pids):
        weights *= 2
        kill(pids()[0])
        with pytest.raises(stolon.ModelError, match="overwritten"):
            loaded.run(feeds_of(3))


def test_an_edit_is_noticed_though_the_time_is_put_back(models):
    path = save(models / "m.onnx", 1)
    let_the_clock_tick(path)
    assert first_output(path) == 64
    before = path.stat()
    os.utime(save(path, 2), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert first_output(path) == 128


def test_a_warm_start_takes_no_sha256_of_an_unchanged_file(models, monkeypatch):
    path = save(models / "m.onnx", 1, save_as_external_data=True, location="weights")
    let_the_clock_tick(path)
    first_output(path)
    monkeypatch.setattr(digests, "_read_and_hash", None)
    monkeypatch.setattr("stolon.cache.packs._name_of", None)
    assert first_output(path) == 64


def test_a_file_of_weights_is_found_in_any_locale(tmp_path, monkeypatch):
    path = save(tmp_path / "m.onnx", 1, save_as_external_data=True, location="é.bin")
    for name, value in {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}.items():
        monkeypatch.setenv(name, value)
    assert first_output(path) == 64
    assert in_new_process(path).startswith("64.0")


def test_what_could_not_be_read_back_is_refused_when_it_is_stored():
    assert serialise.loads(serialise.dumps({"axes": (1, b"2")})) == {"axes": (1, b"2")}
    with pytest.raises(TypeError, match="list"):
        serialise.dumps({"axes": [1, 2]})


def test_variants_and_options_share_their_weights(tmp_path, folder):
    path = save(tmp_path / "m.onnx", 1)
    with stolon.load(path) as model:
        assert model.run(X | {"b": np.float32([3])})["y"][0, 0] == 67
    load_for(path, runnable_targets(), 1, without=("merge_reshapes",))
    assert Cache().info().entries == 3
    assert sum(pack.stat().st_size > 64 * 64 * 4 for pack in folder.glob("*-pack")) == 1


def test_all_that_was_stored_while_a_load_waited_is_used(tmp_path, monkeypatch):
    path, compiling = save(tmp_path / "m.onnx", 1), Cache.compiling

    def run_two_variants():
        with stolon.load(path) as model:
            return [model.run(feeds)["y"][0, 0] for feeds in (X, X | {"b": np.float32([3])})]

    def let_another_go_first(cache, *arguments):
        monkeypatch.setattr(Cache, "compiling", compiling)
        run_two_variants()
        return compiling(cache, *arguments)

    monkeypatch.setattr(Cache, "compiling", let_another_go_first)
    assert run_two_variants() == [64, 67]
    assert Cache().info().entries == 2


def test_a_variant_compiles_after_the_file_is_gone(tmp_path):
    model = stolon.load(save(tmp_path / "m.onnx", 1))
    (tmp_path / "m.onnx").unlink()
    assert model.run(X | {"b": np.float32([3])})["y"][0, 0] == 67


def test_a_variant_is_refused_once_the_file_was_overwritten(tmp_path):
    model = stolon.load(save(tmp_path / "m.onnx", 1))
    save(tmp_path / "m.onnx", 2)
    assert model.run(X)["y"][0, 0] == 64
    with pytest.raises(stolon.ModelError, match="overwritten"):
        model.run(X | {"b": np.float32([3])})


@pytest.mark.parametrize("kind", ["entry", "pack"])
def test_a_damaged_file_is_rebuilt(tmp_path, folder, kind):
    path = save(tmp_path / "m.onnx", 1)
    first_output(path)
    (file,) = folder.glob(f"*-{kind}")
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 0x40
    file.write_bytes(data)
    with stolon.load(path) as model:
        assert (model.run(X)["y"] == 64).all()


def test_works_without_a_writable_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STOLON_CACHE_DIR", f"{os.devnull}/cache")
    assert first_output(save(tmp_path / "m.onnx", 1)) == 64


def test_a_cache_filled_for_a_level_serves_from_a_copy(tmp_path, folder, monkeypatch):
    level = next(name for name in reversed(LEVELS) if named_target(name) in runnable_targets())
    tools.precompile(save(tmp_path / "m.onnx", 1), target=level)
    shutil.copytree(folder, tmp_path / "image")
    monkeypatch.setenv("STOLON_CACHE_DIR", str(tmp_path / "image"))
    assert in_new_process(shutil.copy(tmp_path / "m.onnx", tmp_path / "shipped.onnx")) == "64.0 False\n"

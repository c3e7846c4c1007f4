import itertools
import os

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

from stolon import InputError, StolonError
from stolon.storage.source import Source
from stolon.system.native import files as native
from stolon.train import export as exporting
from stolon.train.export import export
from tests.helpers.models import parse
from tests.helpers.small_run import contents, files_limited_to, fit, model, trainer
from tests.helpers.systems import forks

RNG = np.random.default_rng(0)
X = RNG.standard_normal((2, 160), np.float32)
OLD, NEW = (
    {"w": RNG.standard_normal((160, 160), np.float32), "b": RNG.standard_normal(160, np.float32)}
    for _ in "ab"
)
FROZEN = RNG.standard_normal((160, 160), np.float32)


def save(path, external, location=None):
    """With a trained and a frozen initializer that are large, and a tensor in an attribute."""
    text = """g (float[N,160] x) => (float[N,160] y) {
        h = Gemm(x, w, b)  k = MatMul(h, frozen)  y = MatMul(k, c) }"""
    proto = parse(text, frozen=FROZEN, **OLD)
    constant = onnx.helper.make_node("Constant", [], ["c"], value=numpy_helper.from_array(FROZEN.T, "c"))
    proto.graph.node.insert(0, constant)
    location = location or f"{path.name}.data"
    onnx.save(proto, path, save_as_external_data=external, location=location, convert_attribute=True)
    return Source(path)


def computes_with(path, weights):
    (y,) = onnxruntime.InferenceSession(path).run(None, {"x": X})
    return np.allclose(y, (X @ weights["w"] + weights["b"]) @ FROZEN @ FROZEN.T, rtol=0, atol=0.1)


def test_a_trainer_exports_its_weights_and_all_else_stays(tmp_path):
    run = trainer(trainable="w")
    run.export(tmp_path / "m.onnx")
    assert (tmp_path / "m.onnx").read_bytes() == model().SerializeToString()
    old = run.weights()["w"].tobytes()
    fit(run, 2)
    run.export(str(tmp_path / "m.onnx"))
    assert (new := run.weights()["w"].tobytes()) != old
    assert contents(tmp_path) == {"m.onnx": model().SerializeToString().replace(old, new)}


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("length", [0, None])
def test_the_source_may_be_overwritten_in_place_during_training(tmp_path, external, length):
    save(tmp_path / "m.onnx", external).close()
    run = trainer(tmp_path / "m.onnx", loss=None, trainable="b")
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes().replace(FROZEN.tobytes(), NEW["w"].tobytes())[:length])
    run.step({"x": X})
    run.export(tmp_path / "tuned.onnx")
    assert computes_with(tmp_path / "tuned.onnx", OLD | run.weights())


def test_with_no_disk_for_a_copy_an_overwritten_source_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("stolon.system.nameless.on_disk", lambda _=None: None)
    (path := tmp_path / "m.onnx").write_bytes(model().SerializeToString())
    run = trainer(path)
    path.write_bytes(model(1).SerializeToString())
    with pytest.raises(StolonError, match="was overwritten"):
        run.export(tmp_path / "tuned.onnx")


@pytest.mark.parametrize("external", [False, True])
def test_an_edited_model_is_exported_with_all_its_large_tensors(tmp_path, external):
    save(tmp_path / "m.onnx", external).close()
    run = trainer(tmp_path / "m.onnx", loss=None, trainable=["c", "b"])
    run.step({"x": X})
    run.export(tmp_path / "tuned.onnx")
    onnx.checker.check_model(tmp_path / "tuned.onnx")
    (y,), new = onnxruntime.InferenceSession(tmp_path / "tuned.onnx").run(None, {"x": X}), run.weights()
    np.testing.assert_allclose(y, (X @ OLD["w"] + new["b"]) @ FROZEN @ new["c"], atol=0.1)
    assert (tmp_path / "tuned.onnx.data").exists() == external


def test_a_constant_that_is_also_an_input_is_exported_with_its_new_values(tmp_path):
    text = """g (float[2] x, float[2] w) => (float[2] y) {
        w = Constant<value = float[2] {1, 2}>()  y = Mul(x, w) }"""
    export(Source(parse(text).SerializeToString()), {"w": np.float32([3, 4])}, tmp_path / "m.onnx")
    (y,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"x": np.ones(2, np.float32)})
    assert y.tolist() == [3, 4]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
@pytest.mark.parametrize("shape", [(), (0,), (2, 3)])
@pytest.mark.parametrize("raw", [True, False])
def test_each_initializer_keeps_its_type(tmp_path, dtype, shape, raw):
    proto, zeros = parse("g () => (float y) { y = Cast<to = 1>(w) }"), np.zeros(shape, dtype)
    code = onnx.helper.np_dtype_to_tensor_dtype(zeros.dtype)
    proto.graph.initializer.append(
        onnx.helper.make_tensor("w", code, shape, zeros.tobytes() if raw else zeros, raw)
    )
    new = RNG.standard_normal(shape)
    export(Source(proto.SerializeToString()), {"w": new}, tmp_path / "m.onnx")
    (tensor,) = onnx.load(tmp_path / "m.onnx").graph.initializer
    onnx.checker.check_tensor(tensor)
    np.testing.assert_array_equal(numpy_helper.to_array(tensor), new.astype(dtype), strict=True)


@pytest.mark.parametrize("external", [False, True])
def test_the_export_stands_alone(tmp_path, external):
    source, out = save(tmp_path / "m.onnx", external), tmp_path / "out"
    out.mkdir()
    export(source, NEW, out / "new.onnx")
    assert contents(out).keys() == {"new.onnx", *["new.onnx.data"] * external}
    assert computes_with(out / "new.onnx", NEW)
    assert computes_with(tmp_path / "m.onnx", OLD)
    onnx.checker.check_model(out / "new.onnx")


def test_a_model_too_large_for_protobuf_gets_a_data_file(tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "MOST_BYTES", 200_000)
    export(save(tmp_path / "m.onnx", False), NEW, tmp_path / "new.onnx")
    assert (tmp_path / "new.onnx").stat().st_size < 200_000
    assert computes_with(tmp_path / "new.onnx", NEW)


@pytest.mark.parametrize("external", [False, True])
def test_over_the_original_the_file_is_whole_at_every_moment(tmp_path, monkeypatch, external):
    path, states, replace = tmp_path / "m.onnx", [], native.replace
    source, names = save(path, external), contents(tmp_path).keys()

    def watched(draft, target):
        replace(draft, target)
        states.append(computes_with(path, OLD) or computes_with(path, NEW))

    monkeypatch.setattr(native, "replace", watched)
    for weights in (NEW, OLD, NEW):
        export(source, weights, path)
        assert computes_with(path, weights)
    assert set(states) == {True}
    assert contents(tmp_path).keys() == names
    onnx.checker.check_model(path)


@forks
@pytest.mark.parametrize(("external", "renames"), [(False, 0), *((True, n) for n in range(4))])
def test_the_next_export_removes_what_a_killed_one_left(tmp_path, external, renames):
    path, replace, count = tmp_path / "m.onnx", native.replace, itertools.count()
    source, names = save(path, external), contents(tmp_path).keys()
    if (child := os.fork()) == 0:
        try:
            native.replace = lambda *paths: os._exit(0) if next(count) == renames else replace(*paths)
            export(source, NEW, path)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert (left := contents(tmp_path).keys()) > names
    assert computes_with(path, OLD) or computes_with(path, NEW)
    export(source, NEW, tmp_path / "other.onnx")
    assert contents(tmp_path).keys() > left
    export(Source(path), NEW, path)
    assert {name for name in contents(tmp_path) if not name.startswith("other")} == names
    assert computes_with(path, NEW)


@pytest.mark.parametrize("external", [False, True])
def test_a_full_disk_loses_nothing(tmp_path, external):
    source, before = save(tmp_path / "m.onnx", external), contents(tmp_path)
    with (
        files_limited_to(150_000),
        pytest.raises(StolonError, match=r"cannot write .*m.onnx: File too large"),
    ):
        export(source, NEW, tmp_path / "m.onnx")
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("no/m.onnx", "No such file"),
        (".", "a folder"),
        ("new.onnx", "its weights"),
        ("new.onnx.data", "its weights"),
    ],
)
def test_bad_paths(tmp_path, name, cause):
    source, before = save(tmp_path / "m.onnx", True, "new.onnx.data"), contents(tmp_path)
    with pytest.raises(InputError, match=cause):
        export(source, NEW, tmp_path / name)
    assert contents(tmp_path) == before


def test_a_link_is_replaced_and_what_it_led_to_stays(tmp_path):
    save(tmp_path / "blob", False)
    (path := tmp_path / "m.onnx").symlink_to("blob")
    export(Source(path), NEW, path)
    assert computes_with(path, NEW)
    assert computes_with(tmp_path / "blob", OLD)

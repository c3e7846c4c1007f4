"""The first load works on weights in pieces, with the same results as on whole ones."""

import errno
import gc
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import stolon
from stolon.backends.cpu.target import host_target
from stolon.codegen.cpu.matmul import panels
from stolon.codegen.cpu.matmul.tile import FLOATS
from stolon.codegen.expressions.lazy import Lazy
from stolon.frontend.model_file import ModelFile
from stolon.storage import pieces, scratch
from stolon.storage.source import Source
from tests.helpers.models import assert_close, parse, run_compiled, run_onnxruntime
from tests.helpers.systems import on_linux


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def product(nodes="", right="w", **weights):
    return parse(f"g (float[N, 300] x) => (float[N, M] y) {{ {nodes} y = MatMul(x, {right}) }}", **weights)


def saved(model, folder, external=False):
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    onnx.save(copy, folder / "model.onnx", save_as_external_data=external)
    return folder / "model.onnx"


@pytest.fixture
def cramped(monkeypatch, tmp_path):
    """Small pieces, and no memory for results. Gives the cache's folder."""
    monkeypatch.setattr(pieces, "PIECE_ELEMENTS", 5000)
    monkeypatch.setattr(scratch, "MOST_HELD_BYTES", 0)
    monkeypatch.setattr(scratch, "FILE_BYTES", 1 << 20)
    monkeypatch.setenv("STOLON_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def mapped(tmp_path):
    def through_a_file(array):
        array.tofile(tmp_path / "array")
        with (tmp_path / "array").open("rb") as file:
            data = scratch.Scratch(tmp_path).map(file)
        return np.frombuffer(data, array.dtype).reshape(array.shape)

    return through_a_file


BYTES = np.random.default_rng(0).integers(-128, 128, (300, 333), np.int8)
MODELS = {
    "plain": product(w=normal(300, 333)),
    "exact in halves": product(w=normal(300, 333).astype("f2").astype("f4")),
    "exact but for the end": product(w=np.vstack([BYTES[1:].astype("f4"), normal(1, 333)])),
    "transposed": product("t = Transpose(w)", "t", w=normal(333, 300)),
    "batched": parse("g (float[N, 300] x) => (float[3, N, 70] y) { y = MatMul(x, w) }", w=normal(3, 300, 70)),
    "cast and scaled": product(
        "c = Cast <to = 1> (w) t = Transpose(c) m = Mul(t, s)",
        "m",
        w=normal(333, 300).astype("f2"),
        s=normal(333),
    ),
    "joined": product("j = Concat <axis = 1> (a, b)", "j", a=normal(300, 100), b=normal(300, 77, seed=1)),
    "dequantised": product("d = DequantizeLinear(w, s)", "d", w=BYTES, s=normal(333)),
    "integers": parse(
        "g (float[N, 300] x) => (int32[N, M] y) { q = Cast <to = 3> (x) y = MatMulInteger(q, w) }", w=BYTES
    ),
    "added in another order": parse(
        "g (float[N, 300] x) => (float[N, 333, 300] y) "
        "{ t = Transpose(w) u = Unsqueeze(x, one) y = Add(u, t) }",
        w=normal(300, 333),
        one=[1],
    ),
}


@pytest.mark.sweep
@pytest.mark.parametrize("external", [False, True], ids=["embedded", "external"])
@pytest.mark.parametrize("name", MODELS)
def test_pieces_give_the_same_bits(name, external, tmp_path, request):
    model, feeds = MODELS[name], {"x": normal(3, 300)}
    (whole,) = run_compiled(model, feeds)
    (reference,) = run_onnxruntime(model, feeds)
    assert np.linalg.norm(whole - reference) <= 1e-5 * np.linalg.norm(reference)
    request.getfixturevalue("cramped")
    np.testing.assert_array_equal(run_compiled(saved(model, tmp_path, external), feeds)[0], whole)


@pytest.mark.parametrize("seed", range(20))
def test_any_view_is_copied_and_computed_on(cramped, mapped, seed):
    random = np.random.default_rng(seed)
    shape = random.integers(1, 40, 4)
    steps = tuple(slice(None, None, step) for step in random.choice([1, 1, 2, -1], 4))
    view = mapped(normal(*shape))[steps].transpose(random.permutation(4))
    factors = normal(*np.where(random.random(4) < 0.5, view.shape, 1))
    np.testing.assert_array_equal(pieces.contiguous(view), view)
    np.testing.assert_array_equal(pieces.elementwise(np.multiply, factors, view), factors * view)


@pytest.mark.parametrize(("last", "expected"), [(1, 2.0**-126), (0, 2.0**-140)])
def test_the_whole_matrix_decides_whether_subnormals_are_lifted(cramped, mapped, last, expected):
    weights = np.full((300, 64), 2.0**-140, np.float32)
    weights[-1, -1] = last
    packed = panels.cut_into_panels(Lazy.constant(mapped(weights)), FLOATS, host_target()).packed
    assert packed.contents()[0, 0, 0] == expected


class TestEmbeddedWeights:
    W = normal(300, 100)

    def test_are_not_parsed(self, tmp_path):
        file = ModelFile(Source(saved(product(small=[1], w=self.W), tmp_path)))
        assert file.proto.ByteSize() < 1000
        np.testing.assert_array_equal(file.array(file.proto.graph.initializer[1]), self.W)

    def test_may_be_repeated_only_as_they_are(self):
        model, x = product(w=self.W), np.eye(300, dtype="f4")
        model.graph.initializer.append(onnx.numpy_helper.from_array(self.W, "w"))
        assert_close(run_compiled(model, {"x": x}), [self.W])
        model.graph.initializer.append(onnx.numpy_helper.from_array(-self.W, "w"))
        with pytest.raises(stolon.ModelError, match="'w' is defined twice"):
            stolon.load(model)

    def test_in_a_graph_that_comes_in_two_parts(self):
        first = product("d = Sub(a, b)", "d", a=self.W)
        second = onnx.ModelProto(graph={"initializer": [onnx.numpy_helper.from_array(-self.W, "b")]})
        data = first.SerializeToString() + second.SerializeToString()
        assert_close(run_compiled(data, {"x": np.eye(300, dtype="f4")}), [2 * self.W])

    @pytest.mark.parametrize(("dims", "cause"), [([300, 101], "damaged"), ([300, -1], "negative")])
    def test_of_the_wrong_size(self, dims, cause):
        model = product(w=self.W)
        model.graph.initializer[0].dims[:] = dims
        with pytest.raises(stolon.ModelError, match=f"'w'.*{cause}"):
            stolon.load(model)

    def test_cut_off(self):
        data = product(w=self.W).SerializeToString()
        for length in range(1, len(data) - 100, 997):
            with pytest.raises(stolon.ModelError, match="truncated"):
                stolon.load(data[:length])


def open_in(folder):
    links = (os.path.realpath(link) for link in Path("/proc/self/fd").iterdir())
    return [link for link in links if link.startswith(str(folder)) and link.endswith("(deleted)")]


@on_linux
def test_spilled_constants_are_gone_after_loading(cramped, tmp_path):
    gc.disable()
    try:
        with stolon.load(saved(MODELS["cast and scaled"], tmp_path)):
            assert open_in(cramped) == []
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "step", ["storage.scratch.write_at", "storage.scratch.grow_sparsely", "cache.packs.PackBuilder.write"]
)
def test_a_full_disk_is_a_clear_error_that_leaves_nothing(cramped, tmp_path, monkeypatch, step):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    path = saved(MODELS["cast and scaled"], tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(f"stolon.{step}", full)
        with pytest.raises(stolon.StolonError, match=r"cache.*No space left.*STOLON_CACHE_DIR"):
            stolon.load(path)
    gc.collect()  # on Windows, a temporary file has a name for as long as the traceback has the file
    assert {file.suffix for file in cramped.iterdir()} <= {".stolon-digest"}  # the model's, not a write's
    stolon.load(path).close()


PEAK = """
import sys, stolon.system.processes
stolon.load(sys.argv[1], threads=1)
print(stolon.system.processes.peak_memory())
"""


@on_linux
@pytest.mark.parametrize("external", [False, True], ids=["embedded", "external"])
def test_the_first_load_never_holds_a_large_weight(tmp_path, monkeypatch, external):
    def peak(columns):
        weights = np.tile(normal(300, 1000), (1, columns // 1000))
        path = saved(product("n = Neg(w)", "n", w=weights), tmp_path, external)
        return int(subprocess.check_output([sys.executable, "-c", PEAK, path]))

    monkeypatch.setenv("STOLON_CACHE_DIR", str(tmp_path / "cache"))
    assert peak(100_000) - peak(1000) < 4 * 300 * 100_000 / 2

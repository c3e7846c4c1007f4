"""`precision="bf16"`: where it applies, and that it multiplies just the rounded factors."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

import stolon
from stolon.backends.cpu.target import Target, host_target, named_target
from stolon.cache import Cache
from stolon.codegen import formats
from stolon.codegen.builder.values import fma
from stolon.codegen.formats.bfloat16 import Bfloat16Pairs
from stolon.codegen.schedule.narrowing import BF16
from stolon.compat import ort
from stolon.core.dtypes import F32, U32
from stolon.loading.onnx_compiler import OnnxCompiler
from stolon.storage.source import Source
from tests.helpers.cli import invoke
from tests.helpers.models import assert_close, parse, run_compiled, run_interpreter
from tests.helpers.systems import name_of_target

HAS_BF16 = host_target().at_precision("bf16").allows_bf16


class WidenedPairs(Bfloat16Pairs):
    """What x86's instruction does, on any processor."""

    def multiply_add(self, left, right, total):
        for half in (lambda words: words & 0xFFFF0000, lambda words: words << 16):
            total = fma(*(half(x.view(U32)).view(F32) for x in (left, right)), total)
        return total


@pytest.fixture
def _own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("STOLON_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def _widened(monkeypatch, _own_cache):
    def at_precision(target, precision):
        return replace(target, allows_bf16=precision == "bf16")

    monkeypatch.setattr(Target, "at_precision", at_precision)
    monkeypatch.setattr(formats, "FORMATS", [WidenedPairs, *formats.FORMATS])


@pytest.fixture(params=["widened", "native"])
def _either_way(request):
    if request.param == "widened":
        request.getfixturevalue("_widened")
    elif not HAS_BF16:
        pytest.skip("this processor does not gain from bfloat16")


def noise(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(F32)


def rounded(x):
    return x.astype(BF16).astype(F32)


def dense(weights):
    return parse(f"g (float[n,{len(weights)}] x) => (y) {{ [layer] y = MatMul(x, w) }}", w=weights)


def processor(cpu, level, *features):
    base = named_target(level)
    return replace(base, cpu=cpu, features=(*base.features, *features))


def is_rounded(y, x, w):
    """Whether `y` is the product of the rounded factors. If not, it must be the exact one."""
    verdict = np.abs(y - x @ w).max() > 1e-3
    assert_close([y], [rounded(x) @ rounded(w) if verdict else x @ w])
    return verdict


@pytest.mark.usefixtures("_either_way")
class TestProducts:
    @pytest.mark.parametrize(("depth", "columns"), [(32, 32), (33, 70), (1201, 64)])
    def test_a_dot(self, depth, columns):
        w = noise(depth, columns)
        with stolon.load(dense(w), precision="bf16") as model:
            for rows in (1, 5, 13, 160):
                x = noise(rows, depth)
                assert is_rounded(model.run({"x": x})["y"], x, w)

    @pytest.mark.parametrize(
        ("nodes", "x_shape", "w_shape"),
        [
            ("y = Gemm<transA=1, transB=1>(x, w)", (35, 9), (40, 35)),
            ("y = MatMul(x, w)", (2, 3, 5, 33), (3, 33, 32)),
            ("t = Expand(x, shape) y = MatMul(t, w)", (7, 1), (34, 32)),
            ("y = Conv(x, w)", (2, 33, 3, 5), (40, 33, 1, 1)),
            ("y = Conv<pads=[1,1,1,1], strides=[2,2]>(x, w)", (1, 35, 7, 6), (32, 35, 3, 3)),
            ("y = Conv<pads=[2,0], group=2, dilations=[2]>(x, w)", (2, 66, 9), (64, 33, 3)),
        ],
    )
    def test_any_layout(self, nodes, x_shape, w_shape):
        x, w = noise(*x_shape), noise(*w_shape)
        text = f"g (float{list(x_shape)} x) => (y) <int64[2] shape = {{7, 34}}> {{ {nodes} }}"
        expected = run_interpreter(parse(text, w=rounded(w)), {"x": rounded(x)})
        assert_close(run_compiled(parse(text, w=w), {"x": x}, precision="bf16"), expected)

    def test_both_factors_round_to_nearest_even(self):
        values = (1 + np.arange(32) / 512).astype(F32)  # four to each bfloat16
        nearest = (1 + np.rint(np.arange(32) / 4) / 128).astype(F32)
        for x, w in (np.diag(values), np.eye(32, dtype=F32)), (np.eye(32, dtype=F32), np.diag(values)):
            (y,) = run_compiled(dense(w), {"x": x}, precision="bf16")
            np.testing.assert_array_equal(y, np.diag(nearest))

    def test_nan_and_infinity_reach_only_their_own_rows_and_columns(self):
        x, w = noise(8, 33), noise(33, 32)
        faint_nans = np.array([0x7F800001, 0xFFFFFFFF], U32).view(F32)  # which truncation or a carry loses
        x[1, 0], x[3, 32], x[5:7, 1] = np.inf, -np.inf, faint_nans
        w[0, 2], w[32, 4], w[7, 9:11] = -np.inf, np.inf, (np.nan, faint_nans[1])
        with np.errstate(invalid="ignore"):
            expected = (rounded(x)[:, :, None] * rounded(w)).sum(1)
        assert np.isfinite(expected).sum() == 4 * 28
        assert_close(run_compiled(dense(w), {"x": x}, precision="bf16"), [expected])


@pytest.mark.usefixtures("_widened")
class TestWhereItApplies:
    def test_the_producer_rounds_and_readers_share(self):
        text = "g (float[n,32] x) => (y, z) { a = MatMul(x, u) b = Abs(a) y = MatMul(b, v) z = MatMul(x, w) }"
        x, u, v, w = noise(5, 32), noise(32, 64), noise(64, 32), noise(32, 32)
        with stolon.load(parse(text, u=u, v=v, w=w), precision="bf16") as model:
            y, z = model.run({"x": x}).values()
            summary = model.summary({"x": x.shape})
        assert is_rounded(y, np.abs(rounded(x) @ rounded(u)), v)
        assert is_rounded(z, x, w)
        assert (summary.kernels, summary.weight_bytes) == (1 + 3, (u.nbytes + v.nbytes + w.nbytes) / 2)

    @pytest.mark.parametrize(
        ("nodes", "x_shape", "w"),
        [
            ("y = MatMul(x, w)", (4, 31), noise(31, 64)),
            ("y = MatMul(x, w)", (4, 64), noise(64, 31)),
            ("y = MatMul(x, x)", (64, 64), 0),
            ("t = Cast<to=11>(x) y = MatMul(t, w)", (4, 64), noise(64, 64).astype(np.float64)),
            ("y = DFT(x)", (4, 64, 1), 0),
            ("y = Conv<pads=[1,1,1,1]>(x, w)", (1, 64, 32, 32), noise(64, 64, 3, 3)),
        ],
        ids=["shallow", "narrow", "two variables", "float64", "a transform", "Winograd"],
    )
    def test_what_stays_exact(self, nodes, x_shape, w):
        model, feeds = parse(f"g (float{list(x_shape)} x) => (y) {{ {nodes} }}", w=w), {"x": noise(*x_shape)}
        assert_close(run_compiled(model, feeds, precision="bf16"), run_interpreter(model, feeds))

    def test_a_gpu_stays_exact(self, gpu):
        x, w = noise(4, 64), noise(64, 64)
        assert not is_rounded(*run_compiled(dense(w), {"x": x}, device=gpu, precision="bf16"), x, w)

    def test_the_exact_program_is_kept_apart(self):
        x, w = noise(4, 64), noise(64, 64)
        for options in ({"precision": "bf16"}, {}, {"precision": "tf32"}, {"precision": "bf16"}):
            (y,) = run_compiled(dense(w), {"x": x}, **options)
            assert is_rounded(y, x, w) == ("bf16" in options.values())
        with stolon.Runtime() as runtime:
            runtime.load(dense(w), name="dense", precision="bf16")
            with pytest.raises(stolon.InputError, match="another model"):
                runtime.load(dense(w), name="dense")

    def test_under_a_memory_limit(self):
        x, w = noise(3, 1025), noise(1025, 4096)
        assert is_rounded(*run_compiled(dense(w), {"x": x}, precision="bf16", memory_limit="6MiB"), x, w)

    def test_the_drop_in(self):
        x, w, options = noise(4, 64), noise(64, 64), ort.SessionOptions()
        options.add_session_config_entry("stolon.precision", "bf16")
        session = ort.InferenceSession(dense(w).SerializeToString(), options)
        assert is_rounded(*session.run(None, {"x": x}), x, w)

    def test_the_command_line_compiles_what_load_takes(self, capfd, tmp_path):
        x, w, path = noise(4, 64), noise(64, 64), tmp_path / "dense.onnx"
        onnx.save(dense(w), path)
        assert invoke(capfd, "compile", str(path), "--precision", "bf16").status == 0
        assert is_rounded(*run_compiled(path, {"x": x}, precision="bf16"), x, w)
        assert Cache().info().entries == 1

    def test_training_rounds_only_products_with_frozen_weights(self):
        x, u, w = noise(6, 32), noise(32, 48), noise(48, 40)
        model = parse("g (float[n,32] x) => (y) { a = MatMul(x, u) y = MatMul(a, w) }", u=u, w=w)
        with stolon.Trainer(model, loss="mse", trainable=["w"], precision="bf16") as trainer:
            loss = trainer.step({"x": x, "target": np.zeros((6, 40), F32)})
        assert loss == pytest.approx(np.mean((rounded(x) @ rounded(u) @ w) ** 2), rel=1e-5)


@pytest.mark.usefixtures("_own_cache")
@pytest.mark.parametrize("stages", [1, 2])
def test_the_host_decides(stages):
    x, u, w = noise(4, 64), noise(64, 48), noise(48, 64)
    model = parse("g (float[n,64] x) => (a, y) { a = MatMul(x, u) y = MatMul(a, w) }", u=u, w=w)
    run_compiled(model, {"x": x}, stages=stages)
    exact_entries = Cache().info().entries
    a, y = run_compiled(model, {"x": x}, stages=stages, precision="bf16")
    assert is_rounded(a, x, u) == is_rounded(y, a, w) == HAS_BF16
    assert Cache().info().entries == exact_entries * (1 + HAS_BF16)


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        (processor("znver4", "x86-64-v4", "+avx512bf16"), "vdpbf16ps"),
        (processor("znver5", "x86-64-v4", "+avx512bf16"), "vdpbf16ps"),
        *(
            (processor(f"neoverse-{core}", "armv8-a", "+bf16"), "bfdot")
            for core in ("v1", "v2", "v3", "n2", "n3")
        ),
    ],
    ids=lambda x: getattr(x, "cpu", x),
)
def test_the_code_holds_the_instruction(target, instruction):
    compiler = OnnxCompiler(Source(dense(noise(32, 32)).SerializeToString()))
    assert instruction in compiler.assembly(target.at_precision("bf16"), "layer")
    assert target.at_precision("exact") == target.at_precision("tf32") == target


@pytest.mark.parametrize(
    "target",
    [
        processor("sapphirerapids", "x86-64-v4", "+avx512bf16"),
        processor("znver4", "x86-64-v3", "-avx512bf16"),
        processor("apple-m2", "armv8-a", "+bf16"),
        processor("neoverse-n1", "armv8-a"),
    ],
    ids=name_of_target,
)
def test_other_processors_keep_their_target(target):
    assert target.at_precision("bf16") == target

"""Products, windows and attention on GPUs, against the interpreter.

Sizes are mostly symbolic, so that one compiled kernel meets many awkward ones.
"""

import io
import re
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import stolon
from stolon.backends.cpu.target import runnable_targets
from stolon.backends.gpu.abi import BLAS_MATMUL, BlasMatmul
from stolon.backends.gpu.target import GpuTarget, Placement
from stolon.codegen.gpu import nvrtc
from stolon.codegen.gpu.kernel import GpuKernel
from stolon.codegen.gpu.matmul.tiling import Tiling
from stolon.core.dims import evaluate, symbol
from stolon.loading.onnx_compiler import OnnxCompiler
from stolon.program.program import Segment, Specialisation
from stolon.storage.source import Source
from tests.helpers.attention import STEPS, layer
from tests.helpers.gradients import compiled_gradients, settled
from tests.helpers.interpreter import interpret
from tests.helpers.models import assert_close, parse, run_interpreter

OPENCL = GpuTarget("opencl")
LINEAR = "g (float[n,70] x, float[n,130] r) => (y) { p = MatMul(x, w) s = Add(p, r) y = Relu(s) }"
CONV = """g (float[n,6,h,v] x) => (y) {
    c = Conv<pads=[1,0,2,1], strides=[2,1], dilations=[1,2], group=2>(x, w, b) y = Relu(c) }"""


def noise(*shape, dtype=np.float32):
    rng = np.random.default_rng(shape)
    if np.issubdtype(dtype, np.integer):
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return rng.normal(size=shape).astype(dtype)


def check(gpu, model, runs, tolerance=1e-5, **options):
    with stolon.load(model, device=gpu, threads=1, **options) as loaded:
        for feeds in runs:
            assert_close(loaded.run(feeds).values(), run_interpreter(model, feeds), tolerance)


def compiler_for(model, target):
    return OnnxCompiler(
        Source(model.SerializeToString()), placement=Placement("gpu", gpus=(("gpu", target),))
    )


def program_for(model, target=OPENCL):
    return compiler_for(model, target).compile(
        Specialisation({}), runnable_targets()[0], lambda _: 0, lambda *_: None
    )


def launches(model, target=OPENCL):
    segments = [step for step in program_for(model, target).steps if isinstance(step, Segment)]
    return [launch for segment in segments for launch in segment.launches]


def retarget(monkeypatch, gpu, **changes):
    driver = stolon.device(gpu).driver
    monkeypatch.setattr(driver, "target", replace(driver.target, **changes))


def attention_model(depth, columns):
    """Two groups of three heads, which share their keys and values."""
    text = f"""g (float[2,3,n,{depth}] q, float[2,1,m,{depth}] k, float[2,1,m,{columns}] v, bool[n,m] mask)
        => (y) {{ t = Transpose<perm=[0,1,3,2]>(k) s = MatMul(q, t) r = Mul(s, scale)
        u = Where(mask, lowest, r) e = Softmax(u) bad = IsNaN(e) p = Where(bad, zero, e)
        y = MatMul(p, v) }}"""
    return parse(text, scale=np.float32(0.3), lowest=np.float32(-np.inf), zero=np.float32(0))


def attention_feeds(queries, keys, depth, columns):
    mask = noise(queries, keys) > 0.5
    mask[2:3], mask[:1, :70] = True, True  # a whole row, and a whole block of keys
    shapes = {"q": (2, 3, queries, depth), "k": (2, 1, keys, depth), "v": (2, 1, keys, columns)}
    return {name: noise(*shape) for name, shape in shapes.items()} | {"mask": mask}


@pytest.mark.parametrize(
    ("rows", "columns", "height", "side"),
    [(1, 50000, 4, 16), (5, 576, 16, 16), (49, 512, 16, 16), (128, 1536, 32, 32), (8192, 384, 64, 64)],
)
def test_a_tile_suits_the_sizes_of_the_run(rows, columns, height, side):
    tiling = Tiling.choose(GpuKernel(OPENCL, "dot"), 1, symbol("rows"), columns)
    assert [evaluate(size, {"rows": rows}) for size in (tiling.height, tiling.side)] == [height, side]


def test_one_kernel_multiplies_any_number_of_rows_and_finishes_them(gpu):
    model = parse(LINEAR, w=noise(70, 130))
    check(gpu, model, [{"x": noise(n, 70), "r": noise(n, 130)} for n in (3, 0, 1, 4, 5, 17, 900, 2777)])
    assert len(launches(model)) == 1


def test_transposed_and_broadcast_operands(gpu):
    model = parse("""g (float[2,1,k,n] a, float[1,3,m,k] b) => (y) {
        l = Transpose<perm=[0,1,3,2]>(a) r = Transpose<perm=[0,1,3,2]>(b) y = MatMul(l, r) }""")
    sizes = [(7, 9, 5), (1, 1, 1), (3, 0, 2), (2, 5, 0), (150, 67, 131), (270, 19, 290)]
    check(gpu, model, [{"a": noise(2, 1, k, n), "b": noise(1, 3, m, k)} for n, k, m in sizes])


@pytest.mark.parametrize(("name", "dtype"), [("double", np.float64), ("int64", np.int64)])
def test_wide_types(gpu, name, dtype):
    model = parse(f"g ({name}[2,9,75] x) => (y) {{ y = MatMul(x, w) }}", w=noise(2, 75, 70, dtype=dtype))
    check(gpu, model, [{"x": noise(2, 9, 75, dtype=dtype)}], 1e-13)


def test_bytes_are_summed_exactly(gpu):
    model = parse(
        "g (uint8[1,4,9,7] x) => (y) { c = ConvInteger<pads=[1,1,1,1]>(x, w) y = Neg(c) }",
        w=noise(40, 4, 3, 3, dtype=np.int8),
    )
    check(gpu, model, [{"x": noise(1, 4, 9, 7, dtype=np.uint8)}])


def test_half_floats_are_read_where_they_lie(gpu):
    model = parse("g (float16[6,129] x) => (y) { y = MatMul(x, w) }", w=noise(129, 130, dtype=np.float16))
    check(gpu, model, [{"x": noise(6, 129, dtype=np.float16)}], 1e-3)
    assert len(launches(model)) == 1
    assert {slot.dtype for slot in program_for(model).slots} == {np.dtype(np.float16)}


def test_a_large_matrix_is_narrowed_and_taken_in_pieces_under_a_limit(gpu):
    weights = noise(300, 9001, dtype=ml_dtypes.bfloat16).astype(np.float32)
    model = parse("g (float[n,300] x) => (y) { p = MatMul(x, w) y = Add(p, b) }", w=weights, b=noise(9001))
    check(gpu, model, [{"x": noise(n, 300)} for n in (2, 20)], memory_limit=3 << 20)
    assert np.dtype(ml_dtypes.bfloat16) in {slot.dtype for slot in program_for(model).slots}


def test_convolution_with_strides_dilations_padding_and_groups(gpu):
    model = parse(CONV, w=noise(70, 3, 3, 2), b=noise(70))
    sizes = [(2, 5, 6), (0, 3, 3), (1, 1, 2), (3, 61, 47)]
    check(gpu, model, [{"x": noise(n, 6, h, v)} for n, h, v in sizes])


def test_convolution_in_three_dimensions_with_fed_weights(gpu):
    model = parse(
        """g (float[2,5,4,3,6] x, float[7,5,2,1,3] w) => (y) {
        c = Conv<pads=[0,0,1,1,0,1], strides=[1,1,2]>(x, w) y = Conv(c, v) }""",
        v=noise(33, 7, 2, 2, 1),
    )
    check(gpu, model, [{"x": noise(2, 5, 4, 3, 6), "w": noise(7, 5, 2, 1, 3)}])


def test_depthwise_convolution_and_pooling(gpu):
    model = parse(
        """g (float[n,5,h,11] x) => (y) {
        d = Conv<pads=[1,4,2,4], dilations=[2,1], group=5>(x, w)
        y = MaxPool<kernel_shape=[3,2], pads=[1,1,1,0], strides=[2,3]>(d) }""",
        w=noise(5, 1, 2, 9),
    )
    check(gpu, model, [{"x": noise(n, 5, h, 11)} for n, h in [(2, 7), (0, 4), (1, 1), (3, 40)]])


def test_attention_for_any_number_of_queries_and_keys(gpu):
    model, sizes = (
        attention_model(40, 24),
        [(7, 9), (70, 131), (2, 200), (4, 64), (5, 65), (0, 4), (3, 0), (6, 0)],
    )
    check(gpu, model, [attention_feeds(*size, 40, 24) for size in sizes])
    assert [launch.family for launch in launches(model)] == ["attention"] * 2


def test_attention_with_wide_heads(gpu):
    check(gpu, attention_model(131, 150), [attention_feeds(n, 75, 131, 150) for n in (33, 3)])


def test_a_single_query_keeps_nan(gpu):
    model = parse("""g (float[3,1,8] q, float[3,8,m] k, float[3,m,8] v, float[3,1,m] b) => (y) {
        s = MatMul(q, k) t = Add(s, b) p = Softmax(t) y = MatMul(p, v) }""")
    bias = noise(3, 1, 150)
    bias[0], bias[1, 0, 99] = -np.inf, np.nan
    check(gpu, model, [{"q": noise(3, 1, 8), "k": noise(3, 8, 150), "v": noise(3, 150, 8), "b": bias}])


def test_the_gradient_of_attention(gpu):
    runs = []
    for queries, keys in [(37, 21), (5, 70)]:
        shapes = {"a": (queries, 16), "b": (keys, 16), "c": (keys, 32)}
        mask = noise(queries, keys) > 0.5
        mask[2] = True
        runs.append({name: noise(2, *shape) / 2 for name, shape in shapes.items()} | {"mask": mask})
    model = layer(STEPS["emptied"], np.float32, (2,), 16, 32)
    assert "attention_gradient" in [node.op for node in settled(model, runs[0])[0].nodes]
    found = compiled_gradients(model, runs, lambda twin, threads: stolon.load(twin, device=gpu))
    for feeds, (_, *gradients) in zip(runs, found, strict=True):
        assert_close(gradients, interpret(*settled(model, feeds))[1:], 2e-5)


def test_a_device_with_small_work_groups(gpu, monkeypatch):
    retarget(monkeypatch, gpu, largest_group=32)
    check(
        gpu, parse(LINEAR, w=noise(70, 130)), [{"x": noise(n, 70), "r": noise(n, 130)} for n in (3, 70, 300)]
    )
    retarget(monkeypatch, gpu, largest_group=8)
    with pytest.raises(stolon.DeviceError, match="work-groups of 16 threads"):
        stolon.load(parse(LINEAR, w=noise(70, 130)), device=gpu)


@pytest.fixture
def blas_calls(gpu, monkeypatch):
    """Gives a GPU the product that `abi` describes, in NumPy, and lists its calls."""
    driver, calls = stolon.device(gpu).driver, []
    launch = type(driver.queue(0)).launch

    def read(queue, address, batch, batch_stride, shape, pitch, transposed):
        height, width = shape[::-1] if transposed else shape
        assert pitch >= width
        memory = driver.pinned(((batch - 1) * batch_stride + (height - 1) * pitch + width) * 4)
        queue.download(memory, address)
        queue.mark().synchronize()
        matrices = np.ndarray((batch, height, width), np.float32, memory, 0, (batch_stride * 4, pitch * 4, 4))
        return matrices.mT if transposed else matrices

    def launch_or_multiply(queue, module, kernel, groups, threads, arguments):
        if kernel != BLAS_MATMUL:
            return launch(queue, module, kernel, groups, threads, arguments)
        calls.append(p := BlasMatmul(*arguments[: len(BlasMatmul._fields)]))
        a = read(queue, p.a, p.batch, p.a_batch_stride, (p.rows, p.depth), p.a_pitch, p.a_transposed)
        b = read(queue, p.b, p.batch, p.b_batch_stride, (p.depth, p.columns), p.b_pitch, p.b_transposed)
        result = driver.pinned(p.batch * p.rows * p.columns * 4)
        result.view(np.float32)[:] = (a @ b).ravel()
        queue.upload(p.c, result)
        return queue.mark().synchronize()

    retarget(monkeypatch, gpu, has_blas=True)
    monkeypatch.setattr(type(driver.queue(0)), "launch", launch_or_multiply)
    monkeypatch.setattr(type(driver.queue(0)), "replay", lambda queue, key, module, enqueue: enqueue())
    return calls


def test_large_products_go_to_blas_as_they_lie(gpu, blas_calls):
    model = parse(
        """g (float[3,40,n] a, float[3,50,90] b) => (y) {
        s = Slice(b, first, last, axis) l = Transpose<perm=[0,2,1]>(a) r = Transpose<perm=[0,2,1]>(s)
        p = MatMul(l, r) y = MatMul(p, w) }""",
        first=[7],
        last=[47],
        axis=[2],
        w=noise(50, 33),
    )
    check(gpu, model, [{"a": noise(3, 40, n), "b": noise(3, 50, 90)} for n in (45, 0)])
    batched, stacked = (call[3:] for call in blas_calls)
    assert batched == (45, 50, 40, 1, 1, 45, 90, 3, 1800, 4500, 0)
    assert stacked == (135, 33, 50, 0, 0, 50, 33, 1, 0, 0, 0)


def test_a_pointwise_convolution_goes_to_blas_and_tf32_only_on_request(gpu, blas_calls):
    model = parse(
        "g (float[n,5,3,40] x) => (y) { t = Transpose<perm=[0,3,1,2]>(x) y = Conv(t, w, b) }",
        w=noise(36, 40, 1, 1),
        b=noise(36),
    )
    for precision in ("exact", "tf32"):
        check(gpu, model, [{"x": noise(2, 5, 3, 40)}], precision=precision)
    assert [(call.rows, call.precision) for call in blas_calls] == [(30, 0), (30, 1)]


def test_small_products_keep_their_epilogue():
    model = parse(LINEAR.replace("[n,", "[8,"), w=noise(70, 130))
    assert [launch.kernel for launch in launches(model, replace(OPENCL, has_blas=True))] == ["dot_0"]


@pytest.mark.parametrize("name", ["conv", "attention"])
def test_kernels_stay_in_registers_on_cuda(name):
    pytest.importorskip("cuda.bindings")
    model = parse(CONV, w=noise(70, 3, 3, 2), b=noise(70)) if name == "conv" else attention_model(128, 128)
    source = compiler_for(model, GpuTarget("cuda", "sm_80")).assembly(runnable_targets()[0], "*")
    nvrtc.cubin(source, "sm_80", report := io.StringIO())
    assert set(re.findall(r"(\d+) bytes (?:spill|stack)", report.getvalue())) == {"0"}

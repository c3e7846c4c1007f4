"""The GPU's kernels for elementwise work, reductions, scatter and cumulate, against the interpreter."""

from contextlib import suppress
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

import stolon
from stolon.backends.cpu.target import host_target
from stolon.backends.discovery import drivers
from stolon.backends.gpu.driver import DeviceAddress
from stolon.backends.gpu.target import GpuTarget, Placement
from stolon.cache import Cache
from stolon.codegen.expressions.assignment import Assignment
from stolon.codegen.expressions.lazy import Lazy
from stolon.codegen.expressions.terms import Access, Apply, Buffer, Literal, Lookup
from stolon.codegen.gpu import nvrtc
from stolon.codegen.gpu.backend import GpuBackend
from stolon.codegen.gpu.kernel import GpuKernel
from stolon.codegen.gpu.ordered import axes_apart
from stolon.codegen.gpu.pointwise import pointwise
from stolon.core.dims import symbol
from stolon.core.dtypes import BOOL, F32, I64, is_float, is_half
from stolon.ir.primitive import Mismatch, Type
from stolon.ir.primitives.elementwise import PRIMITIVES
from stolon.loading.onnx_compiler import OnnxCompiler
from stolon.loading.programs import Programs
from stolon.program.program import Segment, Specialisation
from stolon.storage.source import Source
from tests.helpers.models import assert_close, parse, run_interpreter

INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
DTYPES = [BOOL, *INTEGERS, *map(np.dtype, (np.float16, ml_dtypes.bfloat16, np.float32, np.float64))]
COMPARISONS, BITWISE = {"eq", "lt", "le"}, {"and", "or", "xor", "shl", "shr"}
BINARY = {"add", "sub", "mul", "div", "rem", "pow", "max", "min"} | COMPARISONS | BITWISE
EXACT = BINARY - {"pow"} | {"neg", "abs", "sqrt", "floor", "ceil", "round", "where", "cast", "bitcast"}
rng = np.random.default_rng(0)


def noise(*shape):
    return rng.standard_normal(shape, dtype=np.float32)


def edges(dtype):
    if dtype == BOOL:
        return np.array([False, True])
    if not is_float(dtype):
        low, high, bits = np.iinfo(dtype).min, np.iinfo(dtype).max, dtype.itemsize * 8
        numbers = (low, low + 1, -7, -2, -1, 0, 1, 2, 3, bits - 1, bits, bits + 1, 2049, 2051, high - 1, high)
        return np.array([number for number in numbers if low <= number <= high], dtype)
    info = ml_dtypes.finfo(dtype)
    small, large = (0, 0.3, 0.5, 1, 1.5, 2.5, 3, 20, 100), (127.5, 255.5, 65519.9, 2**31, 2**32, 2**63, 2**64)
    sizes = np.array([*small, *large, np.inf, *map(float, (info.smallest_subnormal, info.tiny, info.max))])
    with np.errstate(over="ignore"):
        return np.concatenate([sizes, -sizes, [np.nan]]).astype(dtype)


class Use(NamedTuple):
    primitive: object
    operands: tuple[int, ...]  # of the two values and the condition
    attributes: dict
    dtype: np.dtype


def uses_of(dtype):
    """Every elementwise primitive that takes `dtype`, and every conversion from it."""
    types, uses = [Type(dtype, ()), Type(dtype, ()), Type(BOOL, ())], []
    for primitive in PRIMITIVES:
        operands = (2, 0, 1) if primitive.name == "where" else (0, 1) if primitive.name in BINARY else (0,)
        for attributes in [{"dtype": to} for to in DTYPES] if primitive.name.endswith("cast") else [{}]:
            with suppress(Mismatch):
                result = primitive.infer(*(types[i] for i in operands), **attributes)
                uses.append(Use(primitive, operands, attributes, result.dtype))
    return [x for x in uses if x.primitive.name != "bitcast" or x.dtype != BOOL]


def joint_kernel(target, uses, dtype, count):
    """One kernel for all the uses, and its operands and results."""
    operands = [Lazy.dense(Buffer(x, count), (count,)) for x in (dtype, dtype, BOOL)]
    results = [Lazy.dense(Buffer(x.dtype, count), (count,)) for x in uses]
    terms = [Apply(x.dtype, x.primitive.name, tuple(operands[i].term for i in x.operands)) for x in uses]
    k = GpuKernel(target, "pointwise")
    pointwise(k, Assignment.of_several([Lazy((count,), term) for term in terms], results))
    return k, operands, results


def run_uses(gpu, uses, arrays):
    """Below the frontend, which does not reach every primitive with every type."""
    driver = drivers(gpu)[0]
    k, operands, outputs = joint_kernel(driver.target, uses, arrays[0].dtype, arrays[0].size)
    backend, queue, pitch = GpuBackend("gpu", driver.target), driver.queue(0), arrays[0].size * 8
    name, buffers = backend.add(k), [x.buffer for x in (*operands, *outputs)]
    host = driver.pinned(pitch * (len(buffers) + 1))
    host[:] = 0
    views = [host[i * pitch :].view(x.dtype)[: x.count] for i, x in enumerate(buffers)]
    for view, array in zip(views, arrays, strict=False):
        view[:] = array
    start, module = driver.allocate(host.size, 256), driver.load(backend.code())
    places = [*map(buffers.index, k.arguments), len(buffers)]
    queue.upload(start, host)
    queue.launch(module, name, k.units, k.grain, [*(DeviceAddress(start + i * pitch) for i in places), 1])
    queue.download(host, start)
    queue.mark().synchronize()
    driver.free(start)
    return [view.copy() for view in views[len(arrays) :]]


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_elementwise_primitive_on_edge_values(gpu, dtype):
    a, b = (x.ravel() for x in np.meshgrid(edges(dtype), edges(dtype)))
    arrays, uses = [a, b, np.arange(a.size) % 3 == 0], uses_of(dtype)
    for use, result in zip(uses, run_uses(gpu, uses, arrays), strict=True):
        name, label = use.primitive.name, f"{use.primitive.name} to {use.dtype}"
        with np.errstate(all="ignore"):
            (expected,) = use.primitive.run([arrays[i] for i in use.operands], use.attributes)
            got, wanted = (x.astype(np.float64) if is_float(use.dtype) else x for x in (result, expected))
        if name in EXACT or not is_float(use.dtype):
            np.testing.assert_array_equal(got, wanted, label)
        else:
            info, units = ml_dtypes.finfo(dtype), 1 if is_half(dtype) else 16  # the most that OpenCL allows
            slack = units * float(info.eps), units * float(info.smallest_subnormal)
            np.testing.assert_allclose(got, wanted, *slack, err_msg=label)


@pytest.mark.parametrize(
    ("dtype", "above_a_tie"), [("f8", 257 + 2.0**-40), ("i4", (257 << 20) + 1), ("i8", -(257 << 50) - 1)]
)
def test_a_cast_to_16_bits_rounds_once(gpu, dtype, above_a_tie):
    x = np.array([above_a_tie], dtype)
    [use] = [x for x in uses_of(x.dtype) if x.primitive.name == "cast" and x.dtype == ml_dtypes.bfloat16]
    [got] = run_uses(gpu, [use], [x, x, np.array([True])])
    assert float(got[0]) == pytest.approx(above_a_tie * 258 / 257, rel=1e-6)


def check(gpu, model, *feeds, tolerance=1e-5):
    with stolon.load(model, device=gpu, threads=1) as loaded:
        for feed in feeds:
            outputs = [np.asarray(x) for x in loaded.run(feed).values()]
            assert_close(outputs, run_interpreter(model, feed), tolerance)


def test_transposed_operands(gpu):
    model = parse(
        """g (float[B,M,N] x, float16[N,M] h, float[N,B,M] r) => (float[N,B,M] y) {
        t = Transpose<perm=[2,0,1]>(x) w = Cast<to=1>(h) u = Unsqueeze(w, one)
        s = Mul(t, u) y = Add(s, r) }""",
        one=[1],
    )
    sizes = [(2, 70, 33), (1, 1, 1), (3, 0, 5), (1, 32, 64)]
    check(
        gpu,
        model,
        *({"x": noise(b, m, n), "h": noise(n, m).astype("f2"), "r": noise(n, b, m)} for b, m, n in sizes),
    )


@pytest.mark.parametrize("axes", [[0], [2], [0, 2]], ids=str)
def test_norms_along_any_axes(gpu, axes):
    model = parse(
        f"g (float[A,B,C] x) => (float[A,B,C] y) {{ y = MeanVarianceNormalization<axes={axes}>(x) }}"
    )
    check(gpu, model, *({"x": noise(*x)} for x in [(5, 6, 7), (70, 3, 300), (9, 0, 9)]), tolerance=1e-4)


@pytest.mark.parametrize(
    ("shape", "axis"), [((37, 3), 1), ((37, 40), 1), ((3, 70_000), 1), ((9000, 5), 0)], ids=str
)
def test_softmax_of_short_rows_and_of_a_few_long_ones(gpu, shape, axis):
    model = parse(f"g (float{list(shape)} x) => (float{list(shape)} y) {{ y = Softmax<axis={axis}>(x) }}")
    x = noise(*shape)
    x[1, 1], x[2, 2] = -np.inf, np.nan
    check(gpu, model, {"x": x})


@pytest.mark.parametrize("length", [20, 700])
def test_cudas_shuffles_add_up_when_opencl_stands_in_for_them(opencl, length, monkeypatch, tmp_path):
    distances = set()

    def shuffled(k, value, distance):
        distances.add(distance)
        (board := k.local(value.dtype, k.grain))[k.thread] = value
        k.barrier()
        return board[k.thread ^ distance]

    monkeypatch.setenv("STOLON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(GpuKernel, "has_shuffles", True)
    monkeypatch.setattr(GpuKernel, "shuffled", shuffled)
    model = parse(f"g (float[N,{length}] x) => (float[N,{length}] y) {{ y = Softmax(x) }}")
    check(opencl, model, {"x": noise(3, length)}, {"x": noise(70, length)})
    assert distances == ({1, 2} if length == 20 else {1, 2, 4, 8, 16})


def test_totals_of_any_length(gpu):
    model = parse(
        """g (float16[N,40] h, int8[N,40] i) => (float16[40] bias, int8 top) {
            bias = ReduceSum<keepdims=0>(h, zero) top = ReduceMax<keepdims=0>(i) }""",
        zero=[0],
    )
    feeds = [np.rint(noise(rows, 40) * 9) for rows in (0, 1, 9, 5000)]
    check(gpu, model, *({"h": x.astype("f2"), "i": x.astype("i1") - 60} for x in feeds), tolerance=0)


def test_a_long_sum_stays_accurate(gpu):
    model = parse("g (float[N] x) => (float y) { y = ReduceSum<keepdims=0>(x) }")
    check(gpu, model, {"x": np.full(3_000_000, 0.1, np.float32)}, tolerance=2e-6)


@pytest.mark.parametrize("axis", [0, 1])
def test_more_rows_and_zeros_after_a_row_change_no_bit_of_its_sum(gpu, axis):
    model = parse("g (float[M,N] x) => (float[K] y) { y = ReduceSum<keepdims=0>(x, axes) }", axes=[axis])
    rows = noise(4, 3000)
    padded = (np.pad(rows, [(0, more), (0, zeros)]) for more, zeros in [(0, 0), (0, 200_000), (2000, 0)])
    with stolon.load(model, device=gpu) as loaded:
        first, *others = (loaded.run({"x": x if axis else x.T})["y"][:4] for x in padded)
    assert_close([first], [rows.sum(1)])
    for sums in others:
        np.testing.assert_array_equal(sums, first)


def test_running_sums(gpu):
    model = parse(
        """g (float[M,N] x) => (float[M,N] y, float[M,N] z) {
            y = CumSum(x, zero) z = CumSum<reverse=1>(x, one) }""",
        zero=np.int64(0),
        one=np.int64(1),
    )
    check(
        gpu,
        model,
        *({"x": np.rint(noise(*x) * 9)} for x in [(1, 1), (3, 700), (300, 37), (0, 4)]),
        tolerance=0,
    )


def test_repeated_indices_meet_in_order(gpu):
    model = parse("""g (float[V,W] x, int64[N,1] rows, int64[N,W] each, float[N,W] u)
        => (float[V,W] sums, float[V,W] last) {
        sums = ScatterND<reduction="add">(x, rows, u) last = ScatterElements(x, each, u) }""")
    feeds = [
        {
            "x": noise(v, w),
            "rows": rng.integers(-v, v, (n, 1)),
            "each": rng.integers(-v, v, (n, w)),
            "u": noise(n, w),
        }
        for v, w, n in [(11, 40, 300), (1, 1, 5), (4, 3, 0)]
    ]
    check(gpu, model, *feeds, tolerance=0)


def test_only_axes_on_which_updates_cannot_meet_run_in_parallel():
    rows, width = symbol("rows"), symbol("width")
    lookup = Lookup(Literal(I64, 0), rows, width, None)
    assert axes_apart(Access(Buffer(F32, rows * width), 0, (0, 1), (lookup,)), (9, width)) == [1]
    overlapping_windows = Access(Buffer(F32, 90), 0, (9, 2, 1))
    assert axes_apart(overlapping_windows, (10, 4, 3)) == [0]


@pytest.mark.parametrize("stray", [5, -6, 2**32, -(2**63)])
@pytest.mark.parametrize(
    "nodes",
    ["r = Gather(x, i) y = Softmax(r)", "r = Unsqueeze(i, one) y = ScatterND(x, r, x)"],
    ids=["gather", "scatter"],
)
def test_an_index_out_of_range_is_an_error(gpu, nodes, stray):
    model = parse(f"g (float[5,40] x, int64[5] i) => (float[5,40] y) {{ {nodes} }}", one=[1])
    feeds = {"x": noise(5, 40), "i": np.array([0, 1, -1, 3, 2])}
    with stolon.load(model, device=gpu, threads=1) as loaded:
        with pytest.raises(stolon.InputError, match="index"):
            loaded.run(feeds | {"i": np.array([0, 1, stray, 3, 2])})
        assert_close(map(np.asarray, loaded.run(feeds).values()), run_interpreter(model, feeds))


def sums_of_many(outputs, each):
    """Every output adds up inputs of its own, as a balanced tree."""
    names = [[f"x{i}_{j}" for j in range(each)] for i in range(outputs)]
    nodes = []
    for i, row in enumerate(map(list, names)):
        while len(row) > 2:
            nodes.append(f"s{len(nodes)} = Add({row.pop(0)}, {row.pop(0)})")
            row.append(f"s{len(nodes) - 1}")
        nodes.append(f"y{i} = Add({row[0]}, {row[1]})")
    feeds = {name: noise(5) for row in names for name in row}
    inputs, results = (
        ", ".join(f"float[5] {x}" for x in xs) for xs in (feeds, [f"y{i}" for i in range(outputs)])
    )
    return parse(f"g ({inputs}) => ({results}) {{ {' '.join(nodes)} }}"), feeds


@pytest.mark.parametrize(("outputs", "each"), [(1, 64), (3, 24)])
def test_a_kernel_has_no_more_arguments_than_opencl_promises(gpu, outputs, each):
    model, feeds = sums_of_many(outputs, each)
    placement = Placement("gpu", gpus=(("gpu", GpuTarget("opencl")),))
    compiler = OnnxCompiler(Source(model.SerializeToString()), placement=placement)
    program = compiler.compile(Specialisation({}), host_target(), lambda _: 0, lambda *_: None)
    launches = [x for step in program.steps if isinstance(step, Segment) for x in step.launches]
    assert max(16 * len(launch.arguments) for launch in launches) + 24 <= 1024
    check(gpu, model, feeds)


def test_too_many_arguments_are_named():
    k = GpuKernel(GpuTarget("opencl"), "pointwise")
    for number in range(126):
        k.size(symbol(f"n{number}"))
    with pytest.raises(stolon.DeviceError, match="1032 bytes of arguments"):
        GpuBackend("gpu", k.target).add(k)


def test_indices_are_64_bits_wide_unless_the_tensors_are_known_to_fit():
    [neg] = [x for x in uses_of(F32) if x.primitive.name == "neg"]
    for count, width in [(1000, 32), (2**31, 64), (symbol("n"), 64)]:
        k, _, _ = joint_kernel(GpuTarget("cuda"), [neg], F32, count)
        assert f"typedef i{width} idx" in k.text("")


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_every_family_compiles_for_cuda(architecture):
    pytest.importorskip("cuda.bindings")
    model = parse(
        """g (float[N,4,8,8] x, int64[N] ids) => (float[N,4,4,4] y, float16[4,8,8,N] z) {
            c = Conv<pads=[1,1,1,1]>(x, f) p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(c) q = MatMul(p, w)
            t = Transpose<perm=[0,1,3,2]>(p) s = MatMul(q, t) e = Softmax(s) a = MatMul(e, p)
            n = LayerNormalization(a, scale) r = CumSum(n, zero) at = Unsqueeze(ids, one)
            y = ScatterND(r, at, n)
            g = Gather(x, ids) h = Cast<to=10>(g) z = Transpose<perm=[1,2,3,0]>(h) }""",
        f=noise(4, 4, 3, 3),
        w=noise(4, 4),
        scale=noise(4),
        zero=np.int64(0),
        one=[1],
    )
    placement = Placement("cuda:0", gpus=(("cuda:0", GpuTarget("cuda", architecture)),))
    compiler = OnnxCompiler(Source(model.SerializeToString()), placement=placement)
    program = compiler.compile(Specialisation({}), host_target(), lambda _: 0, lambda *_: None)
    launches = [x for step in program.steps if isinstance(step, Segment) for x in step.launches]
    families = {"pointwise", "reduction", "scatter", "cumulate", "dot", "conv", "pool", "attention"}
    assert {launch.family for launch in launches} >= families
    cubin = program.gpu_code["cuda:0"]
    assert cubin.startswith(b"\x7fELF")
    assert all(b"\0" + launch.kernel.encode() + b"\0" in cubin for launch in launches)


def test_every_elementwise_primitive_compiles_for_cuda():
    pytest.importorskip("cuda.bindings")
    backend = GpuBackend("gpu", GpuTarget("cuda", "sm_80"))
    names = [backend.add(joint_kernel(backend.target, uses_of(x), x, 100)[0]) for x in DTYPES]
    cubin = backend.code()
    assert all(name.encode() in cubin for name in names)


def test_a_gpu_that_is_newer_than_nvrtc_gets_ptx():
    pytest.importorskip("cuda.bindings")
    source = 'extern "C" __global__ void nothing() {}'
    assert nvrtc.cubin(source, "sm_90").startswith(b"\x7fELF")
    assert b".entry nothing" in nvrtc.cubin(source, "sm_990")


def test_code_from_another_cuda_toolkit_is_not_taken_from_the_cache():
    pytest.importorskip("cuda.bindings")
    source = Source(parse("g (float[N] x) => (float[N] y) { y = Neg(x) }").SerializeToString())

    def is_compiled_anew(toolkit):
        placement = Placement("cuda:0", gpus=(("cuda:0", GpuTarget("cuda", "sm_80", toolkit=toolkit)),))
        return next(Programs(source, Cache(), [host_target()], (), placement).candidates({}, ())).is_new

    assert [is_compiled_anew(toolkit) for toolkit in (13, 12, 13)] == [True, True, False]

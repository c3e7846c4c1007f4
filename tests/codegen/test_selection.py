"""The kernels that sort and select, against plain NumPy and ONNX Runtime."""

import numpy as np
import pytest

import stolon
from stolon.backends.cpu.target import runnable_targets
from stolon.runtime.calls.profiles import tracing
from tests.helpers.cuda import cuda_families
from tests.helpers.models import assert_close, load_for, parse, run_onnxruntime
from tests.helpers.sketches import noise, sketch
from tests.helpers.systems import name_of_target

f32, i64 = np.float32, np.int64
TARGETS = pytest.mark.parametrize("target", runnable_targets(), ids=name_of_target)
LENGTHS = (1, 2, 15, 16, 17, 33, 64, 129, 700, 4097)


def drawn(rng, dtype, *shape):
    """With the type's extremes, and with many ties or few."""
    if np.dtype(dtype).kind == "f":
        extremes = [-np.inf, -0.0, 0, np.inf, np.nan, -np.nan]
        values = rng.standard_normal(rng.choice([3, 5000]))
    else:
        extremes = np.iinfo(dtype).min, np.iinfo(dtype).max
        values = rng.integers(*extremes, rng.choice([3, 5000]), dtype)
    return rng.choice(np.concatenate([np.array(extremes, dtype), values.astype(dtype)]), shape)


def assert_is_top(found, x, k, axis, largest):
    ranks = np.unique(np.where(x != x, np.inf, x) if x.dtype.kind == "f" else x, return_inverse=True)[1]
    positions = np.argsort(-ranks if largest else ranks, axis, kind="stable").take(np.arange(k), axis)
    np.testing.assert_array_equal(found["y1"], positions, strict=True)
    assert found["y"].tobytes() == np.take_along_axis(x, positions, axis).tobytes() or x.dtype == np.float16


@pytest.mark.sweep
@TARGETS
@pytest.mark.parametrize(("dtype", "largest"), [(f32, 1), (np.uint64, 0), (np.float64, 1), (np.int8, 0)])
def test_top_k_for_any_k(target, dtype, largest):
    rng = np.random.default_rng(0)
    model = sketch(f"y, y1 = TopK<largest={largest}>(x, k)", {"x": np.ones((1, 1), dtype), "k": i64([1])})
    with load_for(model, [target], 2) as loaded:
        for length in LENGTHS:
            for k in {0, 1, length // 20, length // 2, length - 1, length}:
                x = drawn(rng, dtype, rng.choice([0, 1, 3, 70 if length < 200 else 2]), length)
                for ordered in (x, np.sort(x), np.sort(x)[:, ::-1]):
                    assert_is_top(loaded.run({"x": ordered, "k": i64([k])}), ordered, k, 1, largest)


@pytest.mark.sweep
@pytest.mark.parametrize(("k", "axis"), [(3, 2), (8, 1), (1, 0), (20, 1)])
@pytest.mark.parametrize("dtype", [f32, i64, np.uint32])
def test_a_fixed_k_along_any_axis(dtype, k, axis):
    rng = np.random.default_rng(0)
    model = sketch(f"y, y1 = TopK<axis={axis}>(x, k)", {"x": np.ones((1, 1, 1), dtype)}, k=i64([k]))
    with stolon.load(model, threads=2) as loaded:
        for length in (k, 21, 128, 129):
            for others in ((1, 1), (2, 3), (3, 19), (0, 5)):
                x = drawn(rng, dtype, *np.insert(others, axis, length))
                assert_is_top(loaded.run({"x": x}), x, k, axis, largest=True)


@pytest.mark.sweep
@TARGETS
def test_nonzero_of_any_size_and_density_compiles_once(target):
    rng = np.random.default_rng(0)
    with load_for(sketch("y = NonZero(x)", {"x": noise(1, 1, 1)}), [target], 2) as loaded:
        for shape in [(0, 2, 3), (2, 3, 0), (1, 1, 1), (4, 4, 4), (5, 13, 1), (1, 1, 4096), (7, 61, 301)]:
            for density in (0, 0.01, 0.5, 1):
                x = f32(rng.random(shape) < density) * -1
                np.testing.assert_array_equal(loaded.run({"x": x})["y"], np.nonzero(x))
        assert loaded.summary({"x": (1, 1, 1)}).host_ops == []
        assert len(loaded._variants()._executables) == 1


@pytest.mark.sweep
@pytest.mark.parametrize("ascending", [0, 1])
@pytest.mark.parametrize(("dtype", "row"), [(f32, ()), (i64, ()), (np.int8, (2,))])
def test_unique_of_few_and_of_many_values(dtype, row, ascending):
    rng, axis = np.random.default_rng(0), 0 if row else None
    nodes = f"y, y1, y2, y3 = Unique<sorted={ascending}{', axis=0' * len(row)}>(x)"
    with stolon.load(sketch(nodes, {"x": np.ones((1, *row), dtype)}), threads=2) as loaded:
        for length in (0, *LENGTHS, 20_000, 20_001):
            x = drawn(rng, dtype, length, *row)
            _, first, groups, counts = np.unique(x, True, True, True, axis)
            order = np.arange(len(first)) if ascending else np.argsort(first)
            expected = x[first[order]], first[order], np.argsort(order)[groups.ravel()], counts[order]
            assert_close(loaded.run({"x": x}).values(), expected, tolerance=0)


@pytest.mark.sweep
@TARGETS
def test_suppression_with_limits_that_are_fed(target):
    rng = np.random.default_rng(0)
    limits = {"most": i64([1]), "overlap": f32([0]), "least": f32([0])}
    nodes = "y = NonMaxSuppression(boxes, x, most, overlap, least)"
    model = sketch(nodes, {"boxes": noise(1, 1, 4), "x": noise(1, 1, 1), **limits})
    with load_for(model, [target], 2) as loaded:
        for length in LENGTHS[:-1]:
            for most, overlap, least in [
                (2**63 - 1, 0.5, 0),
                (3, 0, -9),
                (0, 0.5, 0),
                (40, 0.1, 1),
                (5, 1, 9),
            ]:
                scores = rng.standard_normal((2, rng.choice([1, 40]), length), f32).round(1)
                feeds = {"boxes": rng.standard_normal((2, length, 4), f32), "x": scores}
                feeds |= {"most": i64([most]), "overlap": f32([overlap]), "least": f32([least])}
                assert_close(loaded.run(feeds).values(), run_onnxruntime(model, feeds))


@pytest.mark.parametrize("nodes", ["v, y = TopK(x, k)", "is = Greater(x, four) y = NonZero(is)"])
def test_selection_needs_far_less_memory_than_its_input(nodes):
    model = parse(f"g (float[N] x) => (int64 y) {{ {nodes} }}", k=i64([100]), four=f32(4))
    model.graph.output[0].type.tensor_type.ClearField("shape")
    feeds = {"x": noise(4 << 20)}
    with stolon.load(model, memory_limit=2 << 20) as loaded:
        assert_close(loaded.run(feeds).values(), run_onnxruntime(model, feeds))


SELECTING = """e = Floor(x) y, y1 = TopK(e, k) y2 = NonZero(e) y3, y4, y5, y6 = Unique<sorted=0>(e)
    y7 = NonMaxSuppression(boxes, x, k, overlap, least) y8, y9 = TopK<axis=1, largest=0>(e, one)
    y10, y11 = Unique<axis=2>(e)"""


def selecting():
    feeds = {"x": noise(1, 1, 1), "boxes": noise(1, 1, 4), "k": i64([1])}
    return sketch(SELECTING, feeds, one=i64([1]), overlap=f32([0.2]), least=f32([-1]))


def test_a_gpu_selects_with_nothing_left_on_the_cpu(gpu):
    rng = np.random.default_rng(0)
    with stolon.load(selecting(), device=gpu) as loaded, stolon.load(selecting()) as on_cpu:
        for length, k in [(1, 1), (2, 0), (65, 65), (700, 5), (1500, 300), (3000, 1)]:
            x = rng.standard_normal((2, 3, length), f32) * rng.choice(f32([1, 300]))
            feeds = {"x": x, "boxes": rng.standard_normal((2, length, 4), f32), "k": i64([k])}
            with tracing() as trace:
                results = loaded.run(feeds)
            assert_close(results.values(), on_cpu.run(feeds).values(), tolerance=0)
            steps = [event for event in trace.events if event.get("cat") in ("kernel", "host")]
            assert len(steps) > sum("device" not in step["args"] for step in steps) == 1  # which reads `k`


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_selection_compiles_for_cuda(architecture):
    families = {
        "smallest",
        "sort_rows",
        "pack_bits",
        "count_bits",
        "locate_bits",
        "suppress_boxes",
        "list_boxes",
    }
    assert families <= cuda_families(selecting().SerializeToString(), architecture)

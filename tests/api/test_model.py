"""`stolon.load` and `Model`, as a caller meets them."""

import gc
import multiprocessing
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import stolon
from stolon.cache import Cache
from tests.helpers.models import assert_close, parse, run_onnxruntime
from tests.helpers.systems import forks, native_threads

rng = np.random.default_rng(0)
ENCODER = parse(
    """g (int64[batch,length] ids, float[batch,length] gain)
    => (float[batch,length,96] y, float[batch,96] pooled) {
        e = Gather(table, ids) g = Unsqueeze(gain, last) x = Mul(e, g) h = MatMul(x, w) a = Gelu(h)
        y = LayerNormalization(a, scale) pooled = ReduceSum<keepdims=0>(y, one) }""",
    table=rng.standard_normal((50, 128), dtype=np.float32),
    w=rng.standard_normal((128, 96), dtype=np.float32) / 8,
    scale=np.ones(96, np.float32),
    last=[-1],
    one=[1],
)


def feeds(batch=2, length=5):
    return {
        "ids": rng.integers(0, 50, (batch, length)),
        "gain": rng.random((batch, length), dtype=np.float32),
    }


def same(a, b):
    return list(a) == list(b) and all(np.array_equal(a[name], b[name]) for name in a)


@pytest.fixture(scope="module")
def model():
    with stolon.load(ENCODER, threads=2) as loaded:
        yield loaded


def test_describes_its_inputs_and_outputs(model):
    assert [(x.name, x.dtype, x.shape) for x in model.inputs] == [
        ("ids", np.int64, ("batch", "length")),
        ("gain", np.float32, ("batch", "length")),
    ]
    assert [x.name for x in model.outputs] == ["y", "pooled"]


def test_loads_a_path_bytes_or_a_proto(model, tmp_path):
    path, given = tmp_path / "modèle 1.onnx", feeds()
    path.write_bytes(ENCODER.SerializeToString())
    for source in (path, str(path), path.read_bytes()):
        assert same(stolon.load(source).run(given), model.run(given))


def test_one_compilation_serves_every_size(model):
    entries = Cache().info().entries
    for batch, length in [(1, 1), (1, 2), (3, 1), (2, 0), (0, 4), (4, 300)]:
        given = feeds(batch, length)
        assert model.run(given)["y"].shape == (batch, length, 96)
        if batch and length:
            assert_close(model.run(given).values(), run_onnxruntime(ENCODER, given), 1e-4)
    assert Cache().info().entries == entries


def test_results_do_not_depend_on_the_threads(model):
    given = feeds(8, 300)
    for threads in (1, 3, 8):
        assert same(stolon.load(ENCODER, threads=threads).run(given), model.run(given))


def test_takes_strided_read_only_foreign_and_nested_inputs(model):
    given = feeds()
    expected = model.run(given)
    frozen = {name: array.copy() for name, array in given.items()}
    for array in frozen.values():
        array.flags.writeable = False
    for form in (
        frozen,
        {name: np.asfortranarray(array) for name, array in given.items()},
        {name: np.repeat(array, 2, 1)[:, ::2] for name, array in given.items()},
        {name: array.astype(array.dtype.newbyteorder(">")) for name, array in given.items()},
        {name: array.tolist() for name, array in given.items()},
    ):
        assert same(model.run(form), expected)
    assert same(frozen, given)


def test_outputs_belong_to_the_caller():
    text = """g (float[2] x) => (float[2] same, float[2] a, float[2] b, float[2] known) {
        same = Identity(x) a = Neg(x) b = Identity(a) known = Identity(k) }"""
    x = np.float32([1, 2])
    with stolon.load(parse(text, k=np.float32([5, 6]))) as model:
        first = model.run({"x": x})
        for number, array in enumerate(first.values()):
            array[:] = number
        second = model.run({"x": x})
    gc.collect()
    assert [array.tolist() for array in first.values()] == [[0, 0], [1, 1], [2, 2], [3, 3]]
    assert [array.tolist() for array in second.values()] == [[1, 2], [-1, -2], [-1, -2], [5, 6]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gain": None}, r"'gain' is missing; the model takes 'ids': int64\[batch, length\]"),
        ({"gains": np.ones(1)}, "no input 'gains' .did you mean 'gain'"),
        ({"gain": np.ones(5, np.float32)}, r"'gain' should be float32\[batch, length\].*rank 1 instead of 2"),
        ({"gain": np.ones((2, 5))}, r"should be float32\[batch, length\], but is float64"),
        ({"gain": np.ones((2, 4), np.float32)}, "Mul node 'x'.*do not broadcast"),
        ({"ids": [[0.5] * 5] * 2}, "should be int64"),
        ({"ids": [[1], [2, 3]]}, "is no array"),
        ({"ids": np.full((2, 5), 50)}, "Gather node 'e': an index is out of range for an axis of size 50"),
        ({"ids": np.full((2, 5), -(2**62))}, "out of range"),
    ],
)
def test_a_wrong_feed_says_what_was_expected(model, change, message):
    given = feeds()
    before = model.run(given)
    with pytest.raises(stolon.InputError, match=message):
        model.run({name: feed for name, feed in (given | change).items() if feed is not None})
    assert same(model.run(given), before)


def test_a_declared_size_is_enforced():
    model = stolon.load(parse("g (float[N,3] x) => (float[N,3] y) { y = Relu(x) }"))
    with pytest.raises(stolon.InputError, match="axis 1 has size 4 instead of 3"):
        model.run({"x": np.ones((2, 4), np.float32)})


def test_a_stray_index_is_found_on_any_thread(model):
    for row in (0, 7):
        given = feeds(8, 300)
        given["ids"][row, -1] = 50
        with pytest.raises(stolon.InputError, match="out of range"):
            model.run(given)


def test_selects_outputs(model):
    assert list(model.run(feeds(), outputs=["pooled"])) == ["pooled"]
    with pytest.raises(stolon.InputError, match="no output 'pool'"):
        model.run(feeds(), outputs=["pool"])


def test_threads_that_miss_a_variant_together_load_it_once():
    def add(_):
        together.wait()
        return model.run({"a": np.float32([1, 2, 3]), "b": np.float32([4])})["y"].tolist()

    model = stolon.load(parse("g (float[N] a, float[N] b) => (float[N] y) { y = Add(a, b) }"))
    together = threading.Barrier(6)
    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(add, range(6))) == [[5, 6, 7]] * 6
    assert len(model._variants()._executables) == 2


def test_runs_from_many_threads(model):
    batches = [feeds(1 + i % 3, 20 + 7 * i) for i in range(12)]
    expected = [model.run(batch) for batch in batches]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(same, pool.map(model.run, batches * 20), expected * 20))


@forks
def test_runs_in_a_forked_child(model):
    given = feeds(8, 300)
    expected = model.run(given)

    def child():
        os._exit(not same(model.run(given), expected))

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    assert same(model.run(given), expected)
    process.join(60)
    assert process.exitcode == 0


def test_a_timeout_ends_the_run_and_leaves_the_model_usable():
    chain = " ".join(f"t{i + 1} = MatMul(t{i}, t0)" for i in range(40))
    model = stolon.load(parse(f"g (float[N,N] t0) => (float[N,N] t40) {{ {chain} }}"))
    with pytest.raises(stolon.Timeout):
        model.run({"t0": np.eye(1500, dtype=np.float32)}, timeout=0.001)
    np.testing.assert_array_equal(model.run({"t0": np.eye(3, dtype=np.float32)})["t40"], np.eye(3))


def test_a_summary_needs_no_shapes_where_a_size_of_one_is_too_small_to_run():
    model = parse(
        "g (float[1,2,h,3] x) => (y) { c = Conv(x, w) t = Transpose<perm=[0,2,3,1]>(c) y = MatMul(t, v) }",
        w=np.ones((8, 2, 3, 3), np.float32),
        v=np.ones((8, 5), np.float32),
    )
    assert stolon.load(model).summary().output_shapes == {"y": (1, 0, 1, 5)}


def test_summary(model):
    summary = model.summary({"ids": (4, 100)})
    assert summary.output_shapes == {"y": (4, 100, 96), "pooled": (4, 96)}
    assert summary.weight_bytes >= 4 * (50 * 128 + 128 * 96)
    assert 4 * 400 * (128 + 96) <= summary.workspace_lower_bound <= summary.workspace_bytes
    assert (summary.kernels, summary.host_ops) == (4, [])
    assert "[4, 100, 96]" in str(summary)


def test_close_ends_the_threads():
    model = stolon.load(ENCODER, threads=4)
    before = native_threads()
    model.run(feeds(8, 300))
    workers = native_threads() - before
    assert len(workers) == 3
    model.close()
    deadline = time.monotonic() + 10  # the kernel lists a thread for a moment after it was joined
    while workers & native_threads():
        assert time.monotonic() < deadline
    with pytest.raises(stolon.StolonError, match="closed"):
        model.run(feeds())


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"device": "tpu"}, stolon.DeviceError),
        ({"threads": 0}, stolon.InputError),
        ({"threads": 1.5}, stolon.InputError),
    ],
)
def test_refuses_wrong_options(options, error):
    with pytest.raises(error):
        stolon.load(ENCODER, **options)

"""Functions over values: the way into the compiler, and state that is updated in place."""

import numpy as np
import pytest

import stolon
from stolon.backends.arrays import copies, overlap
from stolon.cache import Cache
from stolon.core.ports import Port
from stolon.frontend.tracing import Traceable
from stolon.ir import ops
from stolon.ir.reading import read_dims
from stolon.loading.functions import CompiledFunction
from stolon.loading.linking import new_shared

F32, I64 = np.dtype("f4"), np.dtype("i8")
A, B = np.random.default_rng(0).standard_normal((2, 48, 48)).astype(F32)
SQUARES = [Port(name, F32, ("n", "n")) for name in "ab"]


@pytest.fixture(params=[("cpu", None), ("cpu", "1MiB"), ("opencl", None), ("opencl", "1MiB")], ids=str)
def shared(request):
    device, limit = request.param
    if device != "cpu":
        request.getfixturevalue(device)
    return new_shared(device, 2, limit, None)


@pytest.fixture
def cpu():
    return new_shared("cpu", 1, None, None)


def compiled(shared, function, inputs=SQUARES, donated=()):
    return CompiledFunction(Traceable("f", function, inputs, donated), shared)


def on(shared, *arrays):
    return copies(shared.device, shared.pool_on(shared.device), arrays, "state", persistent=True)


def in_place(function):
    return [donation.in_place for donation in function.variants.latest.program.donations]


def assert_all(actual, expected):
    for x, y in zip(actual, expected, strict=True):
        np.testing.assert_allclose(np.asarray(x), y, rtol=1e-4, atol=1e-4)


def test_the_cache_is_keyed_on_the_graph(cpu, tmp_path, monkeypatch):
    monkeypatch.setenv("STOLON_CACHE_DIR", str(tmp_path))
    other = A.copy()
    other[20, 20] += 1
    inputs = [Port("x", F32, A.shape)]
    for constant, entries in ((A, 1), (other, 2), (A.copy(), 2)):
        function = compiled(cpu, lambda x, c=constant: [x + x.builder.constant(c)], inputs)
        assert_all(function(B), [B + constant])
        assert Cache().info().entries == entries


def test_half_floats_are_computed_in_float32(cpu):
    function = compiled(cpu, lambda x: [x * x / x], [Port("x", np.dtype("f2"), (None,))])
    assert function(np.float16([1000]))[0].tolist() == [1000]


UPDATES = {
    "elementwise": (lambda a, b: [a + b, a * b], [A + B, A * B], [True, True]),
    "normalised": (lambda a, b: [a - ops.mean(a, [1])], [A - A.mean(1, keepdims=True)], [True]),
    "epilogue": (lambda a, b: [a + ops.matmul(b, b)], [A + B @ B], [True]),
    "unread": (lambda a, b: [ops.transpose(b, [1, 0])], [B.T], [True]),
    "transposed": (lambda a, b: [ops.transpose(a, [1, 0]) + b], [A.T + B], [False]),
    "own operand": (lambda a, b: [ops.matmul(a, b)], [A @ B], [False]),
    "swapped": (lambda a, b: [b, a], [B, A], [False, False]),
    "twins": (lambda a, b: [a + b, a + b], [A + B, A + B], [True, False]),
    "crossed": (lambda a, b: [ops.flip(b, 0), ops.flip(a, 1)], [B[::-1], A[:, ::-1]], [False, True]),
    "shrunk": (lambda a, b: [ops.narrow(a, 0, 1, a.shape[0] - 1)], [A[1:]], [False]),
}


@pytest.mark.parametrize("name", UPDATES)
def test_any_update_lands_in_its_state(shared, name):
    update, expected, direct = UPDATES[name]
    function, states = compiled(shared, update, donated="ab"[: len(expected)]), on(shared, A, B)
    results = function(*states)
    assert_all(results, expected)
    assert all(map(overlap, results, states))
    assert_all(states[len(expected) :], [A, B][len(expected) :])
    assert in_place(function) == direct


@pytest.mark.parametrize(
    ("other", "expected", "direct"),
    [
        (lambda old, new: ops.matmul(old, old), A @ A, True),
        (lambda old, new: old, A, False),
        (lambda old, new: ops.matmul(new, old), (A + B) @ A, False),
    ],
)
def test_other_results_see_the_old_state_and_the_new(shared, other, expected, direct):
    function = compiled(shared, lambda a, b: [a + b, other(a, a + b)], donated="a")
    (state,) = on(shared, A)
    assert_all([function(state, B)[1], state], [expected, A + B])
    assert in_place(function) == [direct]


@pytest.mark.parametrize("appends", [True, False])
def test_a_state_grows_within_its_capacity(shared, appends):
    def grow(cache, rows):
        longer = ops.concat([cache, rows * 2] if appends else [rows * 2, cache], 0)
        return [longer, ops.reduce(longer, "add", [0])]

    function = compiled(shared, grow, [Port(name, F32, (None, 48)) for name in ("cache", "rows")], ["cache"])
    (memory,), expected = on(shared, np.zeros((7, 48), F32)), A[:0]
    cache = memory.reshape(-1)[:0].reshape((0, 48))
    for rows in (A[:3], A[3:4], A[4:6]):
        expected = np.concatenate([expected, rows * 2][:: 1 if appends else -1])
        cache, total = function(cache, rows, memory={"cache": memory})
        assert_all([cache, np.asarray(memory)[: len(expected)]], [expected, expected])
        assert_all([np.asarray(total)[0]], [expected.sum(0)])
    with pytest.raises(stolon.InputError, match=r"'cache' has room for 336 elements, and grows to \[8, 48\]"):
        function(cache, A[:2], memory={"cache": memory})
    assert_all([cache], [expected])
    assert in_place(function) == [appends]
    program = function.variants.latest.program
    launches = [launch for step in program.steps for launch in getattr(step, "launches", ())]
    assert sum(program.outputs[0].slot in launch.writes for launch in launches) == 2 - appends


def test_a_run_that_starts_again_or_fails_has_changed_nothing(shared):
    def step(count, size, table, index):
        (length,) = read_dims(size * 2)
        ones = ops.full(count.builder, [count.builder.assume.concrete(length, guess=2)], 1, F32)
        return [count + 1, ones, ops.gather(table, index)]

    shapes = {"count": (F32, (4,)), "size": (I64, (1,)), "table": (F32, (48,)), "index": (I64, (1,))}
    function = compiled(shared, step, [Port(name, *type_) for name, type_ in shapes.items()], ["count"])
    (count,) = on(shared, np.zeros(4, F32))
    for calls, size in enumerate((1, 3, 1), 1):
        assert function(count, np.array([size]), A[0], np.array([5]))[1].shape == (2 * size,)
        assert_all([count], [[calls] * 4])
    with pytest.raises(stolon.StolonError, match="out of range"):
        function(count, np.array([1]), A[0], np.array([48]))
    assert_all([count], [[3] * 4])
    assert in_place(function) == [True]


def test_a_size_that_depends_on_data_is_checked_before_any_state_changes(cpu):
    def step(count, run, size):
        return [count + 1, ops.full(run.builder, read_dims(size), 7, F32)]

    inputs = [Port("count", F32, (1,)), Port("run", F32, (None,)), Port("size", I64, (1,))]
    function, count, run = compiled(cpu, step, inputs, ["count", "run"]), np.zeros(1, F32), np.zeros(3, F32)
    assert_all(function(count, run, np.array([2])), [[1], [7, 7]])
    with pytest.raises(stolon.InputError, match="'run' has room for 3"):
        function(count, run, np.array([4]))
    assert_all([count, run], [[1], [7, 7, 0]])


def test_state_that_is_written_in_place_takes_no_room_under_a_limit():
    shared, state = new_shared("cpu", 1, "64KiB", None), np.ones((512, 512), F32)
    compiled(shared, lambda a: [a * 3], SQUARES[:1], "a")(state)
    with pytest.raises(stolon.MemoryLimitError):
        compiled(shared, lambda a: [ops.transpose(a, [1, 0]) * 3], SQUARES[:1], "a")(state)
    assert (state == 3).all()


def test_wrong_state_is_named(cpu):
    function, a = compiled(cpu, lambda a, b: [a + b], donated="a"), A.copy()
    for arrays, memory, message in [
        ((a, a), {}, "'a' overlaps another input"),
        ((np.broadcast_to(a, a.shape), B), {}, "'a' must be dense and writable"),
        ((a.T, B), {}, "'a' of f must be a dense"),
        ((a.astype(float), B), {}, "'a' of f must be a dense"),
        ((a, B), {"a": A.copy()}, "'a' must be the start of the memory"),
        ((a, B[:2, :2].copy()), {}, "the sizes n differ"),
    ]:
        with pytest.raises(stolon.InputError, match=message):
            function(*arrays, memory=memory)
    assert (a == A).all()
    with pytest.raises(stolon.InputError, match="must first give the new state"):
        compiled(cpu, lambda a, b: [a < b], donated="a")

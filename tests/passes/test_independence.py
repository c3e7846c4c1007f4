"""The proof that a dimension is independent, and running in slices along it."""

import os
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import stolon
from stolon.backends.cpu.target import runnable_targets
from stolon.core.dims import symbol
from stolon.core.guards import Guard, GuardFailed, observe_type
from stolon.ir.counters import counter_of
from stolon.loading.onnx_compiler import OnnxCompiler
from stolon.passes.independence import independent_dimensions
from stolon.program.program import Independent, Specialisation
from stolon.program.serialise import dumps, loads
from stolon.runtime.offload.planning.slices import MOST_LENGTHS, copied_bytes, run_in_slices, slicings
from stolon.storage.source import Source
from tests.helpers.interpreter import interpret
from tests.helpers.models import assert_close, parse
from tests.helpers.random_graphs import Sketch
from tests.helpers.random_steps import STEPS

GRAPHS = int(os.environ.get("STOLON_RANDOM_GRAPHS", "300"))
SIZES = {"N": 5, "S": 3}
WEIGHTS = {
    name: np.random.default_rng(0).normal(size=shape).astype(np.float32)
    for name, shape in {
        "w": (4, 4),
        "filters": (2, 4, 3),
        "input_gates": (1, 8, 4),
        "gates": (1, 8, 2),
    }.items()
}
INTEGERS = {"zero": 0, "one": 1, "first": [0], "second": [1], "four": [4], "rest": [-1]}
INTEGERS |= {"rows": [-1, 4], "pairs": [-1, 2], "around": [0, 1, 0, 0, 1, 0], "before": [1, 0, 0, 0, 0, 0]}
PRELUDE = """
    shape = Shape(x)
    batch = Gather(shape, zero)
    length = Gather(shape, one)
    counter = Range(zero, batch, one)
    column = Unsqueeze(counter, second)
    steps = Range(zero, length, one)
"""


def model_of(body, inputs="float[N,S,4] x", outputs="y"):
    """`body` may use the weights, the integers and the prelude's values."""
    text = f"g ({inputs}) => ({outputs}) {{ {PRELUDE} {body.replace(';', ' ')} }}"
    return parse(text, **WEIGHTS, **{name: np.array(x, np.int64) for name, x in INTEGERS.items()})


def noise_for(model):
    random = np.random.default_rng(1)
    shapes = [
        [d.dim_value or SIZES[d.dim_param[0]] for d in x.type.tensor_type.shape.dim]
        for x in model.graph.input
    ]
    return [random.normal(size=shape).astype(np.float32) for shape in shapes]


def bindings_of(inputs):
    bindings = {}
    for position, array in enumerate(inputs):
        observe_type(bindings, f"in{position}", array)
    return bindings


def settled(model, inputs):
    """The optimised graph that serves `inputs`, and its results."""
    compiler, bindings = OnnxCompiler(Source(model.SerializeToString())), {}
    for _ in range(32):
        graph = compiler.graph(Specialisation(bindings))
        try:
            counters = [counter_of(0)] * (len(graph.inputs) - len(inputs))  # of a seeded random operator
            return graph, interpret(graph, [*inputs, *counters])
        except GuardFailed as failure:
            bindings = failure.bindings
    raise AssertionError("the guards never held")


def check_slices(model, inputs):
    """Compares every slicing with the whole run, and gives the dimensions that had one."""
    graph, whole = settled(model, inputs)
    program = SimpleNamespace(independent=independent_dimensions(graph), guards=graph.guards[""])
    ways = slicings(program, bindings_of(inputs))
    for slicing in ways:
        outputs = [np.full_like(x, 77) for x in whole]
        run_in_slices(slicing, inputs, outputs, lambda parts, _: interpret(graph, parts))
        assert_close(outputs, whole, 1e-6)
    return {slicing.along for slicing in ways}


def proven_axes(body):
    model = model_of(body)
    return {along.inputs[0] for along in check_slices(model, noise_for(model))}


SWAP = "Transpose<perm=[1,0,2]>"
FLAT_INDEX = "starts = Mul(column, length); flat = Reshape(x, rows); index = Add(starts, steps);"
CASES = {  # with the axes of x that are independent
    "elementwise": ("y = Tanh(x)", {0, 1}),
    "rows of a product": ("y = MatMul(x, w)", {0, 1}),
    "columns of a product": ("t = Transpose<perm=[0,2,1]>(x); y = MatMul(w, t)", {0, 1}),
    "inner axis of a product": ("t = Transpose<perm=[0,2,1]>(x); y = MatMul(t, x)", {0}),
    "two axes": ("t = Transpose<perm=[0,2,1]>(x); y = MatMul(x, t)", {0}),
    "attention": ("t = Transpose<perm=[0,2,1]>(x); s = MatMul(x, t); p = Softmax(s); y = MatMul(p, x)", {0}),
    "queries": ("s = MatMul(x, w); p = Softmax(s); y = MatMul(p, w)", {0, 1}),
    "convolution": ("t = Transpose<perm=[0,2,1]>(x); y = Conv<pads=[1,1]>(t, filters)", {0}),
    "pool": ("y = MaxPool<kernel_shape=[2]>(x)", {0, 1}),
    "pool along it": ("t = Transpose<perm=[0,2,1]>(x); y = MaxPool<kernel_shape=[3], pads=[1,1]>(t)", {0}),
    "reduction": ("y = ReduceSum<keepdims=0>(x, second)", {0}),
    "mean of the batch": ("m = ReduceMean(x, first); y = Sub(x, m)", {1}),
    "softmax": ("y = Softmax<axis=0>(x)", {1}),
    "running sum": ("y = CumSum(x, one)", {0}),
    "concat": ("y = Concat<axis=1>(x, x)", {0}),
    "pad": ("y = Pad(x, around)", {0}),
    "pad of the batch": ("y = Pad(x, before)", {1}),
    "slice": ("y = Slice(x, second, four, second)", {0}),
    "reversal": (
        "far = Constant<value_ints=[-9999999999999999]>(); y = Slice(x, rest, far, first, rest)",
        {1},
    ),
    "gather": ("y = Gather<axis=1>(x, first)", {0}),
    "gather from the batch": ("y = Gather(x, zero)", {1}),
    "merged and split": ("f = Reshape(x, rows); p = MatMul(f, w); y = Reshape(p, shape)", {0, 1}),
    "merged in the output": ("y = Reshape(x, pairs)", {0}),
    "merged second": (f"t = {SWAP}(x); y = Reshape(t, rows)", {1}),
    "split the other way": (f"t = {SWAP}(x); y = Reshape(t, shape)", set()),
    "merged both ways": (
        f"t = {SWAP}(x); a = Reshape(t, rows); b = Reshape(x, rows); y = Add(a, b)",
        set(),
    ),
    "filled": ("ones = ConstantOfShape(shape); y = Concat<axis=2>(x, ones)", {0, 1}),
    "size as a value": ("n = Cast<to=1>(batch); y = Div(x, n)", {1}),
    "position as a value": ("c = Unsqueeze(column, second); n = Cast<to=1>(c); y = Add(x, n)", {1}),
    "position as an output": ("y = Identity(column)", set()),
    "indexed by its counter": ("y = Gather(x, counter)", {0, 1}),
    "indexed by the one before": ("i = Sub(counter, one); y = Gather(x, i)", {1}),
    "indexed by a shifted counter": ("i = Add(counter, rest); y = Gather(x, i)", {1}),
    "flat index": (f"{FLAT_INDEX} y = Gather(flat, index)", {0}),
    "flat index into the row before": (f"{FLAT_INDEX} i = Add(index, rest); y = Gather(flat, i)", set()),
    "flat index of too short a step": ("flat = Reshape(x, rows); y = Gather(flat, counter)", set()),
    "gather of elements": ("i = ArgMax<axis=2>(x); y = GatherElements<axis=2>(x, i)", {0, 1}),
    "scatter of elements": (
        "i = ArgMax<axis=1>(x); m = ReduceMin(x, second); y = ScatterElements<axis=1>(x, i, m)",
        {0},
    ),
    "recurrence": ("y = LSTM<hidden_size=2>(x, input_gates, gates)", {1}),
    "dynamic quantisation": ("y, scale, point = DynamicQuantizeLinear(x)", set()),
    "the best of each row": ("k = Constant<value_ints=[2]>(); y, i = TopK(x, k)", {0, 1}),
    "the best rows": ("k = Constant<value_ints=[2]>(); y, i = TopK<axis=1>(x, k)", {0}),
    "a count": ("y = NonZero(x)", set()),
    "host operator": ("s = Transpose<perm=[0,2,1]>(x); m = MatMul(s, x); y = Det(m)", set()),
    "host operator on weights": ("d = Det(w); y = Mul(x, d)", {0, 1}),
    "random": ("r = RandomUniform<shape=[4], seed=1.0>(); y = Add(x, r)", set()),
}


@pytest.mark.parametrize(("body", "axes"), CASES.values(), ids=CASES)
def test_proves_just_the_independent_axes(body, axes):
    assert proven_axes(body) == axes


def test_a_flat_index_must_not_reach_the_next_row():
    body = "starts = Mul(counter, length); flat = Reshape(x, rows); i = Add(starts, one); y = Gather(flat, i)"
    assert proven_axes(body) == set()  # it does where the length is 1


def test_inputs_that_match_by_a_guard_are_cut_together():
    model = model_of(
        f"t = {SWAP}(b); s = Add(x, t); y = Mul(s, c)", "float[N,3,4] x, float[3,N2,4] b, float[4] c"
    )
    assert check_slices(model, noise_for(model)) == {Independent((0, 1, None), (0,))}


def test_an_output_may_lack_the_dimension_only_if_it_does_not_depend_on_it():
    for other, expected in (("Neg(c)", {Independent((0, None), (0, None))}), ("ReduceMax(x)", set())):
        model = model_of(f"y = Neg(x); z = {other}", "float[N,3] x, float[4] c", "y, z")
        assert check_slices(model, noise_for(model)) == expected


def test_a_later_guard_must_not_mention_the_dimension():
    model = model_of("y = Neg(x)", "float[N,3] x")
    graph, _ = settled(model, noise_for(model))
    assert independent_dimensions(graph)
    graph.guards["later"] = [Guard(symbol("later[0]"), "<=", symbol("in0.0"))]
    assert not independent_dimensions(graph)


def test_random_graphs_give_the_same_in_slices():
    sliced = 0
    for seed in range(GRAPHS):
        sketch = Sketch(seed, STEPS)
        for feeds in sketch.feeds[::2] if sketch.symbols else ():
            try:
                sliced += bool(check_slices(sketch.model(), list(feeds.values())))
            except AssertionError as error:
                error.add_note(f"seed {seed}")
                raise
    assert sliced >= GRAPHS // 10


def program_with(*guards, along=Independent((0,), (0,))):  # noqa: B008
    return SimpleNamespace(independent=(along,), guards=guards)


@pytest.mark.parametrize("total", [0, 1, 2, 3, 7, 32, 1000, 10**9])
def test_slicings_cover_the_dimension_from_halves_to_single_rows(total):
    ways = slicings(program_with(), {"in0.0": total})
    lengths = [way.length for way in ways]
    assert lengths == sorted(set(lengths), reverse=True)
    assert len(ways) <= MOST_LENGTHS
    assert lengths[:1] + lengths[-1:] == ([(total + 1) // 2, 1] if total > 1 else [])
    for way in ways:
        assert (way.count - 1) * way.length < total <= way.count * way.length
        assert way.bindings == {"in0.0": way.length}


def test_slicings_keep_the_guards():
    ways = slicings(program_with(Guard(symbol("in0.0"), "!=", 1)), {"in0.0": 8})
    assert [way.length for way in ways] == [4, 3, 2]


@pytest.mark.parametrize("axis", [0, 1])
def test_contiguous_slices_are_not_copied_and_copies_do_not_last(axis):
    x = np.arange(25.0).reshape(5, 5)
    y, earlier = np.empty_like(x), []

    def run(inputs, out):
        assert all(array() is None for array in earlier)
        assert inputs[0].flags.c_contiguous
        assert np.shares_memory(inputs[0], x) == (0 in out) == (axis == 0)
        result = np.negative(inputs[0], out=out.get(0))
        earlier.extend(map(weakref.ref, (inputs[0], result)))
        return [result]

    slicing = slicings(program_with(along=Independent((axis,), (axis,))), bindings_of([x]))[0]
    run_in_slices(slicing, [x], [y], run)
    np.testing.assert_array_equal(y, -x)


def test_a_compiled_program_keeps_its_dimensions_and_runs_in_slices():
    model = model_of("p = MatMul(x, w); y = Softmax(p)")
    compiler, (x,) = OnnxCompiler(Source(model.SerializeToString())), noise_for(model)
    program = loads(
        dumps(compiler.compile(Specialisation({}), runnable_targets()[0], lambda _: 0, lambda *_: None))
    )
    assert program.independent == (Independent((0,), (0,)), Independent((1,), (1,)))
    with stolon.load(model, threads=1) as loaded:
        whole = loaded.run({"x": x})["y"]
        for slicing in slicings(program, bindings_of([x])):
            y = np.empty_like(whole)
            run_in_slices(slicing, [x], [y], lambda parts, _: [loaded.run({"x": parts[0]})["y"]])
            assert_close([y], [whole])
            part = x[:, : slicing.length]
            assert copied_bytes(slicing, program) == (part.nbytes if slicing.along.inputs == (1,) else 0)

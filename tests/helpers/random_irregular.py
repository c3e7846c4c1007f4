"""Random graphs with loops, branches and selection, around and inside which go the ordinary steps.

Whatever decides, be it a condition, a key or a box, is computed exactly, so rounding can flip nothing. Ties
are frequent, since the standard says how each is broken.
"""

import os
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain

import numpy as np
from onnx import helper

from tests.helpers import random_steps
from tests.helpers.random_graphs import (
    ROUNDING,
    Sketch,
    Tensor,
    Unknown,
    derive,
    in_runs,
    pruned,
    type_code,
    volume,
)
from tests.helpers.random_steps import changed, scalar

IRREGULAR_GRAPHS = int(os.environ.get("STOLON_RANDOM_GRAPHS", "30"))
MOST_TURNS = 6
DEEPEST = 2  # bodies within bodies
COSTLY = (random_steps.conv, random_steps.transposed_conv, random_steps.pool, random_steps.attention)
ORDINARY = [step for step in random_steps.STEPS if step not in COSTLY]


class IrregularSketch(Sketch):
    """It is short, since each body is compiled by itself. Bodies capture all inputs and weights."""

    def __init__(self, seed):
        self.turns = []  # the counter of each loop that is open
        self.depth, self.shown = 0, []
        super().__init__(seed, ORDINARY)

    def grow(self, steps):
        x = self.extend(self.tensors[0], steps, self.between(0, 1))
        while (result := self.attempt(self.pick(SELECTION + CONTROL * 2), x)) is None:
            x = self.input("float32", [self.size(), self.size()])
        self.extend(result, [*steps, *SELECTION * 3], self.between(0, 2))

    def model(self):
        self.outputs = list(dict.fromkeys([*self.outputs, *(x for x in self.tensors if x in self.shown)]))
        return super().model()

    def extend(self, x, steps, length):
        for _ in range(length):
            tries = (self.attempt(self.pick(steps), x) for _ in range(8))
            x = next(filter(None, tries), x)
        return x

    def work(self, x):
        """What a body does to a tensor."""
        if self.chance(0.45):
            inner = CONTROL if self.depth < DEEPEST and self.chance(0.35) else SELECTION
            x = self.extend(x, inner, 1)
        return self.extend(x, ORDINARY, self.between(0, 2))

    @contextmanager
    def body(self, *parameters, turn=None):
        """Yields a function that makes the graph from its results."""

        def finish(*results):
            results = [self.node("Identity", x) for x in results]
            nodes = pruned(self.nodes, {x.name for x in results})
            return helper.make_graph(nodes, next(self.names), *map(declared, (parameters, results)))

        outer = self.nodes, self.tensors, self.turns, self.depth
        self.nodes, self.tensors, self.depth = [], [*self.tensors, *parameters], self.depth + 1
        self.turns = [*self.turns, turn] if turn else self.turns
        try:
            yield finish
        finally:
            self.nodes, self.tensors, self.turns, self.depth = outer

    def new(self, like, **changes):
        return replace(like, name=next(self.names), **changes)

    def several(self, op, inputs, results, **attributes):
        """A node with several results, of which it returns one. Most of the others become outputs."""
        results = [self.new(x) for x in results]
        names = ([x.name if x else "" for x in tensors] for tensors in (inputs, results))
        self.nodes.append(helper.make_node(op, *names, results[0].name, **attributes))
        self.random.shuffle(results)
        self.tensors += results[1:]
        self.shown += [x for x in results if self.chance(0.8)]
        return results[0]


def declared(tensors):
    shapes = {x: [size if isinstance(size, int) else None for size in x.shape] for x in tensors}
    return [helper.make_tensor_value_info(x.name, type_code(x.dtype), shapes[x]) for x in tensors]


def cast(g, x, dtype):
    return x if x.dtype == dtype else g.node("Cast", x, dtype=dtype, to=type_code(dtype))


def plain(g, x):
    """In a type for which ONNX Runtime has all of these operators."""
    return x if x.dtype in ("float32", "int64") else cast(g, x, "float32" if x.is_float else "int64")


def flat(g, x):
    return g.node("Reshape", x, [-1], shape=[Unknown(max(in_runs(volume(x.shape))))])


def bounded(g, x):
    return g.node("Clip", x, scalar(g, x, -3), scalar(g, x, 4))


def largest(g, x):
    """A scalar, even if `x` is empty."""
    x = flat(g, bounded(g, plain(g, x)))
    padded = g.node("Concat", x, g.constant(np.array([-3], x.dtype)), axis=0)
    return g.node("ReduceMax", padded, shape=(), keepdims=0)


def small_numbers(g, shape, below):
    """From 0 up. They differ from run to run, and from turn to turn of the loops that are open."""
    x = g.input("int64", shape, lambda sizes, _: g.numbers.integers(0, below, sizes))
    for turn in g.turns:
        x = g.node("Mod", g.node("Add", x, turn), scalar(g, x, below))
    return x


def flag(g, x):
    """A condition on `x` if that is exact, and otherwise on an input."""
    number = small_numbers(g, (), 4)
    if not x.error and g.chance(0.7):
        number = g.node("Add", number, cast(g, largest(g, x), "int64"))
    return g.node(
        "Less", g.node("Mod", number, scalar(g, number, 4)), scalar(g, number, g.between(2, 3)), dtype="bool"
    )


# Selection


def keys(g, x):
    """Exact, and of the shape of `x`."""
    if x.error or (g.turns and g.chance(0.3)):
        return cast(g, small_numbers(g, x.shape, g.pick((2, 5, 100))), g.pick(("float32", "int64")))
    return g.node("Round", plain(g, x)) if x.is_float and g.chance() else plain(g, x)


def top_k(g, x):
    if not x.rank:
        return None
    axis = g.between(0, x.rank - 1)
    count = derive(min, x.shape[axis], g.size())
    if isinstance(count, int):
        k = g.constant(np.array([count]))
    else:  # as exporters write `min(k, len(x))`
        length = g.node("Shape", replace(x, error=0), dtype="int64", shape=[1], start=axis, end=axis + 1)
        count, k = Unknown(max(in_runs(x.shape[axis]))), g.node("Min", length, small_numbers(g, [1], 9))
    key, shape = keys(g, x), changed(x.shape, axis, count)
    results = [replace(key, shape=shape), Tensor("", "int64", shape)]
    picked = g.several("TopK", [key, k], results, axis=axis, largest=g.between(0, 1))
    positions = replace(results[1], name=g.nodes[-1].output[1])
    return g.node("GatherElements", x, positions, shape=shape, axis=axis) if x.error else picked


def nonzero(g, x):
    if not x.rank:
        return None
    key, count = keys(g, x), Unknown(max(in_runs(volume(x.shape))))
    key = g.node("Greater", key, scalar(g, key, 0), dtype="bool") if g.chance() else key
    where = g.node("NonZero", key, dtype="int64", shape=(x.rank, count))
    if g.chance(0.4):
        return where
    return g.node("GatherND", x, g.node("Transpose", where), shape=[count])  # `x[mask]`


def compress(g, x, axis=None):
    if not x.rank:
        return None
    if axis is None and g.chance(0.3):
        key, shape, attributes = keys(g, x), [Unknown(max(in_runs(volume(x.shape))))], {}
    else:
        axis = g.between(0, x.rank - 1) if axis is None else axis
        length = g.node("Shape", replace(x, error=0), dtype="int64", shape=[1], start=axis, end=axis + 1)
        length = g.node("Squeeze", length, shape=())
        key = g.node("Range", scalar(g, length, 0), length, scalar(g, length, 1), shape=[x.shape[axis]])
        key = g.node("Mod", g.node("Add", key, small_numbers(g, (), 5)), scalar(g, key, g.between(2, 5)))
        shape, attributes = changed(x.shape, axis, Unknown(max(in_runs(x.shape[axis])))), {"axis": axis}
    mask = flat(g, g.node("Greater", key, scalar(g, key, 0), dtype="bool"))
    return g.node("Compress", x, mask, shape=shape, **attributes)


def unique(g, x):
    if not x.rank:
        return None
    key, axis = keys(g, x), g.between(0, x.rank - 1)
    if g.chance() and random_steps.never_empty(*x.shape):
        length, count, attributes = x.shape[axis], Unknown(max(in_runs(x.shape[axis]))), {"axis": axis}
        shape = changed(x.shape, axis, count)
    else:
        length, count, attributes = volume(x.shape), Unknown(max(in_runs(volume(x.shape)))), {}
        shape = (count,)
    results = [replace(key, shape=shape), *(Tensor("", "int64", (size,)) for size in (count, length, count))]
    return g.several("Unique", [key], results[: g.between(1, 4)], sorted=g.between(0, 1), **attributes)


def suppress(g, x):
    """Corners are small whole numbers, so an overlap is exactly at the threshold or well away from it."""
    images, classes, count = g.pick((1, 1, 2)), g.pick((1, 1, 3)), g.pick((g.size(), g.size(), 150))
    boxes = cast(g, small_numbers(g, (images, count, 4), 8), "float32")
    scores = cast(g, small_numbers(g, (images, classes, count), g.pick((4, 1000))), "float32")
    if not x.error:
        scores = g.node("Add", scores, cast(g, largest(g, x), "float32"))
    most = small_numbers(g, [1], 12) if g.chance(0.3) else g.constant(np.array([g.pick((1, 3, 2**62))]))
    limits = [g.constant(np.float32([g.pick(options)])) for options in ((0, 0.3141, 0.5, 1), (-9, 2, 500))]
    return g.node(
        "NonMaxSuppression",
        *(boxes, scores, most, *limits[: g.between(1, 2)]),
        dtype="int64",
        shape=(Unknown(images * classes * max(in_runs(count))), 3),
        center_point_box=g.between(0, 1),
    )


# Branches


def branch(g, x):
    condition, same_size, graphs, results = flag(g, x), g.chance(0.4), [], []
    x = carriable(g, x)
    for _ in range(2):
        with g.body():
            y = g.work(x)
            if same_size:
                y = updated(g, x, y)
            elif x.rank and g.chance(0.3):
                y = g.attempt(compress if g.chance() else random_steps.slice_, updated(g, x, y)) or x
            results.append(y)
            graphs.append((g.nodes, g.tensors))
    is_alike = len({(y.dtype, y.rank) for y in results}) == 1
    for side, (nodes, tensors) in enumerate(graphs):
        with g.body() as finish:
            g.nodes, g.tensors = nodes, tensors
            if not is_alike:
                results[side] = flat(g, cast(g, bounded(g, plain(g, results[side])), "float32"))
            graphs[side] = finish(results[side])
    pairs = zip(*(y.shape for y in results), strict=True)
    shape = [a if a == b else Unknown(max(*in_runs(a), *in_runs(b))) for a, b in pairs]
    result = replace(results[0], shape=tuple(shape), error=max(y.error for y in results))
    return g.several("If", [condition], [result], then_branch=graphs[0], else_branch=graphs[1])


# Loops. Each kind of carried value gives its first values, its parameters, and a function of what the body
# has computed that gives its next values.


def carriable(g, x):
    """Its error must hold for every turn, so it is settled now whether the body may round it."""
    x = g.node("Identity", plain(g, x))  # ONNX Runtime loses a second cast that only a body reads
    return replace(x, error=max(x.error, ROUNDING["float32"] * g.chance())) if x.is_float else x


def updated(g, state, y):
    """A value of the type of `state`, from it and from as much of `y` as that and its error allow."""
    if y.error > state.error:
        y = small_numbers(g, (), 3)
    y = bounded(g, plain(g, y)) if y.shape == state.shape else largest(g, y)
    mixed = g.node(g.pick(("Add", "Sub")), state, cast(g, y, state.dtype))
    return g.node("Tanh", mixed) if state.error else mixed


def steady(g, x):
    state = g.new(x)
    return [x], [state], lambda y: [updated(g, state, y)]


def swapping(g, x):
    a, b, changes = g.new(x), g.new(x), g.chance(0.7)
    other = g.node("Neg", x)
    return [x, other], [a, b], lambda y: [b, updated(g, a, y) if changes else a]


def growing(g, x):
    """By a slice in each turn, as a key-value cache does."""
    if not x.rank:
        return steady(g, x)
    axis = g.between(0, x.rank - 1)
    state = g.new(x, shape=changed(x.shape, axis, Unknown((MOST_TURNS + 1) * max(in_runs(x.shape[axis])))))
    return [x], [state], lambda y: [g.node("Concat", state, updated(g, x, y), axis=axis)]


def shrinking(g, x):
    if not x.rank:
        return steady(g, x)
    axis = g.between(0, x.rank - 1)
    state = g.new(x, shape=changed(x.shape, axis, Unknown(max(in_runs(x.shape[axis])))))

    def shrink(y):
        whole = updated(g, state, y)
        rest = compress(g, whole, axis) if g.chance() else g.node("Slice", whole, [1], [2**40], [axis])
        return [replace(rest, shape=state.shape)]

    return [x], [state], shrink


def collecting(g, x):
    """From nothing, by all that each turn has computed."""
    state = g.new(x, shape=(Unknown(MOST_TURNS * 500),))

    def collect(y):
        y = flat(g, cast(g, bounded(g, plain(g, y if y.error <= x.error else x)), x.dtype))
        return [g.node("Concat", state, g.node("Slice", y, [0], [500]), axis=0)]

    return [g.constant(np.zeros(0, x.dtype))], [state], collect


def loop(g, x):
    x, most = carriable(g, x), g.between(0, MOST_TURNS)
    trips = g.pick((None, "fed", "fed", "constant"))
    ends_itself = trips is None or g.chance(0.4)
    trips = trips and (small_numbers(g, (), MOST_TURNS + 1) if trips == "fed" else g.constant(np.array(most)))
    start = flag(g, x) if g.chance(0.2) else g.constant(np.array(True)) if ends_itself or g.chance() else None
    kinds = g.random.choices((steady, steady, swapping, growing, shrinking, collecting), k=g.pick((1, 1, 2)))
    firsts, states, updates = zip(*(kind(g, x) for kind in kinds), strict=True)
    firsts, states = [*chain(*firsts)], [*chain(*states)]
    turn, going = g.new(Tensor("", "int64", ())), g.new(Tensor("", "bool", ()))
    with g.body(turn, going, *states, turn=turn) as finish:
        y = g.work(g.pick([x, *states, *states]))
        if ends_itself:
            in_time = g.node("Less", turn, scalar(g, turn, most - 1), dtype="bool")
            going = g.node("And", in_time, g.node("Or", flag(g, y), flag(g, turn)))
        # With no turn, engines can agree only on a row whose shape is declared.
        rows = [y if all(isinstance(size, int) for size in y.shape) else largest(g, y)] * g.chance(0.6)
        body = finish(going, *(value for update in updates for value in update(y)), *rows)
    columns = [replace(row, shape=(Unknown(MOST_TURNS), *row.shape)) for row in rows]
    return g.several("Loop", [trips, start, *firsts], [*states, *columns], body=body)


def scan(g, x):
    axis = g.between(0, max(x.rank - 1, 0))
    if not x.rank or max(in_runs(length := x.shape[axis])) > 17 or not random_steps.never_empty(*x.shape):
        return None
    sources, axes = [x], [axis - x.rank * g.chance()]
    if g.chance():
        sources, axes = [x, g.fresh("int64", [length])], [*axes, 0]
    slices = [
        g.new(each, shape=changed(each.shape, at % each.rank)) for each, at in zip(sources, axes, strict=True)
    ]
    first = g.fresh(x.dtype, slices[0].shape)
    firsts, states, update = g.pick((steady, swapping))(g, carriable(g, replace(first, error=x.error)))
    with g.body(*states, *slices, turn=slices[1] if slices[1:] else None) as finish:
        y = g.work(g.node("Add", states[0], cast(g, slices[0], states[0].dtype)))
        row = largest(g, y) if any(isinstance(size, Unknown) for size in y.shape) else y
        body = finish(*update(y), row)
    place = g.between(0, row.rank)
    if 0 in in_runs(volume(row.shape)):  # ONNX Runtime divides by zero when it moves an empty output's axis
        place = 0
    column = replace(row, shape=(*row.shape[:place], length, *row.shape[place:]))
    return g.several(
        "Scan",
        [*firsts, *sources],
        [*states, column],
        body=body,
        num_scan_inputs=len(sources),
        scan_input_axes=axes,
        scan_input_directions=[g.between(0, 1) for _ in sources],
        scan_output_axes=[place],
        scan_output_directions=[g.between(0, 1)],
    )


SELECTION = (top_k, nonzero, compress, unique, suppress)
CONTROL = (loop, loop, loop, scan, branch, branch)

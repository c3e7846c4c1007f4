"""Random ONNX graphs of several operators, each with feeds for a few runs.

A size is an int, or a tuple of the values that it takes in the runs, so that the shape of any result is
plain arithmetic. The second run has symbolic sizes of 1, and the third may have some of 0. A size that
depends on data, or changes from turn to turn of a loop, is an `Unknown`.
"""

import itertools
import math
import os
import random
from dataclasses import dataclass

import numpy as np
from onnx import helper, numpy_helper

RUNS = 3
GRAPHS = int(os.environ.get("STOLON_RANDOM_GRAPHS", "60"))
LARGEST = 40_000  # elements in a tensor
SIZES = (1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 9, 16, 17, 33)
FLOATS = ("float32",) * 6 + ("float64", "float16")
DTYPES = (*FLOATS, "int64", "int32", "int16", "int8", "uint8", "bool")
ROUNDING = {"float16": 3e-2, "float32": 2e-4, "float64": 1e-6}


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: tuple
    error: float = 0  # how far correct engines may differ. Steps, such as a comparison, need 0

    @property
    def rank(self):
        return len(self.shape)

    @property
    def is_float(self):
        return self.dtype in FLOATS


@dataclass(frozen=True, eq=False)
class Unknown:
    """A size from 0 to `most`, which is known to equal only itself."""

    most: int


class UnknownSizeError(Exception):
    """A step wants a new tensor of a size that only a run can tell, and so is dropped."""


def in_runs(size):
    """For an unknown size, its extremes."""
    if isinstance(size, Unknown):
        return (size.most, 0, size.most)
    return size if isinstance(size, tuple) else (size,) * RUNS


def derive(function, *sizes):
    """The size that `function` makes of others."""
    values = tuple(map(function, *map(in_runs, sizes)))
    if any(isinstance(size, Unknown) for size in sizes):
        return Unknown(max(*values, function(*(max(in_runs(size)) for size in sizes))))
    return values if len(set(values)) > 1 else values[0]


def volume(shape):
    return derive(lambda *sizes: math.prod(sizes), 1, *shape)


def joint(*shapes):
    padded = [(1,) * (max(map(len, shapes)) - len(shape)) + tuple(shape) for shape in shapes]
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in zip(*padded, strict=True))


def broadcasts_to(shape, target):
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


def type_code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def pruned(nodes, needed):
    """The nodes that give the `needed` names, to which it adds all that they and their bodies read."""
    kept = []
    for node in reversed(nodes):
        if needed.intersection(node.output):
            needed.update(filter(None, node.input))
            for body in (attribute.g for attribute in node.attribute):
                needed.update(output.name for output in body.output)
                pruned(body.node, needed)
            kept.insert(0, node)
    return kept


class Sketch:
    """A graph in the making. `steps` are functions that take it and a tensor, and may add a result."""

    def __init__(self, seed, steps):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.nodes, self.weights, self.tensors = [], [], []
        self.names = (f"t{number}" for number in itertools.count())
        self.inputs = {}  # with the shapes that the model declares
        self.vagueness = self.pick((0, 0, 0.2))
        self.feeds = [{} for _ in range(RUNS)]
        self.symbols = [
            (self.pick(SIZES[2:]), 1, self.pick((0, 2, 6, 13))) for _ in range(self.pick((0, 1, 2, 3)))
        ]
        self.tensors.append(self.input(self.pick(DTYPES), [self.size() for _ in range(self.between(1, 4))]))
        self.grow(steps)
        self.outputs = [x for x in self.tensors[1:-1] if self.chance(0.2)] + self.tensors[-1:]
        self.outputs = list(dict.fromkeys(self.outputs))

    def grow(self, steps):
        favourites = self.random.sample(steps, self.between(3, 8))  # a few kinds then meet in many orders
        length = self.between(4, 16)
        while len(self.tensors) <= length:
            x = self.tensors[-1] if self.chance(0.7) else self.pick(self.tensors)
            self.attempt(self.pick(favourites if self.chance(0.8) else steps), x)

    def attempt(self, step, x):
        """The step's result, which others may then use, or None."""
        try:
            result = step(self, x)
        except UnknownSizeError:
            return None
        if result is None or max(in_runs(volume(result.shape))) > LARGEST or result.rank > 5:
            return None
        self.tensors.append(result)
        return result

    def model(self):
        nodes = pruned(self.nodes, needed := {x.name for x in self.outputs})
        inputs = [
            helper.make_tensor_value_info(x.name, type_code(x.dtype), declared)
            for x, declared in self.inputs.items()
        ]
        outputs = [helper.make_tensor_value_info(x.name, type_code(x.dtype), None) for x in self.outputs]
        graph = helper.make_graph(nodes, "g", inputs, outputs, [w for w in self.weights if w.name in needed])
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])

    def is_empty_somewhere(self, run):
        return any(in_runs(volume(x.shape))[run] == 0 for x in [*self.tensors, *self.inputs])

    # Choices

    def pick(self, options):
        return self.random.choice(options)

    def chance(self, probability=0.5):
        return self.random.random() < probability

    def between(self, low, high):
        return self.random.randint(low, high)

    def size(self):
        return self.pick(self.symbols) if self.symbols and self.chance(0.4) else self.pick(SIZES)

    def axes(self, x):
        return sorted(self.random.sample(range(x.rank), self.between(1, x.rank)))

    # Tensors

    def node(self, op, *inputs, dtype=None, shape=None, rounds=False, **attributes):
        """The result is like the first input, unless told otherwise. A list is a constant of integers."""
        inputs = [self.constant(np.array(x, np.int64)) if isinstance(x, list) else x for x in inputs]
        dtype, name = dtype or inputs[0].dtype, next(self.names)
        self.nodes.append(helper.make_node(op, [x.name for x in inputs], [name], name, **attributes))
        error = max(ROUNDING.get(dtype, 0) * rounds, *(x.error for x in inputs))
        return Tensor(name, dtype, tuple(inputs[0].shape if shape is None else shape), error)

    def constant(self, array):
        self.weights.append(numpy_helper.from_array(np.asarray(array), f"w{len(self.weights)}"))
        return Tensor(self.weights[-1].name, array.dtype.name, array.shape)

    def input(self, dtype, shape, make=None):
        """`make(shape, run)` gives its contents."""
        if any(isinstance(size, Unknown) for size in shape):
            raise UnknownSizeError
        x = Tensor(f"x{len(self.inputs)}", dtype, tuple(shape))
        self.inputs[x] = [self._declared(size) for size in shape]
        for run, feeds in enumerate(self.feeds):
            sizes = [in_runs(size)[run] for size in shape]
            feeds[x.name] = np.asarray(make(sizes, run) if make else self._noise(dtype, sizes)).astype(dtype)
        return x

    def fresh(self, dtype, shape, scale=1):
        """A new input or weight."""
        if all(isinstance(size, int) for size in shape) and self.chance(0.6):
            return self.constant(np.asarray(self._noise(dtype, shape, scale)).astype(dtype))
        return self.input(dtype, shape, lambda sizes, _: self._noise(dtype, sizes, scale))

    def like(self, dtype, shape):
        """A tensor of this very type, from the graph if it has one."""
        found = [x for x in self.tensors if (x.dtype, x.shape) == (dtype, tuple(shape))]
        return self.pick(found) if found and self.chance(0.7) else self.fresh(dtype, shape)

    def partner(self, x, dtype=None):
        """A tensor that broadcasts with `x`."""
        found = [
            y
            for y in self.tensors
            if y.dtype == (dtype or x.dtype)
            and (broadcasts_to(y.shape, x.shape) or broadcasts_to(x.shape, y.shape))
        ]
        if found and self.chance(0.6):
            return self.pick(found)
        shape = [1 if self.chance(0.3) else self.size() if size == 1 else size for size in x.shape]
        shape = [1 if isinstance(size, Unknown) else size for size in shape]
        return self.fresh(dtype or x.dtype, shape[self.between(0, x.rank) if self.chance(0.3) else 0 :])

    def indices(self, shape, extent, distinct_along=None):
        """Valid ones, of either sign. The extent must never be 0."""

        def make(sizes, run):
            limit = in_runs(extent)[run]
            if distinct_along is None:
                return self.numbers.integers(-limit, limit, sizes)
            ranks = self.numbers.random([limit if i == distinct_along else s for i, s in enumerate(sizes)])
            return ranks.argsort(distinct_along).take(range(sizes[distinct_along]), distinct_along)

        if all(isinstance(size, int) for size in (*shape, extent)) and self.chance(0.3):
            return self.constant(np.asarray(make(shape, 0)))
        return self.input("int64", shape, make)

    def shape_tensor(self, shape):
        """Symbolic sizes are read from some tensor that has them, as exporters do."""
        if all(isinstance(size, int) for size in shape):
            return list(shape)
        parts = []
        for size in shape:
            if isinstance(size, int):
                parts.append([size])
                continue
            x = self.pick([x for x in self.tensors if size in x.shape] or [self.input("bool", [size])])
            axis = x.shape.index(size)
            parts.append(self.node("Shape", Tensor(x.name, "int64", (1,)), start=axis, end=axis + 1))
        return self.node("Concat", *parts, shape=[len(shape)], axis=0)

    def _declared(self, size):
        """A size that is left open matches the others only by a guard, and may turn out to broadcast."""
        if self.chance(self.vagueness):
            return None
        return size if isinstance(size, int) else "_".join(map(str, ("n", *size)))

    def _noise(self, dtype, shape, scale=1):
        if dtype in FLOATS:
            return self.numbers.uniform(-1.5, 1.5, shape) * scale
        return self.numbers.integers(0, 2, shape) if dtype == "bool" else self.numbers.integers(-4, 9, shape)


def assert_agree(sketch, actual, expected, who):
    for output, got, wanted in zip(sketch.outputs, actual, expected, strict=True):
        place = f"{who}, output {output.name}"
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), place
        if output.is_float:
            tolerance = output.error * np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
            np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance, err_msg=place)
        else:
            np.testing.assert_array_equal(got, wanted, place)

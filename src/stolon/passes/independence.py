"""Proves that a graph can be run on any range of a dimension, and then gives that range of its outputs.

Each value is shown to be one of three things, or the proof fails:

- the same for every range: it has no `_Place`;
- the whole run's value, cut to the range along its `_Place`;
- that, less a multiple of the range's start. This `_Ramp` counts along the dimension, and is good only for
  indexing along it, where the start cancels.
"""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import chain, zip_longest
from typing import Any, NamedTuple

from stolon.core.dims import Dim, Expr, Shape, bounds, exact_quotient, product, symbols_in
from stolon.ir.graph import Graph, Node, Value
from stolon.ir.primitive import Kind
from stolon.program.program import Independent

MOST_DIMENSIONS = 4  # that are tried; each costs one walk over the graph
DEEPEST_INDEX = 6  # how many operations back the bounds of an index are sought

# The one attribute of each primitive that may mention the dimension. The primitive's rule accounts for it.
_SIZING = {"reshape": "shape", "broadcast": "shape", "slice": "sizes", "iota": "size", "recur": "symbols"}


class _Place(NamedTuple):
    """Where a tensor has the dimension: `axis` is `[outer, dimension, inner]`, flattened."""

    axis: int
    outer: Dim = 1
    inner: Dim = 1


class _Ramp(NamedTuple):
    """Integers that, at position n of the dimension, are `n * step` plus something from `low` to `high`."""

    step: Dim
    low: Dim
    high: Dim


class _Unproven(Exception):
    pass


def independent_dimensions(graph: Graph) -> tuple[Independent, ...]:
    """Those of the inputs' symbolic dimensions that are proven independent, and that some output has."""
    # Each slice would draw random numbers of its own. Control flow and the fallback count as random.
    if graph.outputs is None or any(node.primitive.random for node in graph.nodes):
        return ()
    outermost_first = chain.from_iterable(zip_longest(*(x.shape for x in graph.inputs)))
    candidates = [*dict.fromkeys(size for size in outermost_first if isinstance(size, Expr))]
    found = []
    for dimension in candidates[:MOST_DIMENSIONS]:
        try:
            found.append(_Proof(dimension).of(graph))
        except _Unproven:
            continue
    return tuple(found)


def _need(condition: bool) -> None:
    if not condition:
        raise _Unproven


def _quotient(dividend: Dim, divisor: Dim) -> Dim:
    if (quotient := exact_quotient(dividend, divisor)) is None:
        raise _Unproven
    return quotient


def _only(places: Iterable[_Place | None]) -> _Place:
    """The place on which the operands that have the dimension agree."""
    distinct = {place for place in places if place is not None}
    _need(len(distinct) == 1)
    return distinct.pop()


def _moved(place: _Place | None, axes: int) -> _Place | None:
    return place and place._replace(axis=place.axis + axes)


def _never_negative(dim: Dim) -> bool:
    return bounds(dim)[0] >= 0


class _Proof:
    def __init__(self, dimension: Expr) -> None:
        self._dimension, self._names = dimension, symbols_in(dimension)
        self._places: dict[Value, _Place] = {}
        self._ramps: dict[Value, _Ramp] = {}
        # Layers repeat the same few shapes.
        self._has = cache(lambda size: not self._names.isdisjoint(symbols_in(size)))
        self._axes = cache(lambda shape: [axis for axis, size in enumerate(shape) if self._has(size)])
        self._fits, self._reshaped = cache(self._is_only_at), cache(self._place_after_reshape)

    def of(self, graph: Graph) -> Independent:
        for x in graph.inputs:
            if self._axes(x.shape):
                self._record(x, _Place(self._axis(x.shape)))
        # Only the first guards can be checked for a slice before it runs.
        later = (guard for label, guards in graph.guards.items() if label for guard in guards)
        _need(not any(self._mentions((guard.left, guard.right)) for guard in later))
        self._walk(graph.nodes)
        outputs = self._plain(graph.outputs or ())
        _need(any(outputs) and all(place.outer == 1 for place in outputs if place))
        inputs = self._plain(graph.inputs)
        return Independent(*(tuple(p.axis if p else None for p in places) for places in (inputs, outputs)))

    def _walk(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            sizing = _SIZING.get(node.op)
            _need(not any(self._mentions(attr) for name, attr in node.attrs.items() if name != sizing))
            if any(x in self._places for x in node.inputs) or any(self._axes(y.shape) for y in node.outputs):
                _need(node.primitive.kind is not Kind.HOST)
                place = self._place(node)
                self._record(node.output, place)
                if node.op == "iota":
                    self._ramps[node.output] = _Ramp(place.inner, 0, place.inner - 1)
                elif node.op not in ("gather", "scatter") and any(x in self._ramps for x in node.inputs):
                    self._ramps[node.output] = self._ramp_from(node, DEEPEST_INDEX)

    def _record(self, value: Value, place: _Place) -> None:
        _need(self._fits(value.shape, place))
        self._places[value] = place

    def _is_only_at(self, shape: Shape, place: _Place) -> bool:
        """Whatever a rule says, the dimension must be in that one axis, as a plain factor."""
        return (
            self._axes(shape) == [place.axis]
            and not self._mentions((place.outer, place.inner))
            and shape[place.axis] == self._dimension * place.outer * place.inner
        )

    def _mentions(self, attribute: Any) -> bool:
        if isinstance(attribute, tuple | list):
            return any(map(self._mentions, attribute))
        return isinstance(attribute, Expr) and self._has(attribute)

    def _axis(self, shape: Shape) -> int:
        _need(len(self._axes(shape)) == 1)
        return self._axes(shape)[0]

    def _plain(self, values: Sequence[Value]) -> list[_Place | None]:
        """The places of values whose elements must not depend on where the range starts."""
        _need(not any(x in self._ramps for x in values))
        return [self._places.get(x) for x in values]

    # Where a node's result has the dimension

    def _place(self, node: Node) -> _Place:
        attrs, shape = node.attrs, node.output.shape
        places = [self._places.get(x) for x in node.inputs]
        if node.op in ("iota", "broadcast") and not any(places):
            axis = self._axis(shape)
            return _Place(axis, 1, _quotient(shape[axis], self._dimension))
        match node.op:
            case "gather":
                return self._gathered(node.inputs[0], node.inputs[1:], attrs["axis"])
            case "scatter":
                x, updates, *indices = node.inputs
                _need(self._plain([updates]) == [self._gathered(x, indices, attrs["axis"])])
                return _only(places[:1])
            case "recur":
                return self._recurred(node)
            case "reshape":
                return self._reshaped(_only(places), node.inputs[0].shape, shape)
            case "transpose":
                place = _only(places)
                return place._replace(axis=attrs["order"].index(place.axis))
        place = _only(places)
        _need(_keeps_apart(node, place.axis, [place is not None for place in places]))
        return place

    def _place_after_reshape(self, place: _Place, old: Shape, new: Shape) -> _Place:
        """As many elements come before the dimension as did, and so as many after it.

        One side is enough, since the count of all elements stays, if only by a guard.
        """
        axis = self._axis(new)
        rest = _quotient(new[axis], self._dimension)
        outer = exact_quotient(product(old[: place.axis]) * place.outer, product(new[:axis]))
        if outer is not None:
            return _Place(axis, outer, _quotient(rest, outer))
        inner = _quotient(product(old[place.axis + 1 :]) * place.inner, product(new[axis + 1 :]))
        return _Place(axis, _quotient(rest, inner), inner)

    def _gathered(self, x: Value, indices: Sequence[Value], axis: int) -> _Place:
        (source,), others = self._plain([x]), list(indices)
        if source and axis <= source.axis < axis + len(indices):
            # Each position must pick from its own part of `x`.
            ramp = self._ramp(others.pop(source.axis - axis), 0)
            _need(source.outer == 1 and ramp.step == source.inner)
            _need(_never_negative(ramp.low) and _never_negative(source.inner - 1 - ramp.high))
            source = None
        elif source and source.axis > axis:
            source = _moved(source, indices[0].rank - len(indices))
        self._plain(others)
        return _only([source, *(_moved(self._places.get(index), axis) for index in indices)])

    def _recurred(self, node: Node) -> _Place:
        body, places = node.attrs["body"], self._plain(node.inputs)
        states = len(body.outputs)
        for position, (parameter, place) in enumerate(zip(body.inputs, places, strict=True)):
            is_stepped = states <= position < states + node.attrs["sequences"]
            if inner := _moved(place, -is_stepped):
                self._record(parameter, inner)  # fails if the steps are along the dimension
        self._walk(body.nodes)
        _need(self._plain(body.outputs) == places[:states])
        return _only(_moved(place, 2) for place in places[:states])

    # What an index can be

    def _ramp(self, value: Value, depth: int) -> _Ramp:
        """A value that is the same for every range is a ramp with a step of 0, if it has known bounds."""
        if value in self._ramps:
            return self._ramps[value]
        _need(depth > 0)
        return self._ramp_from(value.node, depth - 1)

    def _ramp_from(self, node: Node, depth: int) -> _Ramp:
        match node.op:
            case "constant" if (array := node.attrs["value"]).size:
                return _Ramp(0, int(array.min()), int(array.max()))
            case "sizes" if len(dims := node.attrs["dims"]) == 1:
                return _Ramp(0, dims[0], dims[0])
            case "iota":
                return _Ramp(0, 0, node.attrs["size"] - 1)
            case "reshape" | "transpose" | "broadcast" | "slice":
                return self._ramp(node.inputs[0], depth)
            case "add":
                a, b = (self._ramp(x, depth) for x in node.inputs)
                return _Ramp(a.step + b.step, a.low + b.low, a.high + b.high)
            case "mul":
                a, b = (self._ramp(x, depth) for x in node.inputs)
                for ramp, (step, factor, high) in ((a, b), (b, a)):
                    if step == 0 and factor == high and _never_negative(factor):
                        return _Ramp(ramp.step * factor, ramp.low * factor, ramp.high * factor)
        raise _Unproven


def _keeps_apart(node: Node, axis: int, having: Sequence[bool]) -> bool:
    """Whether each position of `axis` is computed from the same position of the operands `having` it."""
    attrs, last = node.attrs, node.output.rank - 1
    match node.op:
        case "broadcast" | "dequantize":
            return True
        case "slice":
            whole = (0, node.inputs[0].shape[axis], 1)
            return (attrs["starts"][axis], attrs["sizes"][axis], attrs["steps"][axis]) == whole
        case "pad":
            return bool(attrs["pads"][axis] == (0, 0))
        case "concat" | "cumulate" | "softmax" | "smallest":
            return bool(axis != attrs["axis"] % (last + 1))
        case "reduce":
            return axis not in attrs["axes"]
        case "dot":
            return not (having[0] and axis == last) and not (having[1] and axis == last - 1)
        case "packed_dot":
            return axis != last
        case "tree_ensemble" | "couple_pairs":
            return axis == 0
        case "conv":
            return axis == 0 and not having[1]
        case "pool":
            return axis < 2
        case "attention":  # a batch axis, or the queries'
            return axis < last - 1 or (axis == last - 1 and not any(having[1:3]))
    return node.primitive.kind is Kind.ELEMENTWISE

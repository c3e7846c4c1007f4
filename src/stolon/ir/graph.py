"""Values, nodes and graphs, and the builder that makes them.

Nothing changes once it is built: a pass builds a new graph. A value's operators call its builder, which is
why the two share a module.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from stolon.core.dims import Dim, Expr, Shape, symbol
from stolon.core.dtypes import I64, OBJECT, Array, DType
from stolon.core.guards import Guard, dtype_code, dtype_of_code
from stolon.ir.assumptions import Assumptions
from stolon.ir.folding import FoldingBudget, evaluate_now, fold, is_static
from stolon.ir.origin import Origin
from stolon.ir.primitive import Kind, Mismatch, Primitive, Type, Typed, expect, run_primitive
from stolon.ir.primitives import PRIMITIVES

SMALL_CONSTANT_BYTES = 256  # up to this size, equal constants become one
_spelling = cache(str)  # NumPy is slow at it, and a message is worded before it is known to be needed


@dataclass(eq=False, slots=True, repr=False)
class Value:
    """A tensor. Its operators broadcast as NumPy's do, and a number takes the other operand's type.

    `/` truncates on integers. `==` is identity; `ops.equal` compares elements.
    """

    dtype: DType
    shape: Shape
    node: Node
    builder: Builder

    __array_ufunc__ = None  # NumPy's scalars then defer to the operators below

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def op(self) -> str:
        return self.node.primitive.name

    @property
    def array(self) -> Array | None:
        """The contents, if this is a constant."""
        return self.node.attrs["value"] if self.op == "constant" else None

    def as_dims(self) -> Array:
        """A constant or a `sizes` value as an array of `Dim` objects."""
        if self.array is not None:
            return self.array.astype(object)
        return np.array(self.node.attrs["dims"], object).reshape(self.node.attrs["shape"])

    def __repr__(self) -> str:
        return f"{_spelling(self.dtype)}{list(self.shape)}"

    def __neg__(self) -> Value:
        return self.builder.apply("neg", self)

    def __abs__(self) -> Value:
        return self.builder.apply("abs", self)

    def __invert__(self) -> Value:
        return self.builder.apply("not", self)

    def __add__(self, other: Operand) -> Value:
        return self.builder.apply("add", self, other)

    def __sub__(self, other: Operand) -> Value:
        return self.builder.apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return self.builder.apply("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return self.builder.apply("mul", self, other)

    def __truediv__(self, other: Operand) -> Value:
        return self.builder.apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return self.builder.apply("div", other, self)

    def __and__(self, other: Operand) -> Value:
        return self.builder.apply("and", self, other)

    def __or__(self, other: Operand) -> Value:
        return self.builder.apply("or", self, other)

    def __xor__(self, other: Operand) -> Value:
        return self.builder.apply("xor", self, other)

    def __lt__(self, other: Operand) -> Value:
        return self.builder.apply("lt", self, other)

    def __le__(self, other: Operand) -> Value:
        return self.builder.apply("le", self, other)

    def __gt__(self, other: Operand) -> Value:
        return self.builder.apply("lt", other, self)

    def __ge__(self, other: Operand) -> Value:
        return self.builder.apply("le", other, self)

    __radd__ = __add__
    __rmul__ = __mul__


Operand: TypeAlias = Value | Dim | float


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """One use of a primitive.

    Running a node with a `label` yields bindings: result i's type is recorded under `label/i`, and the
    elements of a `bind`'s operand under `label`. Such nodes are never dropped or reordered.
    """

    primitive: Primitive
    inputs: tuple[Value, ...]
    attrs: dict[str, Any]
    origin: Origin
    label: str | None = None
    outputs: tuple[Value, ...] = ()

    @property
    def op(self) -> str:
        return self.primitive.name

    @property
    def output(self) -> Value:
        (only,) = self.outputs
        return only


@dataclass(eq=False, repr=False)
class Graph:
    """Nodes in an order that can be run.

    Input i's type is recorded under `in{i}`. `guards[label]` must hold once the node of that label has
    run, and `guards[""]` at the start. `outputs` is None if the rest of the model cannot be built without
    the bindings that running these nodes yields.
    """

    inputs: tuple[Value, ...]
    nodes: list[Node]
    outputs: tuple[Value, ...] | None
    guards: dict[str, list[Guard]]
    bindings: Mapping[str, int]  # those that it was built with
    donations: tuple[tuple[int, int], ...] = ()  # (input, output): the output replaces that state

    def readers(self) -> defaultdict[Value, list[Node]]:
        found: defaultdict[Value, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for value in node.inputs:
                found[value].append(node)
        return found

    def evaluate(self, inputs: Sequence[Array], bindings: dict[str, int]) -> tuple[Array, ...]:
        """The outputs in NumPy, of a graph with no host primitives whose guards are known to hold."""
        arrays = dict(zip(self.inputs, inputs, strict=True))
        for node in self.nodes:
            operands = [arrays[value] for value in node.inputs]
            (arrays[node.output],) = run_primitive(
                node.primitive, operands, node.attrs, node.origin, None, bindings
            )
        return tuple(arrays[value] for value in self.outputs or ())


class Builder:
    """The only way to make nodes. It checks types, folds what is known, and merges what is repeated."""

    def __init__(self, assume: Assumptions | None = None) -> None:
        self.assume = assume or Assumptions()
        self.origin = Origin("", "")
        self._inputs: list[Value] = []
        self._nodes: list[Node] = []
        self._budget = FoldingBudget()
        self._merged: dict[Hashable, Value] = {}
        self._merged_hosts: dict[Hashable, tuple[Value, ...]] = {}
        self._scope, self._labels = "", 0

    def enter(self, origin: Origin, scope: str) -> None:
        """Credit what follows to `origin`. `scope` names its symbols, alike in every variant of the model."""
        self.origin, self.assume.place = origin, str(origin)
        self._scope, self._labels = scope, 0

    def input(self, dtype: DType, shape: Shape) -> Value:
        node = Node(PRIMITIVES["input"], (), {}, self.origin)
        node.outputs = (Value(dtype, shape, node, self),)
        self._inputs.append(node.output)
        return node.output

    def constant(self, value: Any, dtype: DType | None = None) -> Value:
        array = np.asarray(value, dtype)
        self._budget.earn(array)
        return self._constant(array)

    def _constant(self, array: Array) -> Value:
        small = array.nbytes <= SMALL_CONSTANT_BYTES and not array.dtype.hasobject
        key = (array.dtype, array.shape, array.tobytes()) if small else id(array)
        if key not in self._merged:
            (self._merged[key],) = self.append("constant", (), {"value": array}, [array])
        return self._merged[key]

    def sizes(self, dims: Dim | Sequence[Dim] | Array, dtype: DType = I64) -> Value:
        """A small integer tensor whose elements may be symbolic."""
        array = np.array(dims, object)
        flat = tuple(dim if isinstance(dim, Expr) else int(dim) for dim in array.flat)
        if is_static(flat):
            return self.constant(np.array(flat, I64).astype(dtype).reshape(array.shape))
        key = (flat, array.shape, dtype)
        if key not in self._merged:
            attrs = {"dims": flat, "shape": array.shape, "dtype": dtype}
            self._merged[key] = self.append("sizes", (), attrs, [Type(dtype, array.shape)])[0]
        return self._merged[key]

    def value(self, operand: Operand, dtype: DType) -> Value:
        """A number or a dimension as a scalar of `dtype`. A value stays as it is."""
        if isinstance(operand, Value):
            return operand
        if isinstance(operand, Expr):
            size = self.sizes(operand)
            return size if dtype == I64 else self.emit("cast", size, dtype=dtype)
        expect(operand is not None, "an input is missing")  # NumPy would take it for NaN
        if dtype == OBJECT:
            return self.constant(operand or "", dtype)  # the zero of strings is the empty one
        with np.errstate(over="ignore"):
            return self.constant(np.array(operand).astype(dtype))

    def emit(self, op: str, *inputs: Value, **attrs: Any) -> Value:
        """Apply a primitive to operands that fit it exactly. `ops` has the forgiving forms."""
        key = (op, inputs, *attrs.items())
        if (merged := self._merged.get(key)) is not None:
            return merged
        primitive = PRIMITIVES[op]
        assert primitive.infer is not None, f"{op} has no type rule"
        result = primitive.infer(*inputs, **attrs)
        if primitive.kind is not Kind.ELEMENTWISE:
            for size in result.shape:
                is_natural = isinstance(size, int) and size >= 0
                if not (is_natural or any(size in x.shape for x in inputs)):
                    self.assume.require_at_most(0, size, "a size is negative")
        folded = fold(primitive, inputs, attrs, result, self.assume, self._budget)
        if folded is None:
            (value,) = self.append(op, inputs, attrs, [result])
        elif folded.dtype != result.dtype:
            value = self.sizes(folded, result.dtype)
        else:
            value = self._constant(folded)
        self._merged[key] = value
        return value

    def apply(self, op: str, *operands: Operand) -> Value:
        """Apply an elementwise primitive, broadcasting as NumPy does."""
        typed = operands[1:] if op == "where" else operands
        dtype = next(x.dtype for x in typed if isinstance(x, Value))
        return self.emit(op, *self.align(*(self.value(x, dtype) for x in operands)))

    def align(self, *values: Value) -> list[Value]:
        """Reshape the values so that they broadcast by the IR's strict rule."""
        joint = self.broadcast_shape(*(value.shape for value in values))
        return [self.conform(value, joint) for value in values]

    def broadcast_shape(self, *shapes: Shape) -> Shape:
        rank = max(map(len, shapes))
        joint: list[Dim] = [1] * rank
        for shape in shapes:
            for axis, size in enumerate(shape, rank - len(shape)):
                joint[axis] = self._joint_size(joint[axis], size)
        return tuple(joint)

    def conform(self, value: Value, joint: Shape) -> Value:
        """Give `value` the rank of `joint`, and on each axis either the very same size or a literal 1."""
        if value.shape == joint:
            return value
        if value.rank > len(joint):
            raise Mismatch(f"{value} does not broadcast to {list(joint)}")
        padded = (1,) * (len(joint) - value.rank) + value.shape
        shape = tuple(
            target if size != 1 and self.assume.equal(size, target, likely=True) else 1
            for size, target in zip(padded, joint, strict=True)
        )
        for size, kept in zip(padded, shape, strict=True):
            if size != kept:
                self.assume.require_equal(size, kept, f"{value} does not broadcast to {list(joint)}")
        return value if shape == value.shape else self.emit("reshape", value, shape=shape)

    def _joint_size(self, a: Dim, b: Dim) -> Dim:
        if a == b or 1 in (a, b):
            return b if a == 1 else a
        if self.assume.equal(b, a, likely=True):
            return b if isinstance(b, int) else a
        if self.assume.equal(a, 1):
            return b
        if isinstance(a, int) and isinstance(b, int):
            raise Mismatch(f"the sizes {a} and {b} do not broadcast")
        if not self.assume.equal(b, 1):
            self.assume.require_equal(a, b, "the sizes do not broadcast")
        return a

    def host(
        self,
        op: str,
        inputs: Sequence[Value],
        results: Sequence[tuple[DType | None, Sequence[Dim | None] | None]],
        **attrs: Any,
    ) -> tuple[Value, ...]:
        """Apply a host primitive. `results` gives each result's type as far as it is known.

        An unknown size becomes a new symbol. An unknown type or rank has to be seen in a run first.
        Whatever is stated is guarded, so a wrong guess costs a compilation and never an answer.
        """
        primitive, key = PRIMITIVES[op], (op, *inputs, *attrs.items())
        if not primitive.random:
            if key in self._merged_hosts:
                return self._merged_hosts[key]
            if is_static(tuple(attrs.values())) and all(x.op == "constant" for x in inputs):
                arrays = [x.node.attrs["value"] for x in inputs]
                return tuple(map(self.constant, evaluate_now(primitive, arrays, attrs)))
        node = Node(primitive, tuple(inputs), attrs, self.origin, self._new_label())
        self._nodes.append(node)
        types = [self.observed_type(f"{node.label}/{i}", *result) for i, result in enumerate(results)]
        node.outputs = self._merged_hosts[key] = tuple(Value(*type_, node, self) for type_ in types)
        return node.outputs

    def observed_type(self, name: str, dtype: DType | None, shape: Sequence[Dim | None] | None) -> Type:
        """The type of the array recorded under `name`: the given one, unless the bindings differ."""
        code = self.assume.concrete(
            symbol(f"{name}.dtype"), guess=None if dtype is None else dtype_code(dtype)
        )
        rank = self.assume.concrete(symbol(f"{name}.rank"), guess=None if shape is None else len(shape))
        sizes: list[Dim] = [symbol(f"{name}.{axis}") for axis in range(rank)]
        for axis, guess in enumerate(shape if shape is not None and len(shape) == rank else ()):
            if guess is not None and self.assume.equal(sizes[axis], guess, likely=True):
                sizes[axis] = guess
        return Type(dtype_of_code(code), tuple(sizes))

    def bind(self, value: Value, count: int, *, signed: bool = True) -> Value:
        """An integer tensor of `count` elements as symbols, which a run reads from it."""
        key = ("bind", value)
        if key not in self._merged:
            label = self._new_label()
            self.append("bind", (value,), {}, [], label)
            self._merged[key] = self.sizes([symbol(f"{label}[{i}]", signed=signed) for i in range(count)])
        return self._merged[key]

    def _new_label(self) -> str:
        self._labels += 1
        label = f"{self._scope}#{self._labels}"
        self.assume.after(label)
        return label

    def append(
        self,
        op: str,
        inputs: Sequence[Value],
        attrs: dict[str, Any],
        types: Sequence[Typed],
        label: str | None = None,
    ) -> tuple[Value, ...]:
        """Add a node just as it is given."""
        node = Node(PRIMITIVES[op], tuple(inputs), attrs, self.origin, label)
        node.outputs = tuple([Value(x.dtype, x.shape, node, self) for x in types])
        self._nodes.append(node)
        return node.outputs

    def copy(self, node: Node, inputs: Sequence[Value]) -> tuple[Value, ...]:
        """Do what a node of another graph does."""
        if node.op == "constant":
            return (self.constant(node.attrs["value"]),)
        if node.op == "sizes" or node.primitive.kind is Kind.HOST:
            return self.append(node.op, inputs, node.attrs, node.outputs, node.label)
        pairs = zip(inputs, node.inputs, strict=True)
        is_as_before = all(new.shape == old.shape and new.dtype == old.dtype for new, old in pairs)
        if not is_as_before or all(x.op in ("constant", "sizes") for x in inputs):
            return (self.emit(node.op, *inputs, **node.attrs),)
        # It has passed the checks once, and still cannot be folded.
        if (merged := self._merged.get(key := (node.op, tuple(inputs), *node.attrs.items()))) is None:
            merged = self._merged[key] = self.append(node.op, inputs, node.attrs, node.outputs)[0]
        return (merged,)

    def finish(self, outputs: Sequence[Value] | None) -> Graph:
        """The graph of everything that `outputs` and the guards need."""
        needed = {value.node for value in outputs or ()}
        for node in reversed(self._nodes):
            if node in needed or node.label is not None:
                needed.add(node)
                needed.update(value.node for value in node.inputs)
        nodes = [node for node in self._nodes if node in needed]
        results = None if outputs is None else tuple(outputs)
        return Graph(tuple(self._inputs), nodes, results, self.assume.guards, self.assume.bindings)

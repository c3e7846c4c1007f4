"""Values, nodes and graphs. Nothing here changes once it is built: a pass builds a new graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from stolon.core.dims import Dim, Shape
from stolon.core.dtypes import Array, DType
from stolon.core.guards import Guard
from stolon.ir.primitive import Primitive

if TYPE_CHECKING:
    from stolon.ir.builder import Builder

_GRADIENT = " (gradient)"


class Origin(NamedTuple):
    """The ONNX node that something came from, for errors and profiles."""

    name: str
    op_type: str

    @property
    def forward_name(self) -> str:
        return self.name.removesuffix(_GRADIENT)

    def of_gradient(self) -> Origin:
        return Origin(self.forward_name + _GRADIENT, self.op_type)

    def __str__(self) -> str:
        return f"{self.op_type} node {self.name!r}"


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

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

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

    def readers(self) -> defaultdict[Value, list[Node]]:
        found: defaultdict[Value, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for value in node.inputs:
                found[value].append(node)
        return found

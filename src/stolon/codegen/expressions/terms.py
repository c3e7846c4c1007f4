"""What a kernel computes at each point of its index space: an expression whose leaves read memory.

Terms never change. They are not frozen only because that makes them four times as slow to make.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from stolon.core.dims import Dim, Shape
from stolon.core.dtypes import I64, Array, DType
from stolon.ir.origin import Origin


@dataclass(eq=False, slots=True)
class Buffer:
    """Memory for `count` elements, written once.

    A constant has `contents` instead. They are made on demand, so that weights are packed one at a time.
    """

    dtype: DType
    count: Dim
    contents: Callable[[], Array] | None = None
    rarely_read: bool = False  # stored apart, so that mapping its neighbours does not make it resident


@dataclass(eq=False, slots=True, kw_only=True)
class Cursor(Buffer):
    """`whole` from element `start` on. It moves by `step` elements each time that a loop goes round."""

    whole: Buffer
    start: Dim
    step: Dim


class Lookup(NamedTuple):
    """A computed index. A negative one counts from the end, and one out of range fails the kernel."""

    position: Term
    extent: Dim
    stride: Dim
    origin: Origin


@dataclass(eq=False, slots=True)
class Access:
    """The element at `offset + point · strides`, moved by any lookups. An axis of size 1 has stride 0.

    Without a buffer it is that number itself, which serves for iota and for sizes.
    """

    buffer: Buffer | None
    offset: Dim
    strides: Shape
    lookups: tuple[Lookup, ...] = ()

    @property
    def dtype(self) -> DType:
        return I64 if self.buffer is None else self.buffer.dtype


@dataclass(eq=False, slots=True)
class Literal:
    dtype: DType
    value: float


@dataclass(eq=False, slots=True)
class Apply:
    dtype: DType
    op: str
    operands: tuple[Term, ...]


@dataclass(eq=False, slots=True)
class Reduce:
    """`operand` combined over the axes that the kernel sweeps. All of a kernel's reductions share them."""

    dtype: DType
    combine: str
    operand: Term


Term: TypeAlias = Access | Literal | Apply | Reduce


def children(term: Term) -> tuple[Term, ...]:
    if isinstance(term, Access):
        return tuple([lookup.position for lookup in term.lookups]) if term.lookups else ()
    return term.operands if isinstance(term, Apply) else (term.operand,) if isinstance(term, Reduce) else ()


def walk(*roots: Term) -> list[Term]:
    """Every term once, each after its children."""
    seen: dict[Term, None] = {}
    for root in roots:
        _visit(root, seen)
    return list(seen)


def _visit(term: Term, seen: dict[Term, None]) -> None:
    for child in children(term):
        if child not in seen:
            _visit(child, seen)
    seen[term] = None


def accesses(*roots: Term) -> Iterator[Access]:
    return iter([term for term in walk(*roots) if isinstance(term, Access)])


def cost(root: Term) -> int:
    """Roughly, the instructions for one vector."""
    return sum(operation_cost(term.op) if isinstance(term, Apply) else 1 for term in walk(root))


def operation_cost(op: str) -> int:
    return 12 if op in ("exp", "log", "erf", "tanh", "sigmoid", "sin", "cos", "pow", "div", "sqrt") else 1


def varies_along(term: Term, axis: int) -> bool:
    return any(access.strides[axis] != 0 for access in accesses(term))


def reductions(root: Term) -> list[Reduce]:
    """Each after those that it depends on."""
    return [term for term in walk(root) if isinstance(term, Reduce)]


def map_accesses(root: Term, change: Callable[[Access], Term]) -> Term:
    if isinstance(root, Access) and not root.lookups:
        return change(root)
    new: dict[Term, Term] = {}
    for term in walk(root):
        rebuilt = _with_children(term, new)
        new[term] = change(rebuilt) if isinstance(rebuilt, Access) else rebuilt
    return new[root]


def replaced(root: Term, old: Term, replacement: Term) -> Term:
    new: dict[Term, Term] = {}
    for term in walk(root):
        new[term] = replacement if term is old else _with_children(term, new)
    return new[root]


def _with_children(term: Term, new: Mapping[Term, Term]) -> Term:
    if isinstance(term, Apply):
        return Apply(term.dtype, term.op, tuple([new[operand] for operand in term.operands]))
    if isinstance(term, Access) and term.lookups:
        return replace(term, lookups=tuple(x._replace(position=new[x.position]) for x in term.lookups))
    return Reduce(term.dtype, term.combine, new[term.operand]) if isinstance(term, Reduce) else term

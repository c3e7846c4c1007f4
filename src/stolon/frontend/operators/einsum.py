"""Einsum, as a chain of matmuls."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from stolon.core.dims import Dim, product
from stolon.frontend.registry import operator
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.ir.primitive import expect

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")


class _Term(NamedTuple):
    """A tensor with a label on each axis."""

    value: Value
    labels: list[str]

    def arranged(self, *groups: Sequence[str]) -> Value:
        """The tensor with one axis for each group of labels. A label that it lacks counts as size 1."""
        order = [[self.labels.index(label) for label in group if label in self.labels] for group in groups]
        shape = [product(self.value.shape[axis] for axis in axes) for axes in order]
        return ops.reshape(ops.transpose(self.value, (axis for axes in order for axis in axes)), shape)

    def summed(self, kept: Collection[str]) -> "_Term":
        """The sum over every label but the `kept` ones."""
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        total = ops.reduce(self.value, "add", axes, keepdims=False)
        return _Term(total, [label for label in self.labels if label in kept])


@operator("Einsum", since=12)
def einsum(*operands: Value, equation: str) -> Value:
    return contracted(operands, equation)


def contracted(operands: Sequence[Value], equation: str) -> Value:
    inputs, output = _parse(equation, operands)
    terms = [_diagonal(_Term(ops.widen(x), labels)) for x, labels in zip(operands, inputs, strict=True)]
    sizes: dict[str, Dim] = {}
    for x, labels in terms:
        for label, size in zip(labels, x.shape, strict=True):
            (sizes[label],) = x.builder.broadcast_shape((sizes.get(label, 1),), (size,))
    result, *rest = (_without_broadcasts(term, sizes) for term in terms)
    while rest:
        other = rest.pop(0)
        needed = {*output, *(label for term in rest for label in term.labels)}
        result = _contract(result, other, needed, sizes)
    return ops.cast(result.summed(output).arranged(*([label] for label in output)), operands[0].dtype)


def _parse(equation: str, operands: Sequence[Value]) -> tuple[list[list[str]], list[str]]:
    """The labels of the operands and of the result. Those of an ellipsis count from its end: .2, .1"""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    expect(all(map(_TERM.fullmatch, [*terms, right])), f"cannot read the equation {equation!r}")
    expect(len(terms) == len(operands), f"{equation!r} needs {len(terms)} operands, got {len(operands)}")

    def labels(term: str, hidden: int) -> list[str]:
        before, ellipsis, after = term.partition("...")
        return [*before, *(f".{i}" for i in range(hidden if ellipsis else 0, 0, -1)), *after]

    hidden = [x.rank - len(term.replace(".", "")) for term, x in zip(terms, operands, strict=True)]
    inputs = list(map(labels, terms, hidden))
    for term, found, x in zip(terms, inputs, operands, strict=True):
        expect(len(found) == x.rank, f"the term {term!r} does not fit {x}")
    if not arrow:
        right = "..." + "".join(sorted(c for c, count in Counter(left).items() if c.isalpha() and count == 1))
    expect(
        all(c in left and right.count(c) == 1 for c in right if c.isalpha()),
        f"the result of {equation!r} has a label that repeats or that no operand has",
    )
    return inputs, labels(right, max(hidden))


def _diagonal(term: _Term) -> _Term:
    """The elements on which equal labels agree."""
    x, labels = term
    distinct = list(dict.fromkeys(labels))
    if distinct == labels:
        return term
    x = ops.with_shape(x, [x.shape[labels.index(label)] for label in labels], "a label has two sizes")
    axes = zip(labels, x.shape, strict=True)
    indices = [ops.iota(x.builder, size, distinct.index(label), len(distinct)) for label, size in axes]
    return _Term(ops.gather(x, *indices), distinct)


def _without_broadcasts(term: _Term, sizes: dict[str, Dim]) -> _Term:
    """To lack a label is to broadcast along it, so axes of size 1 can go."""
    x = term.value.builder.conform(term.value, tuple(sizes[label] for label in term.labels))
    return _Term(x, term.labels).summed(
        [label for label, n in zip(term.labels, x.shape, strict=True) if n != 1]
    )


def _contract(a: _Term, b: _Term, needed: set[str], sizes: dict[str, Dim]) -> _Term:
    a, b = a.summed({*needed, *b.labels}), b.summed({*needed, *a.labels})
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    labels = [*batch, *rows, *columns]
    if not inner:
        each = [[label] for label in labels]
        return _Term(a.arranged(*each) * b.arranged(*each), labels)
    each = [[label] for label in batch]
    y = ops.matmul(a.arranged(*each, rows, inner), b.arranged(*each, inner, columns))
    return _Term(ops.reshape(ops.cast(y, a.value.dtype), [sizes[label] for label in labels]), labels)

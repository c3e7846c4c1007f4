"""What a gradient rule is, and the few operations that many rules share.

A rule must not ask `Assumptions` about sizes: the backward pass holds wherever the forward pass does.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from stolon.core.dims import Dim, Shape
from stolon.ir import ops
from stolon.ir.graph import Node, Value
from stolon.ir.primitive import Kind

_MOST_STEPS = 10  # between a softmax and a matmul that it feeds


class Part(NamedTuple):
    """A gradient that is zero but for one range of an axis."""

    value: Value
    axis: int
    start: Dim


class Scattered(NamedTuple):
    """A gradient that is zero but at the indices."""

    value: Value
    axis: int
    indices: tuple[Value, ...]


Gradient: TypeAlias = Value | Part | Scattered

# Takes a node, the gradient of its first result, and which operands want one. Returns the operands'
# gradients in order. It may stop after the last that has one, and any that is not wanted is ignored.
# The gradient of a half float is float32.
Rule: TypeAlias = Callable[[Node, Value, Sequence[bool]], Sequence[Gradient | None]]


def by_operand(*formulas: Callable[..., Gradient] | None) -> Rule:
    """A rule from a formula `(g, result, *operands, **attributes)` for each operand that has a gradient.

    Half floats come widened, and the builder merges whatever the formulas compute twice.
    """

    def rule(node: Node, g: Value, wanted: Sequence[bool]) -> list[Gradient | None]:
        values = [ops.widen(value) for value in (node.outputs[0], *node.inputs)]
        pairs = zip(formulas, wanted, strict=False)
        return [f(g, *values, **node.attrs) if f and is_wanted else None for f, is_wanted in pairs]

    return rule


def zeros_like(g: Value, shape: Shape | None = None) -> Value:
    return ops.full(g.builder, g.shape if shape is None else shape, 0, g.dtype)


def summed_to(g: Value, shape: Shape) -> Value:
    """Undoes a broadcast from `shape`."""
    return ops.reduce(g, "add", [axis for axis, size in enumerate(shape) if size == 1])


def nan_as_zero(x: Value) -> Value:
    """The softmax of a wholly masked row is NaN. Either the model drops it, or the loss is NaN too."""
    return ops.where(ops.is_nan(x), 0, x)


def factor(x: Value) -> Value:
    """A value to multiply a gradient by. A row that the model drops has the gradient 0, which must stay 0."""
    return nan_as_zero(x) if _holds_a_softmax(x, _MOST_STEPS) else x


def _holds_a_softmax(x: Value, steps: int) -> bool:
    """Perhaps after views, dropout or a gate, but with no test for NaN since."""
    operands: Sequence[Value] = x.node.inputs
    if x.op == "where":
        test, *operands = x.node.inputs
        if test.op == "not" and test.node.inputs[0].node.inputs == (operands[1], operands[1]):
            return False
    elif x.op not in ("mul", "div", "cast") and x.node.primitive.kind is not Kind.VIEW:
        return x.op == "softmax"
    return steps > 0 and any(_holds_a_softmax(operand, steps - 1) for operand in operands)


def padded(x: Value, pads: Sequence[tuple[Dim, Dim]], fill: float = 0) -> Value:
    """`ops.pad` of the last axes, by amounts that are known not to be negative."""
    if all(pair == (0, 0) for pair in pads):
        return x
    every = ((0, 0),) * (x.rank - len(pads)) + tuple(pads)
    return x.builder.emit("pad", x, x.builder.value(fill, x.dtype), pads=every)
